"""Rules whose breach needs a rarer order of events than random faults find quickly."""

from random import Random

import pytest

from covey.coordinator.ledger.log import Joiner
from covey.coordinator.ledger.raft import Raft, SafetyError
from covey.coordinator.ledger.records import (
    Ack,
    Append,
    Ballot,
    Base,
    Canvass,
    Entry,
    Kind,
    Promise,
    Record,
    Refusal,
    Voter,
    epoch_of,
    recovery_term,
)

VOTERS = (Voter("a", 1), Voter("b", 2), Voter("c", 3))


def voter_a(*terms):
    entries = [Entry(term, Kind.WHOLE) for term in terms]
    return Raft("a", Record(Promise(1, 1), Base(0, 0, VOTERS), 1, entries), Random(0), 0)


def sync(raft):
    assert raft.take_write(9)
    raft.written(9)


def elected(*terms):
    raft = voter_a(*terms)
    raft.tick(9)
    raft.receive("b", Ballot(1, 2, True), 9)
    sync(raft)
    raft.receive("b", Ballot(2, 2, False), 9)
    sync(raft)
    return raft


def acknowledge(raft, index):
    raft.receive("b", Ack(2, 2, index, index, None), 9)
    raft.count()


def test_a_vote_leaves_only_once_it_is_synced_and_is_given_once():
    raft = voter_a()
    raft.receive("b", Canvass(2, 2, False, 0, 0), 9)
    assert raft.take_messages(9) == []
    assert raft.take_write(9).promise == Promise(1, 2, "b")
    raft.written(9)
    raft.receive("c", Canvass(2, 3, False, 0, 0), 9)
    assert raft.take_messages(9) == [("b", Ballot(2, 1, False)), ("c", Refusal(2, 1))]


def test_a_candidate_asks_only_once_its_term_is_synced():
    raft = voter_a()
    raft.tick(9)
    raft.take_messages(9)
    raft.receive("b", Ballot(1, 2, True), 9)
    assert raft.term == 2 and raft.take_messages(9) == []
    sync(raft)
    assert [node for node, _ in raft.take_messages(9)] == ["b", "c"]


def test_a_ballot_under_another_identity_does_not_count():
    raft = voter_a()
    raft.tick(9)
    raft.receive("b", Ballot(1, 99, True), 9)
    assert raft.term == 1


def test_an_entry_of_an_earlier_term_commits_only_with_one_of_this_term():
    raft = elected(1)
    acknowledge(raft, 1)
    assert raft.commit == 0
    acknowledge(raft, 2)
    assert raft.commit == 2


def test_voters_change_only_after_an_entry_of_the_term_and_one_at_a_time():
    raft = elected()
    four = (*VOTERS, Voter("d", 4))
    with pytest.raises(SafetyError):
        raft.change_voters(four, (), 9)
    acknowledge(raft, 1)
    with pytest.raises(SafetyError):
        raft.change_voters((*four, Voter("e", 5)), (), 9)
    raft.change_voters(four, (), 9)
    with pytest.raises(SafetyError):
        raft.change_voters(VOTERS, (), 9)


def test_a_write_under_way_does_not_vouch_for_entries_that_replaced_its_own():
    raft = voter_a()
    raft.receive("b", Append(1, 2, 0, 0, [Entry(1, Kind.WHOLE)], 0, 0, 1, 0), 9)
    raft.take_write(9)
    raft.receive("c", Append(2, 3, 0, 0, [Entry(2, Kind.WHOLE)], 0, 0, 1, 0), 9)
    raft.written(9)
    assert raft.log.durable == 0
    assert raft.take_write(9).entries == [Entry(2, Kind.WHOLE)]


def test_a_snapshot_keeps_the_entries_that_follow_it():
    raft = voter_a(1, 1, 1)
    raft.restore(Base(2, 1, VOTERS))
    assert (raft.log.base.index, raft.log.last) == (2, 3)


def test_fragments_of_a_fallen_leader_are_dropped():
    joiner = Joiner()
    kinds = [Kind.FRAGMENT, Kind.OPENING, Kind.FRAGMENT, Kind.WHOLE]
    assert [joiner.feed(Entry(1, k, b"%d" % n)) for n, k in enumerate(kinds)] == [None, None, None, b"23"]


def test_an_epoch_outranks_earlier_ones_whatever_the_clock_says():
    first = recovery_term(1.8e9, 7)
    assert epoch_of(recovery_term(1.8e9 + 60, 7)) > epoch_of(first)  # from a backup that never saw `first`
    assert epoch_of(recovery_term(0, first + 5)) == epoch_of(first) + 1
    assert recovery_term(1e12, 0) < recovery_term(1e12, recovery_term(1e12, 0)) < 2**63
