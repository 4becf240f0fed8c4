"""`python -m covey.coordinator`, which an agent starts."""

import gc
import logging
import os
import signal
import socket
import sys
from pathlib import Path

import msgspec
import uvloop

from ..protocol.channel import over_unix
from ..protocol.errors import CoveyError
from ..protocol.heap import return_large_blocks
from ..protocol.launch import Launch
from .jobs.checkpoint import DamagedError
from .server import Server
from .storage import FILE_NAME, set_aside

log = logging.getLogger("covey.coordinator")


async def serve() -> None:
    agent = await over_unix(socket.socket(fileno=0))
    launch = await agent.receive(msgspec.msgpack.Decoder(Launch))
    Path(launch.folder).mkdir(0o700, exist_ok=True)
    code = 1
    try:
        server = Server(launch, agent)
        gc.freeze()
        await server.run()
    except* ConnectionError:
        code = 0  # the agent has gone
    except* DamagedError as errors:
        set_aside(Path(launch.folder, FILE_NAME), errors.exceptions[0])
    except* (CoveyError, OSError) as errors:
        log.error("the coordinator cannot go on: %s", errors.exceptions[0])
    except* Exception:
        log.exception("the coordinator failed")
    # Whatever was acknowledged is on disk, and a thread that is stuck there must not keep the port.
    os._exit(code)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="coordinator: %(message)s")
    os.umask(0o077)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the agent's to act on
    gc.set_threshold(50_000, 50, 1_000)  # a full collection over a deep queue would stall the ledger
    return_large_blocks()
    sys.setswitchinterval(0.001)
    uvloop.run(serve())


if __name__ == "__main__":
    main()
