"""The `coveyd` command."""

import argparse
import errno
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from ..protocol.errors import CoveyError, UsageError
from . import config, keyfile, values

_OVERVIEW = """\
examples:
  coveyd keygen cluster.key                           once; copy the file to every host
  coveyd install --key-file cluster.key --expect 3    as root, on each of the first three hosts
  coveyd install --key-file cluster.key               on any further host
"""
_RUN = """\
Each option is also a key in /etc/covey/covey.toml and a variable such as COVEYD_KEY_FILE.
A flag beats a variable, which beats the file. On SIGTERM the keeper and its tasks go on,
and the next `coveyd run` with that folder takes them over; `coveyd stop` ends everything.

examples:
  coveyd run --key-file cluster.key --expect 3               find the others by broadcast
  coveyd run --key-file cluster.key --join node1:7700        join across subnets
  coveyd run --key-file cluster.key --client --join node1    submit only
"""
_INSTALL = """\
Copies the key, adds the options to the configuration file, and writes and starts the units
covey.service and covey-keeper.service. Repeat it to change options or after an upgrade:
running tasks go on.

examples:
  sudo coveyd install --key-file cluster.key --expect 3
  coveyd install --user --key-file cluster.key --join node1:7700
"""
_RECOVER = """\
Use this only when a majority of the voters is gone for good. Stop this node's daemon, run
this on that one node, and start the daemon again. The other nodes follow by themselves.
Unfinished jobs come back held; `covey release` lets them run.

examples:
  coveyd recover                        from this node's ledger
  coveyd recover --from covey.backup    from what `covey backup` wrote
"""


def _parser() -> argparse.ArgumentParser:
    plain: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        prog="coveyd",
        description="The daemon that every host of a covey cluster runs.",
        epilog=_OVERVIEW,
        **plain,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=sentence, epilog=epilog, **plain)

    keygen = command(
        "keygen",
        "write a new cluster key, readable by its owner only",
        "example:\n  coveyd keygen cluster.key",
    )
    keygen.add_argument("file", metavar="FILE", help="never overwritten")
    run = command("run", "run a node in the foreground", _RUN)
    config.add_flags(run)
    run.add_argument("--external-keeper", action="store_true", help="a service manager starts the keeper")
    stop = command(
        "stop",
        "leave the cluster and stop everything on this node, tasks too",
        "example:\n  coveyd stop --dir /var/lib/covey",
    )
    config.add_flags(stop, only=("dir",))
    inspect = command(
        "inspect",
        "print what this host would announce, as JSON",
        "It needs no key and no daemon.\n\nexample:\n  coveyd inspect --cpuset 0-3",
    )
    config.add_flags(inspect)
    inspect.add_argument("--json", action="store_true", help="the default")
    install = command("install", "write the configuration and the systemd units, and start them", _INSTALL)
    install.add_argument("--user", action="store_true", help="without root, as units of your own")
    config.add_flags(install)
    uninstall = command(
        "uninstall", "leave the cluster, and remove the systemd units", "example:\n  coveyd uninstall --purge"
    )
    uninstall.add_argument("--user", action="store_true", help="undo `coveyd install --user`")
    uninstall.add_argument("--purge", action="store_true", help="remove the state, configuration and key too")
    recover = command("recover", "rebuild a cluster that lost its majority for good", _RECOVER)
    recover.add_argument("--from", dest="backup", metavar="BACKUP", help="instead of this node's ledger")
    config.add_flags(recover)
    return parser


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        word, known = unknown[0].partition("=")[0], [f"--{config.dashed(key)}" for key in vars(flags)]
        hint = f"; the nearest option is {values.nearest(word, known)}" if word.startswith("-") else ""
        usage = " ".join(filter(None, ["coveyd", flags.command, "--help"]))
        raise UsageError(f"unknown argument {word!r}{hint}. See `{usage}`")
    if not flags.command and not flags.version:
        parser.print_help(sys.stderr)
        raise SystemExit(2)
    return flags


def _dispatch(flags: argparse.Namespace) -> None:
    # Imported late, so that each command loads only what it needs.
    if flags.version:
        from importlib.metadata import version

        print(f"coveyd {version('covey')}")
    elif flags.command == "keygen":
        keyfile.generate(values.path(flags.file))
        print(f"Wrote {flags.file}. Copy it to each host: it is as strong as root there.", file=sys.stderr)
    elif flags.command in ("install", "uninstall"):
        from . import install

        (install.install if flags.command == "install" else install.uninstall)(flags)
    elif flags.command == "stop":
        from .stop import stop

        folder = config.load(flags, os.environ).dir
        if not stop(folder):
            print(f"Nothing runs in {folder}.", file=sys.stderr)
    elif flags.command == "recover":
        from .recover import recover

        print(recover(config.load(flags, os.environ), flags.backup))
    else:
        from . import startup

        if flags.command == "run":
            startup.run(config.load(flags, os.environ), own_keeper=not flags.external_keeper)
        else:
            print(startup.inspect(config.load(flags, os.environ)), flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _dispatch(_parse(arguments))
    except CoveyError as error:
        print(f"coveyd: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        if error.errno == errno.EPIPE:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            return 128 + signal.SIGPIPE
        where = f"{error.filename}: " if error.filename else ""
        print(f"coveyd: {where}{error.strerror or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
