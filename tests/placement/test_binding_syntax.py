import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.protocol.binding import TEXT_CHARS, parse
from covey.protocol.errors import UsageError

from .shared import cases


def test_agrees_with_qsub_except_where_that_accepts_nonsense():
    for case in cases("binding_syntax.json"):
        if case["accepted"] and not case.get("lenient"):
            # Beside a start, Grid Engine prints its internal number for `slots`.
            assert str(parse(case["binding"])) == case["stored_as"].replace("2147483647", "slots")
        else:
            with pytest.raises(UsageError):
                parse(case["binding"])


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("linear", "set linear:slots"),
        ("  env \t linear:02:0,0\r\n", "env linear:2:0,0"),
        ("pe striding:2:4", "pe striding:2:4"),
        ("explicit:1,0:0,0", "set explicit:1,0:0,0"),
    ],
)
def test_canonical_text_reads_back_the_same(text, canonical):
    binding = parse(text)
    assert (str(binding), binding.type) == (canonical, canonical.split()[0])
    assert parse(canonical) == binding


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Linear:2", "lower case"),
        ("pe", "in one argument"),
        ("linear:0", "number of cores must be a whole number from 1"),
        ("linear:\N{ARABIC-INDIC DIGIT TWO}", "whole number"),
        ("striding:2", "striding:N:STEP"),
        ("striding:2:0", "the step"),
        ("explicit:0,1:0,1", "core 0,1 is named more than once"),
        ("explicit:0", "SOCKET,CORE"),
        ("bind linear:2", "set, env or pe"),
        ("linear2", "must be one of linear"),
        ("explicit" + ":0,0" * TEXT_CHARS, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_names_its_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse(text)


@given(
    st.lists(st.sampled_from(["env ", "linear", "striding", "explicit", "slots", ":", ":", ",", "0", "3"]))
)
def test_any_text_is_refused_or_round_trips(parts):
    try:
        binding = parse("".join(parts))
    except UsageError:
        return
    assert parse(str(binding)) == binding
