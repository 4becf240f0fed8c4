import pytest

from covey.agent import quota
from covey.agent.gossip.report import Member
from covey.agent.status import Facts, nodes, status
from covey.coordinator.ledger.records import Voter
from covey.coordinator.ledger.voters import Health, Policy
from covey.protocol.cluster import View
from covey.protocol.errors import RefusedError


def member(name, state="alive", reason=None, role="worker"):
    return Member(f"id-{name}", name, "10.0.0.1", 7700, state, state, reason, role, reason is None, "digest")


def view(**more):
    voters = ("id-a", "id-b", "id-c")
    return View(3, "id-a", voters, voters, ("digest",), **more)


def report(*changed, connected=True, view=view(), **more):  # noqa: B008
    members = {one.name: one for one in [*map(member, "abc"), *changed]}.values()
    facts = {"cluster_id": "1", "members": list(members), "view": view, "connected": connected, **more}
    return status(Facts(cluster="covey", name="a", node="id-a", **facts))


def test_a_whole_cluster_is_ok_whatever_its_clients_do():
    found = report(member("laptop", "dead", role="client"), member("d", "left"), member("e", "suspect"))
    assert (found["health"], found["problems"]) == ("ok", [])
    assert (found["coordinator"], found["voters"]) == ("a", ["a", "b", "c"])


@pytest.mark.parametrize(
    ("found", "health", "words"),
    [
        (report(member("d", "dead")), "degraded", "`covey forget d`"),
        (report(member("c", "left")), "degraded", "too few voters: without c"),
        (report(member("d", reason="ERROR no fan")), "degraded", "fixed: ERROR no fan"),
        (report(view=view(set_aside=(("id-b", "tasks fail"),))), "degraded", "b is set aside: tasks fail"),
        (report(view=view(ready=False)), "degraded", "submissions wait"),
        (report(view=view(problems=("etcd is full",))), "degraded", "etcd is full"),
        (report(member("b", "left"), member("c", "left"), connected=False), "down", "reconnect b, c"),
        (report(connected=False, link_trouble="timed out"), "down", "timed out"),
        (report(connected=False, refusal="its name is taken"), "down", "refused: its name is taken"),
        (report(connected=False, etcd=True, ledger_problem="etcd is down"), "down", "etcd is down"),
        (report(connected=False, view=None, cluster_id=None, problems=["waiting for 3"]), "down", "for 3"),
    ],
)
def test_each_trouble_is_put_in_words(found, health, words):
    assert (found["health"], found["coordinator"]) == (health, None if health == "down" else "a")
    assert any(words in problem for problem in found["problems"])


def test_dead_voters_make_one_problem():
    (problem,) = report(member("c", "dead"))["problems"]
    assert "c is dead" in problem and "one more loss" in problem
    (problem,) = report(member("b", "dead"), member("c", "dead"), connected=False)["problems"]
    assert "reconnect b, c" in problem and "forget" not in problem


def test_the_ledger_speaks_of_a_voter_only_if_gossip_does_not():
    policy, voters = Policy("id-a"), tuple(Voter(f"id-{name}", 1) for name in "abc")
    policy.step(voters, {"id-a": Health(1, True), "id-b": Health(1, True), "id-c": Health(stuck=True)})
    stuck = view(problems=(policy.problem,))
    assert report(view=stuck)["problems"] == [policy.problem]
    (problem,) = report(member("c", "dead"), view=stuck)["problems"]
    assert "c is dead" in problem and "no other node can take over" in problem


def test_many_dead_nodes_make_few_lines():
    problems = report(*(member(f"n{number}", "dead") for number in range(500)))["problems"]
    assert (len(problems), problems[-1]) == (11, "490 more nodes are dead; see `covey nodes`")


def test_nodes_show_what_the_leader_has_decided():
    decided = view(drained=("id-a",), set_aside=(("id-b", "tasks fail"),))
    rows = nodes([member("a"), member("b")], [{}, {}], decided, True)
    assert [(row["drained"], row["healthy"], row["reason"]) for row in rows] == [
        (True, True, None),
        (False, False, "set aside: tasks fail"),
    ]


def test_a_users_rate_is_limited_far_above_real_use():
    steady, flood = quota.Quota(), quota.Quota()
    for number in range(2 * quota.BURST):
        steady.spend(number / 20_000)
    with pytest.raises(RefusedError, match="a second"):
        for _ in range(quota.BURST + 1):
            flood.spend(0.0)
    flood.spend(0.001)
