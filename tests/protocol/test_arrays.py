import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.protocol import arrays
from covey.protocol.errors import UsageError


@pytest.mark.parametrize(
    ("text", "spans", "limit"),
    [
        ("7", ((7, 1, 1),), 0),
        ("0-10:3%2", ((0, 4, 3),), 2),
        (" 9, 1 - 3 % 4", ((1, 3, 1), (9, 1, 1)), 4),
        ("1,3,5,7", ((1, 4, 2),), 0),
        ("1-9:2,2-10:2", ((1, 10, 1),), 0),
        ("1-6000000,5000000-10000000", ((1, 10_000_000, 1),), 0),
    ],
)
def test_arrays(text, spans, limit):
    assert arrays.parse(text) == (spans, limit)


@pytest.mark.parametrize(
    ("text", "advice"),
    {
        "": "like 1-100",
        "1..5": "like 1-100",
        "-1": "like 1-100",
        "5:2": "like 1-100",
        "5-1": "write 1-5",
        "1-5:0": "at least 1",
        "1-5%0": "from 1",
        "1-5%2,7": "whole number",
        "0-10000000": "over the limit",
        "2147483648": "highest index",
        "1-9999999:2,2-9999999:3": "overlap",
    }.items(),
)
def test_refusals(text, advice):
    with pytest.raises(UsageError, match=f"^--array.*{advice}"):
        arrays.parse(text)


@settings(deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20), st.integers(1, 5)), min_size=1, max_size=6))
def test_spans_hold_each_index_once_and_in_order(parts):
    spans, _ = arrays.parse(",".join(f"{first}-{first + more}:{step}" for first, more, step in parts))
    wanted = {index for first, more, step in parts for index in range(first, first + more + 1, step)}
    assert [first + at * step for first, count, step in spans for at in range(count)] == sorted(wanted)
    assert arrays.parse(arrays.to_text(spans)) == (spans, 0)
