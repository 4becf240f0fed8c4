"""Tells systemd how a service is doing, as sd_notify(3) does."""

import contextlib
import os
import socket


def notify(state: str) -> None:
    """Send a state such as `READY=1`. Does nothing outside systemd."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.sendto(state.encode(), socket.MSG_DONTWAIT, address)
