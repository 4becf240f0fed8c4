"""The UDP sockets, and what the host knows about its own addresses."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import asyncio_dgram
import psutil

from ...protocol import link
from .settings import Address

ALL_ADDRESSES = ("", "0.0.0.0", "::")

_RECEIVE_BUFFER_BYTES = 1 << 20
_MAPPED = "::ffff:"


def plain(host: str) -> str:
    """An IPv4 address as such, also where an IPv6 socket reported it."""
    return host.removeprefix(_MAPPED) if "." in host else host


async def resolve(host: str, port: int, listen_host: str = "") -> list[Address]:
    """The addresses of a name that a node on `listen_host` can reach, IPv4 first. Raises OSError."""
    with contextlib.suppress(ValueError):
        return [(str(ipaddress.ip_address(host)), port)]
    family = (
        socket.AF_UNSPEC if not listen_host else socket.AF_INET6 if ":" in listen_host else socket.AF_INET
    )
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            host, port, family=family, type=socket.SOCK_DGRAM
        )
    except UnicodeError:
        raise OSError(f"{host!r} is no host name") from None
    return [
        (each, port) for each in sorted({str(info[4][0]) for info in found}, key=lambda ip: (":" in ip, ip))
    ]


def own_host(current: str, peer: str) -> str:
    """Where others reach a node that listens on all addresses. Sends nothing.

    An address is kept while the host has it, so that it does not change with each peer.
    """
    if current and not ipaddress.ip_address(current).is_loopback:
        with contextlib.suppress(OSError), link.bind(current, 0, socket.SOCK_DGRAM):
            return current
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((peer, 1))
        return route.getsockname()[0]
    return current


def broadcast_hosts(listen_host: str) -> list[str]:
    """The broadcast address of each IPv4 subnet that the node listens on. Loopback has none."""
    hosts: set[str] = set()
    for addresses in psutil.net_if_addrs().values():
        for address in addresses:
            if address.family == socket.AF_INET and listen_host in ("", address.address) and not address.ptp:
                subnet = ipaddress.IPv4Network(f"{address.address}/{address.netmask}", strict=False)
                if not subnet.is_loopback and subnet.prefixlen < 31:
                    hosts.add(str(subnet.broadcast_address))
    return sorted(hosts)


async def port_refuses(address: Address, timeout: float) -> bool:
    """True only if the host itself says that nothing listens there."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as knock:
            knock.setblocking(False)
            async with asyncio.timeout(timeout):
                await asyncio.get_running_loop().sock_connect(knock, address)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


class Datagrams:
    """Raises OSError if the port is taken."""

    def __init__(self, host: str, port: int) -> None:
        self._host = "" if host in ALL_ADDRESSES else host
        self._port = port
        self._sockets = [link.bind(host, port, socket.SOCK_DGRAM)]
        self._sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        self._sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
        # A socket that is bound to one address hears no broadcast. Nodes on one host share this second one.
        for subnet in broadcast_hosts(host) if self._host else ():
            self._sockets.append(listener := socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((subnet, port))

    @property
    def broadcasts(self) -> bool:
        return not self._host or len(self._sockets) > 1

    def send(self, data: bytes, address: Address) -> None:
        """Straight to the socket: asyncio-dgram queues without bound, and reports an error a call late."""
        host, port = address
        if self._sockets[0].family == socket.AF_INET6 and ":" not in host:
            host = _MAPPED + host
        with contextlib.suppress(OSError):  # as good as lost on the way
            self._sockets[0].sendto(data, (host, port))

    def broadcast(self, data: bytes) -> None:
        for host in broadcast_hosts(self._host):
            self.send(data, (host, self._port))

    async def run(self, receive: Callable[[bytes, Address], None]) -> None:
        async with asyncio.TaskGroup() as group:
            for each in self._sockets:
                group.create_task(self._drain(each, receive))

    async def _drain(self, source: socket.socket, receive: Callable[[bytes, Address], None]) -> None:
        """asyncio-dgram's queue has no bound. This empties it in every turn of the loop, which bounds it."""
        stream: Any = await asyncio_dgram.from_socket(source.dup())
        with contextlib.closing(stream):
            while True:
                try:
                    data, address = await stream.recv()
                except OSError:
                    continue
                receive(data, (plain(address[0]), address[1]))

    def close(self) -> None:
        for each in self._sockets:
            each.close()
