"""`coveyd install` and `coveyd uninstall`."""

import argparse
import contextlib
import os
import shlex
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ..protocol import sockets
from ..protocol.errors import CoveyError, UsageError
from . import config as configs
from . import durable, keyfile, startup, systemd, trust
from . import folder as folders
from .config import Config, Settings
from .gossip.jar import jar_digest
from .stop import stop
from .systemd import AGENT_UNIT, KEEPER_UNIT


@dataclass(frozen=True)
class _Site:
    user: bool
    config_file: Path
    units: Path

    @property
    def key_file(self) -> Path:
        return self.config_file.with_name("cluster.key")

    @property
    def scope(self) -> list[str]:
        return ["--user"] if self.user else []

    def installed(self) -> Settings:
        return configs.read_file(self.config_file) if self.config_file.exists() else {}

    def systemctl(self, *words: str, check: bool = True) -> bool:
        done = subprocess.run(["systemctl", *self.scope, *words], capture_output=True, text=True)
        if check and done.returncode:
            raise CoveyError(f"`{shlex.join(done.args)}` failed: {done.stderr.strip()}")
        return not done.returncode


def _site(user: bool) -> _Site:
    if user == (os.geteuid() == 0):
        raise UsageError(
            "root needs no --user" if user else "run this as root, or add --user for a node of your own"
        )
    if not os.path.isdir("/run/systemd/system"):
        raise CoveyError("systemd does not run this host; have your own service manager start `coveyd run`")
    if not user:
        return _Site(False, configs.SYSTEM_FILE, Path("/etc/systemd/system"))
    site = _Site(
        True, configs.user_file(), configs.user_folder("XDG_CONFIG_HOME", "~/.config") / "systemd/user"
    )
    if not site.systemctl("show-environment", check=False):
        raise CoveyError(
            "your own systemd is out of reach; log in directly, as by ssh, and not by su or sudo"
        )
    return site


def install(flags: argparse.Namespace) -> None:
    site = _site(flags.user)
    settings = configs.gather(flags, os.environ, site.config_file)
    if site.key_file.exists():
        settings.setdefault("key_file", site.key_file)
    config = Config(**settings)
    key = _check(site, config)
    settings["key_file"] = site.key_file
    text = configs.render(settings)
    host = socket.gethostname() if site.user and "dir" not in settings else None
    units = systemd.render(sys.executable, site.config_file, config.dir, site.user, host, _search_path())

    os.umask(0o022)
    for folder in (site.config_file.parent, site.units):
        folder.mkdir(parents=True, exist_ok=True)
    if not site.key_file.exists():
        durable.replace(site.key_file, keyfile.encode(key))
    _write_config(site, settings, text)
    for name, unit in units.items():
        durable.replace(site.units / name, unit.encode(), 0o644)
    _start(site, config.role == "worker")
    _advise(site, config)


def _check(site: _Site, config: Config) -> bytes:
    """Refuse now whatever the daemon would refuse later. Gives the key."""
    config.check()
    key = keyfile.read(config.required_key_file)
    if site.key_file.exists() and keyfile.read(site.key_file) != key:
        raise CoveyError(
            f"{site.key_file} holds another cluster's key; to move this host, first run "
            f"`{shlex.join(['coveyd', 'uninstall', *site.scope, '--purge'])}`"
        )
    if (site.units / AGENT_UNIT).exists() and (old := _installed_folder(site)) not in (None, config.dir):
        raise CoveyError(f"this node's folder is {old}; run `coveyd uninstall` before you change it")
    startup.offer(config)
    jar_digest(config.jar)
    package = Path(__file__).parent.parent
    code = [Path(sys.executable), *map(Path, _import_path())]
    code += [package / part for part in ("protocol", "agent", "coordinator", "deploy")]
    code += [
        path for path in (Path(sys.prefix, "pyvenv.cfg"), config.health_script) if path and path.exists()
    ]
    if not site.user and (weak := trust.weak_spot(code)):
        raise CoveyError(
            f"root would run code that others can change: {weak}. Install covey where only root can write, "
            "as in `python3 -m venv /opt/covey`, or use `coveyd install --user`"
        )
    return key


def _installed_folder(site: _Site) -> Path | None:
    with contextlib.suppress(UsageError):
        return site.installed().get("dir") or configs.default_dir()
    return None


def _import_path() -> list[str]:
    """As the units will have it: without the folder that Python puts first."""
    return sys.path if sys.flags.safe_path else sys.path[1:]


def _search_path() -> str:
    return ":".join(os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(":") if part)


def _write_config(site: _Site, settings: Settings, text: str) -> None:
    """A file that already says the same is left as its owner wrote it."""
    with contextlib.suppress(UsageError):
        if site.installed() == settings:
            return
    if site.config_file.exists():
        durable.replace(site.config_file.with_suffix(".toml.old"), site.config_file.read_bytes(), 0o644)
    durable.replace(site.config_file, text.encode(), 0o644)


def _start(site: _Site, worker: bool) -> None:
    site.systemctl("daemon-reload")
    site.systemctl("enable", AGENT_UNIT, *([KEEPER_UNIT] if worker else []))
    if not worker:
        site.systemctl("disable", "--now", KEEPER_UNIT)
    for action, unit in [("restart", AGENT_UNIT), *([("start", KEEPER_UNIT)] if worker else [])]:
        if not site.systemctl(action, unit, check=False):
            command = ["journalctl", *site.scope, "--unit", unit, "--lines", "8", "--output", "cat"]
            tail = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
            raise CoveyError(f"{unit} did not start. Fix the cause and install again. Its log ends:\n{tail}")


def _advise(site: _Site, config: Config) -> None:
    lines = [
        f"covey runs as {config.name}, configured by {site.config_file}. `covey status` shows the cluster."
    ]
    if config.dir != Path(sockets.SYSTEM_FOLDER):
        lines.append(f"To use this node: export COVEY_DIR={shlex.quote(str(config.dir))}")
    linger = ["loginctl", "--no-ask-password", "enable-linger"]
    if site.user and subprocess.run(linger, capture_output=True).returncode:
        lines.append(f"It stops when you log out, until root runs `loginctl enable-linger {os.geteuid()}`.")
    print(*lines, sep="\n", file=sys.stderr)


def uninstall(flags: argparse.Namespace) -> None:
    site = _site(flags.user)
    folder = _installed_folder(site)
    is_node = folder is not None and (folder / folders.AGENT_LOCK).exists()
    if names := [name for name in (KEEPER_UNIT, AGENT_UNIT) if (site.units / name).exists()]:
        if folder and is_node:
            stop(folder)
        site.systemctl("disable", "--now", *names)
        site.systemctl("reset-failed", *names, check=False)
        for name in names:
            (site.units / name).unlink()
        site.systemctl("daemon-reload")
    if not flags.purge:
        print(
            f"Removed the units. --purge also removes {site.config_file.parent} and {folder}.",
            file=sys.stderr,
        )
        return
    if folder and is_node:
        stop(folder)
        folders.purge(folder)
    for path in (site.key_file, site.config_file, site.config_file.with_suffix(".toml.old")):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It may hold the owner's files too.
        site.config_file.parent.rmdir()
    print("Removed the units, the configuration, the key and the node's state.", file=sys.stderr)
