import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.protocol import units
from covey.protocol.errors import UsageError

QUICK = settings(deadline=None, max_examples=150)


@pytest.mark.parametrize(
    ("value", "size"),
    {
        "512M": 512 << 20,
        "4g": 4 << 30,
        "1.5GiB": 3 << 29,
        " 4 GB\r\n": 4 << 30,
        "4\u00a0Gi": 4 << 30,
        ".5k": 512,
        "100 bytes": 100,
        "0.1K": 103,
        "0": 0,
        "1E": 1 << 60,
        2**53 + 1: 2**53 + 1,
        4e9: 4_000_000_000,
    }.items(),
)
def test_sizes(value, size):
    assert units.parse_size(value) == size


@pytest.mark.parametrize(
    ("value", "seconds"),
    {
        "90s": 90,
        "1h30m": 5400,
        "1H 30M": 5400,
        "1 hour, 30 minutes": 5400,
        "1.5h": 5400,
        "2d": 172800,
        "250ms": 0.25,
        "01:30:00": 5400,
        "48:00:00": 172800,
        "2-00:00:01": 172801,
        "0": 0,
        90: 90,
    }.items(),
)
def test_durations(value, seconds):
    assert units.parse_duration(value) == seconds


@pytest.mark.parametrize(
    ("parse", "value", "advice"),
    [
        (units.parse_duration, "90", "90s for seconds or 90m"),
        (units.parse_duration, "10:00", "10m0s or 10h0m"),
        (units.parse_duration, "1h30", "like 90s"),
        (units.parse_duration, "30m1m", "like 90s"),
        (units.parse_duration, "1,5h", "like 90s"),
        (units.parse_duration, "9999d", "limit"),
        (units.parse_size, "512", "512M for MiB"),
        (units.parse_size, "1,5G", "like 512M"),
        (units.parse_size, "2E", "limit"),
        (units.parse_count, "1.000", "whole number"),
        (units.parse_count, 1.5, "whole number"),
        (units.parse_cpu_list, "3-1", "upwards"),
        (units.parse_cpu_list, "0-99999999999", "upwards"),
        (units.parse_cpu_list, "0,,1", "like 0-3,8"),
    ],
)
def test_a_refusal_names_the_option_and_the_way_out(parse, value, advice):
    with pytest.raises(UsageError, match=f"^--x: .*{advice}"):
        parse(value, "--x")


@pytest.mark.parametrize("parse", [units.parse_size, units.parse_duration, units.parse_count])
def test_absurd_numbers_are_refused(parse):
    for value in (
        float("nan"),
        float("inf"),
        -1,
        True,
        10**5000,
        "nan",
        "inf",
        "-1",
        "",
        "9" * 5000,
        "\u0663",
    ):
        with pytest.raises(UsageError):
            parse(value, "--x")


def test_cpu_lists():
    assert units.parse_cpu_list(" 8, 0 - 3,2,10-15:2,\n") == (0, 1, 2, 3, 8, 10, 12, 14)
    assert units.parse_cpu_list("\n") == ()
    assert units.format_cpu_list([8, 3, 0, 1, 2]) == "0-3,8"


def test_formats():
    sizes = {0: "0B", 1023: "1023B", 512 << 20: "512M", 3 << 29: "1.5G", (1 << 30) - 1: "1G"}
    assert {size: units.format_size(size) for size in sizes} == sizes
    durations = {0: "0s", 0.25: "250ms", 4.24: "4.2s", 59.7: "1m", 3601: "1h", 5400: "1h30m", 90000: "1d1h"}
    assert {seconds: units.format_duration(seconds) for seconds in durations} == durations


@QUICK
@given(st.sets(st.integers(0, 300)), st.integers(0, units.SIZE_MAX), st.floats(0.1, units.DURATION_S_MAX))
def test_what_is_formatted_can_be_parsed(cpus, size, seconds):
    assert units.parse_cpu_list(units.format_cpu_list(cpus)) == tuple(sorted(cpus))
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.06)
    assert units.parse_duration(units.format_duration(seconds)) == pytest.approx(seconds, rel=0.06)


@QUICK
@given(st.text() | st.text("0123456789.:-, eGiBmhs\n\u212a") | st.floats() | st.integers())
def test_only_usage_errors_come_out(value):
    for parse in (units.parse_size, units.parse_duration, units.parse_count, units.parse_cpu_list):
        try:
            parse(str(value) if parse is units.parse_cpu_list else value, "--x")
        except UsageError as error:
            assert str(error).startswith("--x: ")
            assert str(error).isprintable()


def test_imports_stay_light():
    code = "import sys, covey.protocol.options; print(*{'archspec', 'difflib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b"\n"
