"""Where every linked command starts.

Start-up time matters: `qsub` and `qdel` import as little as `covey submit`, which a test holds.
"""

from __future__ import annotations

import os
import sys

from ...protocol.errors import CoveyError
from .console import Exit, complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# Each command's function, as module:name. It takes the command line's words and gives the exit code.
COMMANDS = {
    "qsub": "qsub:qsub",
    "qstat": "qstat:qstat",
    "qdel": "control:qdel",
    "qhold": "control:qhold",
    "qrls": "control:qrls",
    "qacct": "qacct:qacct",
    "qhost": "qhost:qhost",
    "snakemake-status": "snakemake:status",
}


def run(name: str, words: list[str]) -> int:
    module, function = COMMANDS[name].split(":")
    try:
        return getattr(__import__(f"{__package__}.{module}", fromlist=[function]), function)(words)
    except BrokenPipeError:
        return 128 + 13
    except KeyboardInterrupt:
        return 128 + 2
    except Exit as stop:
        complain(stop.message)
        return stop.code
    except (CoveyError, OSError) as error:
        complain(f"error: {error}")
        return 1


def main(name: str) -> NoReturn:
    for number, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:  # pyright: ignore[reportUnnecessaryComparison]
            os.dup2(os.open(os.devnull, os.O_RDWR), number)  # or the agent's socket would take its number
    os._exit(run(name, sys.argv[1:]))  # Nothing is buffered.
