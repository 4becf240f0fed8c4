"""`covey web`."""

import signal
import socket
from contextlib import suppress

from ...protocol.errors import UnavailableError
from ...protocol.units import parse_count
from ..cli.console import connect, say, write
from ..cli.parsing import Arguments, Option, command

HOST = "127.0.0.1"


@command(
    "",
    Option("--port PORT", "on 127.0.0.1 (default: any free one)"),
    examples="""
    covey web
    ssh -t -L 8770:127.0.0.1:8770 gpu1 covey web --port 8770
    """,
)
def web(arguments: Arguments) -> None:
    """Prints a link that works once, and serves the page on loopback until Ctrl-C.
    The page has your rights: it shows your jobs' output, and can cancel them.
    """
    port = parse_count(arguments.get("port") or 0, "--port", 0, 65535)
    with connect() as cluster:
        cluster.status()  # Without a daemon, fail here and not in the browser.
    try:
        listening = socket.create_server((HOST, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UnavailableError(f"cannot listen on port {port}: {cause}; choose another --port") from None
    _serve(listening)


def _serve(listening: socket.socket) -> None:
    # Help and completion load this module too, and need none of these.
    import asyncio

    from .door import Door
    from .site import Site

    link = f"http://{HOST}:{listening.getsockname()[1]}/#token="
    door = Door(lambda token: say(f"a browser signed in. For another, use {link}{token}"))

    async def until_stopped() -> None:
        serving = asyncio.create_task(Site(door).serve(listening))
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        say("open this link, which works once. Ctrl-C stops the page")
        write(1, f"{link}{door.token}\n".encode())
        with suppress(asyncio.CancelledError):
            await serving

    asyncio.run(until_stopped())
