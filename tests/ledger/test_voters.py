from covey.coordinator.ledger.records import Voter
from covey.coordinator.ledger.voters import Health, Policy

LEVEL, STUCK, BEHIND = Health(1, level=True), Health(1, stuck=True), Health(1)


def step(policy, voters, **health):
    after = policy.step(tuple(Voter(n, 1) for n in voters), dict.fromkeys(voters, LEVEL) | health)
    return "".join(voter.node for voter in after)


def policy_for(candidates):
    policy = Policy("a")
    policy.set_candidates(candidates)
    return policy


def test_growth_waits_until_both_newcomers_are_ready():
    policy = policy_for("abc")
    assert step(policy, "a") == "a" and policy.learners == ("b", "c")
    assert step(policy, "a", b=LEVEL, c=BEHIND) == "a"
    assert step(policy, "a", b=LEVEL, c=LEVEL) == "ab"
    assert step(policy, "ab", c=LEVEL) == "abc" and policy.learners == ()


def test_a_stuck_voter_stays_until_its_successor_has_caught_up():
    policy = policy_for("abd")
    assert step(policy, "abc", c=STUCK) == "abc" and policy.learners == ("d",)
    assert step(policy, "abc", c=STUCK, d=LEVEL) == "ab"
    assert step(policy, "ab", d=LEVEL) == "abd"


def test_a_voter_that_returns_in_time_keeps_its_seat():
    policy = policy_for("abd")
    step(policy, "abc", c=STUCK)
    assert step(policy, "abc", d=LEVEL) == "abc" and policy.learners == ()


def test_a_shrinking_cluster_keeps_its_voters():
    assert step(policy_for("abcde"), "abcde") == "abcde"


def test_a_stuck_learner_makes_way_for_the_next_candidate():
    policy = policy_for("abde")
    step(policy, "abc", c=STUCK)
    step(policy, "abc", c=STUCK, d=STUCK)
    assert policy.learners == ("e",)


def test_a_new_identity_takes_the_seat_of_its_old_one():
    policy, reborn = policy_for("dabc"), Health(2, level=True)
    assert step(policy, "abc", c=reborn) == "ab"
    assert step(policy, "ab", c=reborn) == "abc"


def test_retiring_never_leaves_a_set_that_cannot_commit():
    policy = policy_for("abc")
    policy.retire("a")
    policy.retire("b")
    assert step(policy, "abc", c=BEHIND) == "abc"
    assert step(policy, "abc") == "ac"
