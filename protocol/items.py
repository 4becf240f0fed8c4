"""`--each` lines travel in blocks, so that a million of them cost a thousand objects."""

BLOCK_LINES = 1000


def pack(lines: list[bytes]) -> list[bytes]:
    return [b"\n".join(lines[at : at + BLOCK_LINES]) for at in range(0, len(lines), BLOCK_LINES)]


def count(blocks: tuple[bytes, ...]) -> int:
    return (len(blocks) - 1) * BLOCK_LINES + blocks[-1].count(b"\n") + 1 if blocks else 0


def select(blocks: tuple[bytes, ...], start: int, stop: int) -> list[bytes]:
    """The lines at positions `start` to `stop`."""
    first, skip = divmod(start, BLOCK_LINES)
    text = b"\n".join(blocks[first : (stop - 1) // BLOCK_LINES + 1])
    return text.split(b"\n", skip + stop - start)[skip : skip + stop - start]
