"""Keeps one large message from enlarging a daemon for good."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from <malloc.h>


def return_large_blocks(above: int = 1 << 20, spare: int = 2 << 20) -> None:
    """Give a block `above` that size back when it is freed, and keep at most `spare` bytes of smaller ones.

    Left alone, glibc moves both to fit the largest block that it has seen: up to 64 MiB after one large
    message, and so low in a stream of small ones that it fetches each one's pages afresh.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # Other C libraries return such blocks anyway.
        libc.mallopt(_MMAP_THRESHOLD, above)
        libc.mallopt(_TRIM_THRESHOLD, spare)
