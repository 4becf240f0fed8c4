"""Counts, sizes, durations and CPU lists as people write them.

A parser takes text, or a number in base units, and `what`: the option or key to name in a UsageError.
"""

from __future__ import annotations

from .errors import UsageError

# The `covey` command imports this module on every start, so `re` and `typing` wait until they are needed.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from re import Match

COUNT_MAX = 2**31 - 1
SIZE_MAX = 1 << 60
DURATION_S_MAX = 3650 * 86400
CPU_ID_MAX = 65535

_TEXT_CHARS = 100
_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_SIZE_PREFIXES = "KMGTPE"
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec msecs millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w wk wks week weeks"),
    )
    for name in names.split()
}


def quote(value: object) -> str:
    """A user's value for an error message: short, and without control characters."""
    if isinstance(value, bytes):
        value = value[: _TEXT_CHARS + 1].decode(errors="replace")
    if isinstance(value, str) and len(value) > _TEXT_CHARS:
        return repr(value[:_TEXT_CHARS]) + "..."
    return "that number" if isinstance(value, int) and value.bit_length() > 256 else repr(value)


def _match(pattern: str, value: object) -> Match[str] | None:
    import re

    if not isinstance(value, str) or len(value) > _TEXT_CHARS:
        return None
    return re.fullmatch(pattern, " ".join(value.split()), re.ASCII | re.IGNORECASE)


def parse_count(value: int | float | str, what: str, lowest: int = 0, highest: int = COUNT_MAX) -> int:
    number = value
    if isinstance(value, str) and (match := _match(r"([+-]?\d+)(?:\.0)?", value)):
        number = int(match[1])
    if isinstance(number, str | bool) or not lowest <= number <= highest or number != int(number):
        raise UsageError(f"{what}: {quote(value)} is not a whole number from {lowest} to {highest}")
    return int(number)


def parse_number(value: int | float | str) -> float | None:
    """A plain decimal that is not negative, or None."""
    if isinstance(value, str):
        return float(match[0]) if (match := _match(_NUMBER, value)) else None
    return float(value) if 0 <= value <= SIZE_MAX and not isinstance(value, bool) else None


def parse_size(value: int | float | str, what: str = "size") -> int:
    """Bytes. Every prefix is a power of 1024, however it is spelt."""
    if match := _match(rf"({_NUMBER}) ?(?:([{_SIZE_PREFIXES}])i?b?|b|bytes?)", value):
        whole, _, fraction = match[1].partition(".")
        scale = 1024 ** (_SIZE_PREFIXES.index(match[2].upper()) + 1) if match[2] else 1
        size = -(-int(whole + fraction) * scale // 10 ** len(fraction))
    elif (number := parse_number(value)) is None:
        raise UsageError(f"{what}: {quote(value)} is not a size; write it like 512M, 4G or 1.5GiB")
    elif isinstance(value, str) and number:
        # Slurm reads a bare number as MiB and Grid Engine as bytes.
        text = value.strip()
        raise UsageError(f"{what}: {text} has no unit; write {text}M for MiB, {text}G for GiB or {text}B")
    else:
        size = value if isinstance(value, int) else -int(-number // 1)
    if size > SIZE_MAX:
        raise UsageError(f"{what}: {quote(value)} is more than the limit of {format_size(SIZE_MAX)}")
    return size


def parse_duration(value: int | float | str, what: str = "duration") -> float:
    """Seconds."""
    seconds = parse_number(value)
    if seconds is None:
        seconds = _clock_seconds(value, what)
    elif isinstance(value, str) and seconds:
        text = value.strip()
        raise UsageError(f"{what}: {text} has no unit; write {text}s for seconds or {text}m for minutes")
    if seconds is None:
        seconds = _unit_seconds(value)
    if seconds is None:
        raise UsageError(
            f"{what}: {quote(value)} is not a duration; write it like 90s, 1h30m, 2d, 01:30:00 or 2-00:00:00"
        )
    if seconds > DURATION_S_MAX:
        raise UsageError(
            f"{what}: {quote(value)} is more than the limit of {format_duration(DURATION_S_MAX)}"
        )
    return float(seconds)


def _clock_seconds(value: object, what: str) -> float | None:
    if match := _match(r"(\d+):(\d+)", value):
        first, second = map(int, match.groups())
        raise UsageError(
            f"{what}: {match[0]} could be minutes and seconds, or hours and minutes; "
            f"write {first}m{second}s or {first}h{second}m"
        )
    if match := _match(r"(?:(\d+)-)?(\d+):(\d+):(\d+(?:\.\d+)?)", value):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None


def _unit_seconds(value: object) -> float | None:
    seconds, previous = 0.0, float("inf")
    while match := _match(rf"({_NUMBER}) ?([a-z]+)(?:,? |)(.*)", value):
        unit = _SECONDS.get(match[2].lower(), previous)
        if unit >= previous:  # unknown, or out of order as in 30m1m
            return None
        seconds, previous, value = seconds + float(match[1]) * unit, unit, match[3]
        if not value:
            return seconds
    return None


def parse_cpu_list(text: str, what: str = "CPU list") -> tuple[int, ...]:
    """Sorted CPU ids from `0-3,8` or, as taskset allows, `0-15:2`. Empty text gives none."""
    cpus = 0
    for part in dict.fromkeys(text.strip().removesuffix(",").split(",") if text.strip() else ()):
        match = _match(r"(\d+)(?: ?- ?(\d+)(?: ?: ?(\d+))?)?", part)
        if not match:
            raise UsageError(f"{what}: {quote(text)} is not a list of CPUs; write it like 0-3,8")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if not first <= last <= CPU_ID_MAX or not 0 < step <= CPU_ID_MAX:
            raise UsageError(f"{what}: {quote(part)} must run upwards, within 0-{CPU_ID_MAX}")
        cpus |= int(("0" * (step - 1) + "1") * ((last - first) // step + 1), 2) << first
    return cpus_in_mask(cpus)


def cpus_in_mask(mask: int) -> tuple[int, ...]:
    return tuple(cpu for cpu, bit in enumerate(reversed(f"{mask:b}")) if bit == "1")


def format_cpu_list(cpus: Iterable[int]) -> str:
    """Like `0-3,8`."""
    runs: list[list[int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def counted(count: float, noun: str) -> str:
    return f"{count:.12g} {noun}{'' if count == 1 else 's'}"


def format_size(size: float) -> str:
    """Like `512M` or `1.5G`: rounded to a tenth, and readable by `parse_size`."""
    unit = "B"
    for prefix in _SIZE_PREFIXES:
        if round(size, 1) < 1024:
            break
        size, unit = size / 1024, prefix
    return f"{size:.1f}".removesuffix(".0") + unit


def format_duration(seconds: float) -> str:
    """Like `250ms`, `4.2s` or `1h30m`: the two largest units, and readable by `parse_duration`."""
    if seconds <= 0:
        return "0s"
    if seconds < 0.9995:
        return f"{max(1, round(seconds * 1000))}ms"
    if seconds < 9.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    rest, parts = round(seconds), list[str]()
    for unit in "dhms":
        count, rest = divmod(rest, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
