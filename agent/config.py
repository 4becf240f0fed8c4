"""The daemon's options. Each is a flag, a COVEYD_ variable and a key of the file, strongest first."""

# ruff: noqa: RUF009 (`_option` gives a dataclass field)

import argparse
import dataclasses
import json
import os
import socket
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ..protocol import sockets
from ..protocol.errors import UsageError
from ..protocol.node import Role
from . import values
from .values import Address, Cpus, Etcd, Pair, Size

SYSTEM_FILE = Path("/etc/covey/covey.toml")
FILE_BYTES = 1 << 20
REPEATS = 256
_PREFIX = "COVEYD_"

Settings = dict[str, Any]  # parsed values of the options that somebody gave


@dataclass(frozen=True, slots=True)
class Option:
    metavar: str | None  # None: a switch
    parse: Callable[[str], Any]
    help: str
    repeats: bool


def _option(metavar: str | None, parse: Callable[[str], Any], help: str, default: object = None) -> Any:
    metadata = {"option": Option(metavar, parse, help, repeats=default == ())}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _switch(help: str) -> Any:
    return _option(None, values.switch, help, False)


def user_folder(variable: str, fallback: str) -> Path:
    chosen = os.environ.get(variable, "")
    return Path(chosen if os.path.isabs(chosen) else os.path.expanduser(fallback))


def user_file() -> Path:
    return user_folder("XDG_CONFIG_HOME", "~/.config") / "covey" / "covey.toml"


def default_dir() -> Path:
    if os.geteuid() == 0:
        return Path(sockets.SYSTEM_FOLDER)
    # Other hosts may mount the same home.
    return user_folder("XDG_STATE_HOME", "~/.local/state") / "covey" / socket.gethostname()


def _host_name() -> str:
    try:
        return values.name(socket.gethostname())
    except UsageError as error:
        raise UsageError(f"the host's name cannot name a node: {error}; give --name") from None


@dataclass(frozen=True, kw_only=True)
class Config:
    dir: Path = _option("DIR", values.path, "the node's state and socket (root: /var/lib/covey)", default_dir)
    key_file: Path | None = _option("FILE", values.path, "the cluster key, from `coveyd keygen`")
    cluster: str = _option("NAME", values.name, "the cluster's name (covey)", "covey")
    name: str = _option("NAME", values.name, "this node's name (the host's)", _host_name)
    listen: Address = _option(
        "HOST:PORT",
        values.listen_address,
        "uses UDP PORT, and TCP PORT and PORT+1 (all addresses, 7700)",
        Address("", values.DEFAULT_PORT),
    )
    advertise: str | None = _option("HOST", values.host, "the address for peers, if not the one they see")
    metrics: Address | None = _option(
        "HOST:PORT", values.metrics_address, "serve /metrics and /healthz here (the listen host, PORT+2)"
    )
    join: tuple[Address, ...] = _option(
        "HOST:PORT", values.remote_address, "another node; without any, this one broadcasts", ()
    )
    expect: int | None = _option(
        "N", values.count, "found a cluster once N nodes agree; N must exceed half the hosts with this option"
    )
    cpuset: Cpus | None = _option(
        "LIST", values.cpus, "the CPUs for tasks, as in 0-3,8 (all that are allowed)"
    )
    memory: Size | None = _option("SIZE", values.size, "the memory for tasks (all that is allowed)")
    label: tuple[Pair, ...] = _option("KEY=VALUE", values.label, "a fact that jobs can --require", ())
    resource: tuple[Pair, ...] = _option("NAME=COUNT", values.resource, "something to hand out to jobs", ())
    jar: tuple[Path, ...] = _option("PATH", values.path, "a file or folder to add to the jar digest", ())
    skip_jar_check: bool = _switch("accept any jar digest")
    client: bool = _switch("submit only: no tasks, no vote")
    watchdog_client: bool = _switch("a client whose loss ends the cluster")
    allow_watchdog: bool = _switch("on founders: consent to watchdog clients")
    no_vote: bool = _switch("never become a voter")
    health_script: Path | None = _option(
        "FILE", values.path, "run regularly; a line that starts with ERROR makes the node unhealthy"
    )
    ledger: Etcd | None = _option("URL", values.etcd, "keep the ledger in etcd://HOST:PORT[,...] or etcds://")
    etcd_ca: Path | None = _option(
        "FILE", values.path, "the certificates that etcds:// servers must chain to"
    )
    etcd_cert: Path | None = _option("FILE", values.path, "a client certificate for etcds://")
    etcd_key: Path | None = _option("FILE", values.path, "that certificate's private key")
    sysroot: Path | None = _option("DIR", values.path, "read the CPUs from DIR/sys and DIR/proc")
    no_pin: bool = _switch("grant CPUs without pinning tasks to them")

    @property
    def role(self) -> Role:
        return "watchdog" if self.watchdog_client else "client" if self.client else "worker"

    @property
    def may_vote(self) -> bool:
        return self.role == "worker" and not self.no_vote

    @property
    def metrics_address(self) -> Address:
        return self.metrics or Address(self.listen.host, self.listen.port + 2)

    @property
    def required_key_file(self) -> Path:
        if self.key_file is None:
            raise UsageError("give the cluster's key with --key-file FILE; `coveyd keygen FILE` makes one")
        return self.key_file

    def check(self) -> None:
        """Refuse options that contradict each other."""
        if self.expect == 1 and self.join:
            raise UsageError(
                "--expect 1 founds a cluster alone, so it excludes --join; "
                "drop --expect on the nodes that join, or raise it"
            )
        if self.expect and not self.may_vote:
            raise UsageError(
                "founders are voters, so --expect excludes --client, --watchdog-client and --no-vote; "
                "drop --expect on this node"
            )
        if self.metrics and self.metrics.port == self.listen.port + 1:
            raise UsageError(
                f"--metrics: port {self.metrics.port} is the coordinator's, being the next after --listen; "
                "choose another"
            )
        if (self.etcd_ca or self.etcd_cert or self.etcd_key) and not (self.ledger and self.ledger.tls):
            raise UsageError("--etcd-ca, --etcd-cert and --etcd-key need --ledger etcds://HOST:PORT")
        if self.etcd_key and not self.etcd_cert:
            raise UsageError("--etcd-key needs --etcd-cert")
        for option, pairs in (("label", self.label), ("resource", self.resource)):
            seen: dict[str, Pair] = {}
            for pair in pairs:
                if seen.setdefault(pair.key, pair) != pair:
                    raise UsageError(f"--{option} is given as both {seen[pair.key]} and {pair}; keep one")


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(Config)}


def dashed(key: str) -> str:
    return key.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, only: tuple[str, ...] | None = None) -> None:
    parser.add_argument("--config", metavar="FILE", help=f"the configuration file ({SYSTEM_FILE})")
    for key in only or OPTIONS:
        option, flag = OPTIONS[key], f"--{dashed(key)}"
        if option.metavar is None:
            parser.add_argument(flag, action="store_const", const="true", help=option.help)
        elif option.repeats:
            parser.add_argument(
                flag, metavar=option.metavar, action="append", help=f"{option.help}; repeatable"
            )
        else:
            parser.add_argument(flag, metavar=option.metavar, help=option.help)


def load(flags: argparse.Namespace, environment: Mapping[str, str]) -> Config:
    return Config(**gather(flags, environment, default_file()))


def default_file() -> Path:
    return user_file() if os.geteuid() != 0 and os.path.exists(user_file()) else SYSTEM_FILE


def gather(flags: argparse.Namespace, environment: Mapping[str, str], fallback: Path) -> Settings:
    """What the three sources give. The file `fallback` is read, if it exists, unless another is named."""
    named = flags.config or environment.get(f"{_PREFIX}CONFIG")
    settings = read_file(values.path(named or str(fallback))) if named or os.path.exists(fallback) else {}
    settings |= _read_environment(environment)
    for key in OPTIONS:
        if (given := getattr(flags, key, None)) is not None:
            texts = cast(list[str], given) if isinstance(given, list) else [given]
            settings[key] = _parse(key, texts, f"--{dashed(key)}", Path())
    return settings


def _parse(key: str, texts: list[str], source: str, base: Path) -> Any:
    option = OPTIONS[key]
    if len(texts) > REPEATS:
        raise UsageError(f"{source}: {len(texts)} values are over the limit of {REPEATS}")
    if key == "join":
        texts = [part for text in texts for part in text.replace(",", " ").split() or [text]]
    try:
        parsed = [option.parse(text if option.parse is values.path else text.strip()) for text in texts]
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    parsed = [(base / value).absolute() if isinstance(value, Path) else value for value in parsed]
    return tuple(dict.fromkeys(parsed)) if option.repeats else parsed[0]


def _read_environment(environment: Mapping[str, str]) -> Settings:
    settings: Settings = {}
    for variable, text in environment.items():
        if not variable.startswith(_PREFIX) or variable == f"{_PREFIX}CONFIG":
            continue
        key = variable.removeprefix(_PREFIX).lower()
        if key not in OPTIONS:
            right = _PREFIX + values.nearest(key, [*OPTIONS, "config"]).upper()
            raise UsageError(f"unknown variable {variable!r}; the nearest is {right}")
        if text.strip():
            parts = text.split(",") if OPTIONS[key].repeats else [text]
            settings[key] = _parse(key, [part.strip() for part in parts if part.strip()], variable, Path())
    return settings


def read_file(path: Path) -> Settings:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(FILE_BYTES + 1)
        if len(text) > FILE_BYTES:
            raise UsageError(f"{path} is over the limit of 1 MiB for a configuration file")
        table = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read the configuration file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{path} is not valid TOML: {error}. Lines read like: name = "node1"') from None
    settings: Settings = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key not in OPTIONS:
            right = dashed(values.nearest(key, OPTIONS))
            raise UsageError(f"{path}: unknown key {written!r}; the nearest is {right!r}")
        if key in settings:
            raise UsageError(f"{path}: {dashed(key)} is set twice; keep one")
        source = f"{path}: {written}"
        settings[key] = _parse(key, _texts(key, value, source), source, path.parent)
    return settings


def _texts(key: str, value: object, source: str) -> list[str]:
    """A TOML value as the texts that flags would have given."""
    if isinstance(value, dict) and key in ("label", "resource"):
        return [f"{name}={_text(item, source)}" for name, item in cast(dict[str, object], value).items()]
    if isinstance(value, list) and (OPTIONS[key].repeats or key == "cpuset"):
        texts = [_text(item, source) for item in cast(list[object], value)]
        return [",".join(texts)] if key == "cpuset" else texts
    return [_text(cast(object, value), source)]


def _text(value: object, source: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int):
        raise UsageError(f"{source}: expected one text in quotes or a whole number")
    return str(value)


def render(settings: Settings) -> str:
    """A file that `read_file` reads back as `settings`."""
    lines = ["# covey's daemon. `coveyd run --help` explains each key."]
    for key, option in OPTIONS.items():
        if (value := settings.get(key)) is not None:
            text = f"[{', '.join(map(_toml, value))}]" if option.repeats else _toml(value)
            lines.append(f"{dashed(key)} = {text}")
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    if type(value) in (bool, int):
        return json.dumps(value)
    if not str(value).isprintable():
        raise UsageError(f"{str(value)!r} has characters that a configuration file cannot hold; rename it")
    return json.dumps(str(value), ensure_ascii=False)  # For printable text, JSON's escapes are TOML's.
