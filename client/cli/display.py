"""Tables, fields and JSON on standard output. Rows stream through, so any number fits in flat memory."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from ..records import Record
from ..text import printable

BOLD, DIM, RED, GREEN, YELLOW, BLUE = "1", "2", "31", "32", "33", "34"
COLOURS = {
    **dict.fromkeys(("succeeded", "alive", "ok"), GREEN),
    **dict.fromkeys(("failed", "lost", "dead", "refused", "unhealthy", "down"), RED),
    **dict.fromkeys(("held", "suspect", "drained", "degraded"), YELLOW),
    **dict.fromkeys(("cancelled", "left"), DIM),
    "running": BLUE,
}
_SAMPLE_ROWS = 2000  # these set the columns' widths
_WIDEST_COLUMN = 48  # a longer cell pushes the rest of its own row only

Row = Sequence[str]


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def is_coloured(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def paint(text: str, colour: str | None, enabled: bool = True) -> str:
    return f"\x1b[{colour}m{text}\x1b[0m" if colour and enabled else text


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table_lines(headings: Row, rows: Iterable[Row], coloured: bool = False) -> Iterator[str]:
    """A heading that starts with `>` is a column of numbers, set flush right. STATE is coloured."""
    right = [heading.startswith(">") for heading in headings]
    titles = [heading.lstrip(">") for heading in headings]
    cleaned = ([printable(cell) for cell in row] for row in rows)
    sample = list(islice(cleaned, _SAMPLE_ROWS))
    widths = [min(max(map(width, column)), _WIDEST_COLUMN) for column in zip(titles, *sample, strict=True)]
    if len(sample) == _SAMPLE_ROWS:
        widths[0] += 2 * right[0]  # ids and indexes grow
    state = titles.index("STATE") if coloured and "STATE" in titles else -1

    def line(row: Row) -> str:
        cells: list[str] = []
        for at, cell in enumerate(row):
            gap = " " * (widths[at] - width(cell))
            if at == state:
                cell = paint(cell, COLOURS.get(cell.rpartition(",")[2]))
            cells.append(gap + cell if right[at] else cell + gap)
        return "  ".join(cells).rstrip()

    yield paint(line(titles), BOLD, coloured)
    yield from map(line, chain(sample, cleaned))


def print_table(headings: Row, rows: Iterable[Row]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in table_lines(headings, rows, is_coloured(sys.stdout)))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Names and values, less those that are None or empty."""
    shown = [(printable(name), printable(str(value))) for name, value in fields if value not in (None, "")]
    widest = max((len(name) for name, _ in shown), default=0)
    coloured = is_coloured(sys.stdout)
    for name, value in shown:
        colour = COLOURS.get(value.rpartition(",")[2]) if name in ("state", "health") else None
        print(f"{paint(name.ljust(widest), BOLD, coloured)}  {paint(value, colour, coloured)}")


def _json_default(value: Any) -> Any:
    return vars(value) if isinstance(value, Record) else os.fsdecode(value)


to_json = json.JSONEncoder(default=_json_default).encode


def print_json(record: Record) -> None:
    print(json.dumps(record, default=_json_default, indent=2))


def print_json_list(records: Iterable[Record]) -> None:
    """One record a line. If the listing fails part way, the list stays open, so that nobody trusts it."""
    lead = "["
    for record in records:
        sys.stdout.write(f"{lead}\n  {to_json(record)}")
        lead = ","
    print("[]" if lead == "[" else "\n]")


def clock_time(epoch: float | None) -> str:
    return "" if epoch is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(epoch))
