import pytest

from covey.agent.vigil import Vigil


def beats(vigil, count, crowded=True, heard=True, reported=True):
    pulses = []
    for _ in range(count):
        vigil.heard, vigil.reported = heard, reported
        pulses.append(vigil.beat(crowded))
    return pulses


def test_a_busy_node_in_a_crowd_pulses_every_eighth_time():
    assert beats(Vigil(), 16) == ([False] * 7 + [True]) * 2


@pytest.mark.parametrize("lacking", ["crowded", "heard", "reported"])
def test_any_other_pulses_every_time(lacking):
    assert beats(Vigil(), 3, **{lacking: False}) == [True] * 3


@pytest.mark.parametrize("crowded", [False, True])
def test_three_pulses_must_go_unanswered(crowded):
    vigil = Vigil()
    sent = sum(beats(vigil, 1, crowded))
    while not vigil.expired:
        unanswered = sent
        sent += sum(beats(vigil, 1, crowded, heard=False))
    assert unanswered == 3
