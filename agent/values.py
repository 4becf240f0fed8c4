"""The values of the daemon's options, from the text that people type."""

import difflib
import ipaddress
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..protocol import units
from ..protocol.errors import UsageError

T = TypeVar("T")

DEFAULT_PORT = 7700
ETCD_PORT = 2379

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_KEY = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_./-]{0,63}")
_HOST = re.compile(r"[A-Za-z0-9_.-]{1,253}")
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class Address(NamedTuple):
    host: str  # empty: all addresses
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Etcd(NamedTuple):
    endpoints: tuple[str, ...]
    tls: bool

    def __str__(self) -> str:
        return ("etcds://" if self.tls else "etcd://") + ",".join(self.endpoints)


class Cpus(tuple[int, ...]):
    def __str__(self) -> str:
        return units.format_cpu_list(self)


class Size(int):
    def __str__(self) -> str:
        short = units.format_size(self)
        return short if units.parse_size(short) == self else f"{int(self)}B"


class Pair(NamedTuple):
    key: str
    value: str

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


def nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def switch(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise UsageError(f"{text!r} is neither true nor false")
    return text.lower() in _TRUE


def path(text: str) -> Path:
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path")
    return Path(os.path.expanduser(text))


def name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise UsageError(
            f"{text!r} is not a name; use up to 64 letters, digits, dots, hyphens and underscores"
        )
    return text


def _unnamed(parse: Callable[[str, str], T], text: str) -> T:
    """The caller names the flag, variable or key, so a parser of `units.py` need not."""
    try:
        return parse(text, "")
    except UsageError as error:
        raise UsageError(str(error).removeprefix(": ")) from None


def count(text: str, lowest: int = 1) -> int:
    return _unnamed(lambda value, what: units.parse_count(value, what, lowest), text)


def size(text: str) -> Size:
    return Size(_unnamed(units.parse_size, text))


def host(text: str) -> str:
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    try:
        return str(ipaddress.ip_address(bare))
    except ValueError:
        labels = bare.removesuffix(".").split(".")
        if (
            _HOST.fullmatch(bare)
            and all(0 < len(label) < 64 for label in labels)
            and not labels[-1].isdigit()
        ):
            return bare
        raise UsageError(f"{text!r} is not a host name or an IP address") from None


def address(text: str, default_port: int = DEFAULT_PORT, top_port: int = 65_535) -> Address:
    """HOST:PORT, HOST, :PORT, PORT or [IPV6]:PORT."""
    if text.isdigit():
        where, port = "", text
    elif text.endswith("]") or (text.count(":") != 1 and not text.startswith("[")):
        where, port = text, str(default_port)
    else:
        where, _, port = text.rpartition(":")
    if not text or not re.fullmatch(r"[0-9]{1,5}", port) or not 1 <= int(port) <= top_port:
        raise UsageError(f"{text!r} is not HOST:PORT with a port from 1 to {top_port}, as in 10.0.0.5:7700")
    return Address("" if where in ("", "*") else host(where), int(port))


def listen_address(text: str) -> Address:
    return address(text, top_port=65_533)  # A node uses the next two ports as well.


def metrics_address(text: str) -> Address:
    return address(text, DEFAULT_PORT + 2)


def remote_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    parsed = address(text, default_port)
    if not parsed.host:
        raise UsageError(f"{text!r} names no host; write HOST:PORT")
    return parsed


def etcd(text: str) -> Etcd | None:
    if text.lower() == "embedded":
        return None
    scheme, _, rest = text.partition("://")
    if scheme.lower() not in ("etcd", "etcds") or not rest:
        raise UsageError(f"{text!r} is not etcd://HOST:PORT[,HOST:PORT...], etcds://... or embedded")
    parts = (part.strip().removeprefix(f"{scheme}://").rstrip("/") for part in rest.split(","))
    return Etcd(tuple(str(remote_address(part, ETCD_PORT)) for part in parts), scheme.lower() == "etcds")


def cpus(text: str) -> Cpus:
    if not (chosen := _unnamed(units.parse_cpu_list, text)):
        raise UsageError("the list of CPUs is empty; write it like 0-3,8")
    return Cpus(chosen)


def label(text: str) -> Pair:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not _KEY.fullmatch(key) or not value.isprintable() or len(value) > 256:
        raise UsageError(
            f"{text!r} is not KEY=VALUE, with a key of up to 64 letters, digits and _ . / - "
            "and a value of up to 256 printable characters"
        )
    return Pair(key, value)


def resource(text: str) -> Pair:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not _KEY.fullmatch(key):
        raise UsageError(f"{text!r} is not NAME=COUNT, as in licence=4")
    return Pair(key, str(count(value, lowest=0)))
