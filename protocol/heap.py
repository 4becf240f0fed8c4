"""Keeps one large message from enlarging a daemon for good."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from <malloc.h>


def return_large_blocks() -> None:
    """Left alone, glibc raises both thresholds to fit the largest block that it has seen, up to 64 MiB."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # Other C libraries return such blocks anyway.
        libc.mallopt(_MMAP_THRESHOLD, 1 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 2 << 20)
