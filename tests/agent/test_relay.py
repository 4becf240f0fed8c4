import random

import msgspec

from covey.agent.finder import Finder
from covey.agent.relay import Relay
from covey.protocol.cluster import Abandon
from covey.protocol.errors import RefusedError
from covey.protocol.local import Caller, Enqueue, Reply, Show, Wait


class Client:
    def __init__(self):
        self.caller = Caller("ann", root=False, operator=False)
        self.asked = set()
        self.replies = []

    def answer(self, reply, size):
        self.replies.append(reply)


def test_two_clients_with_one_id_get_their_own_replies():
    relay, sent, first, second = Relay(), [], Client(), Client()
    relay.open(sent.append, True, 0)
    relay.ask(first, Show(1, id=7), 1, 0)
    relay.ask(second, Show(2, id=7), 1, 0)
    for ask in reversed(sent):
        relay.reply(Reply(ask.request.id, msgspec.Raw(bytes([ask.request.job]))))
    assert [(reply.id, bytes(reply.result)) for reply in first.replies + second.replies] == [
        (7, b"\1"),
        (7, b"\2"),
    ]
    assert len(relay) == 0


def test_unanswered_requests_go_to_the_next_leader_in_order_with_the_time_left():
    relay, old, new, client = Relay(), [], [], Client()
    relay.open(old.append, True, 0)
    relay.ask(client, Show(1), 1, 0)
    relay.ask(client, Wait([2], timeout=10), 1, 0)
    relay.reply(Reply(old[0].request.id))
    relay.close(3)
    relay.ask(client, Show(3), 1, 3)
    relay.open(new.append, True, 4)
    relay.open(new.append, True, 5)
    assert [ask.request for ask in new] == [Wait([2], timeout=6, id=2), Show(3, id=3)]


def test_each_request_waits_30_s_from_when_it_last_had_a_leader():
    relay, client = Relay(), Client()
    relay.open([].append, True, 0)
    relay.ask(client, Wait([1], id=1), 1, 0)
    relay.close(100)
    relay.ask(client, Show(1, id=2), 1, 110)
    assert relay.deadline() == 130
    relay.expire(129, "why")
    assert client.replies == []
    relay.expire(130, "two voters are away")
    [reply] = client.replies
    assert (reply.id, reply.error.kind) == (1, "unavailable")
    assert "two voters are away" in reply.error.message
    assert relay.deadline() == 140


def test_only_submissions_wait_for_the_founders_to_become_voters():
    relay, sent, client = Relay(), [], Client()
    relay.open(sent.append, False, 0)
    relay.ask(client, Enqueue([]), 1, 0)
    relay.ask(client, Show(1), 1, 0)
    assert [type(ask.request) for ask in sent] == [Show]
    relay.open(sent.append, True, 1)
    assert [type(ask.request) for ask in sent] == [Show, Enqueue]


def test_a_client_that_goes_leaves_nothing_behind():
    relay, sent, client = Relay(), [], Client()
    relay.open(sent.append, False, 0)
    relay.ask(client, Wait([1]), 1, 0)
    relay.ask(client, Enqueue([]), 1, 0)
    relay.abandon(client)
    relay.reply(Reply(1))
    assert sent[1:] == [Abandon(1)]
    assert (len(relay), relay.deadline(), client.replies) == (0, None, [])


def test_a_request_too_large_to_send_fails_alone():
    def refuse(_):
        raise RefusedError("too large")

    relay, client = Relay(), Client()
    relay.ask(client, Show(1, id=5), 1, 0)
    relay.open(refuse, True, 0)
    assert [(reply.id, reply.error.message) for reply in client.replies] == [(5, "too large")]
    assert (len(relay), relay.held) == (0, 0)


def test_only_a_higher_terms_leader_is_news_and_is_tried_at_once():
    finder = Finder(random.Random(1))
    assert finder.hear(2, "a")
    assert {finder.pick(["a", "b", "c"], ["d"]) for _ in range(40)} == {"a", "b", "c", "d"}
    assert 0 < finder.pause(3) <= 1 < finder.pause(10_000)
    assert not any([finder.hear(1, "b"), finder.hear(2, "b"), finder.hear(3, None)])
    assert finder.hear(3, "c")
    assert (finder.pause(10_000), finder.pick(["a", "b", "c"], [])) == (0, "c")
