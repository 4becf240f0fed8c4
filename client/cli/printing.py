"""Writing tasks' output, as it is or with a label on each line."""

from __future__ import annotations

from .console import write
from .parsing import Arguments, Option

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..records import Output

LABEL_OPTIONS = (
    Option("--label", "start each line with its task's index, or its node's name if each node has one task"),
    Option("--label-by task|node", "the same, with the choice made", ("task", "node")),
)
_LINE_BYTES = 64 << 10  # a longer line is broken, rather than held back for ever
_UNFINISHED_LINES = 10_000


def label_of(arguments: Arguments, one_per_node: bool) -> str | None:
    if arguments.has("label") and not arguments.has("label_by"):
        return "node" if one_per_node else "task"
    return arguments.get("label_by")


def print_output(pieces: Iterable[Output], descriptors: dict[str, int], label: str | None) -> None:
    if label is None:
        for piece in pieces:
            write(descriptors[piece.stream], piece.data)
        return
    unfinished: dict[tuple[int, int, bytes], bytes] = {}

    def emit(source: tuple[int, int, bytes], lines: bytes) -> None:
        descriptor, _, prefix = source
        write(descriptor, prefix + lines.replace(b"\n", b"\n" + prefix) + b"\n")

    try:
        for piece in pieces:
            prefix = f"{piece.node if label == 'node' else piece.task}: ".encode()
            source = descriptors[piece.stream], piece.task, prefix
            lines, newline, rest = (unfinished.pop(source, b"") + piece.data).rpartition(b"\n")
            if newline:
                emit(source, lines)
            if rest:
                unfinished[source] = rest
            if len(rest) > _LINE_BYTES:
                emit(source, unfinished.pop(source))
            elif len(unfinished) > _UNFINISHED_LINES:
                emit(oldest := next(iter(unfinished)), unfinished.pop(oldest))
    finally:
        for source, rest in unfinished.items():
            emit(source, rest)
