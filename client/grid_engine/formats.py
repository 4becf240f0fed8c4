"""Times, sizes and XML as Grid Engine writes them."""

import time
from functools import lru_cache

from ..text import printable

SCHEMAS = "http://arc.liv.ac.uk/repos/darcs/sge/source/dist/util/resources/schemas"
XML_START = "<?xml version='1.0'?>"
RULE = "=" * 62


@lru_cache(maxsize=1024)
def table_time(second: int) -> str:
    return time.strftime("%m/%d/%Y %H:%M:%S", time.localtime(second))


@lru_cache(maxsize=1024)
def xml_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(second))


def size(amount: float | None, digits: int = 1) -> str:
    if amount is None:
        return "-"
    for power, prefix in (4, "T"), (3, "G"), (2, "M"), (1, "K"):
        if amount >= 1024**power:
            return f"{amount / 1024**power:.{digits}f}{prefix}"
    return f"{amount:.{digits}f}"


@lru_cache(maxsize=1024)
def field(text: str, width: int) -> str:
    """One word of a table, which tools split at blanks."""
    return printable(text[:width])[:width].replace(" ", "_").ljust(width)


@lru_cache(maxsize=1024)
def escaped(text: str) -> str:
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace('"', "&quot;").replace("'", "&apos;")


def element(depth: int, name: str, value: object) -> str:
    return f"{'  ' * depth}<{name}>{escaped(str(value))}</{name}>"


def slots(millicpus: int) -> int:
    """A share of a CPU, and a request for all of them, count as one slot."""
    return max(millicpus // 1000, 1)
