import asyncio
import contextlib
import json
import random

import pytest
import uvloop

from covey.agent import metrics
from covey.agent.metrics import Member, MetricsServer
from tests.monitoring.snapshots import LEADER, series

MEMBERS = [
    Member("a", "alive", "127.0.0.1:1"),
    Member("b", "dead", "[::1]:2"),
    Member("c", "left", "127.0.0.1:3"),
    Member("d", "refused", None),
]


def serve(scenario, snapshot=LEADER):
    """Run `scenario(port)` against a server, on the loop that agents use. The loop must log no error."""
    errors = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        server = MetricsServer(lambda: snapshot, lambda: MEMBERS)
        await server.start("127.0.0.1", 0)
        with contextlib.closing(server):
            return await scenario(server.port)

    result = uvloop.run(main())
    assert not errors
    return result


async def exchange(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(request)
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def get(port, path):
    return exchange(port, b"GET %s HTTP/1.1\r\nHost: x\r\n\r\n" % path)


def test_metrics():
    status, body = serve(lambda port: get(port, b"/metrics?x=1"))
    assert (status, series(body)["covey_cloud_size"]) == (200, 3)


def test_health_does_not_quote_the_reason():
    assert serve(lambda port: get(port, b"/healthz")) == (200, b"ok\n")
    status, body = serve(lambda port: get(port, b"/healthz"), LEADER._replace(unhealthy="ERROR alice"))
    assert status == 503
    assert b"alice" not in body


def test_targets_keep_the_dead_and_drop_those_that_left():
    assert json.loads(serve(lambda port: get(port, b"/targets"))[1]) == [
        {"targets": ["127.0.0.1:1"], "labels": {"cluster": "lab", "node": "a"}},
        {"targets": ["[::1]:2"], "labels": {"cluster": "lab", "node": "b"}},
    ]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"HEAD /metrics HTTP/1.0\n\n", 200),
        (b"GET / HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 405),
        (b"\xff\x00\r\n\r\n", 400),
        (b"GET /" + b"x" * metrics.REQUEST_BYTES, 431),
        (b"GET /metrics HTTP/1.1\r\n" + b"A: b\r\n" * 3000, 431),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_other_requests(sent, status):
    found, body = serve(lambda port: exchange(port, sent))
    assert (found, bool(body)) == (status, status != 200)


def test_idle_connections_make_way_for_a_scrape(monkeypatch):
    monkeypatch.setattr(metrics, "CONNECTION_S", 1000)

    async def scenario(port):
        idle = [await asyncio.open_connection("127.0.0.1", port) for _ in range(metrics.CONNECTIONS + 10)]
        assert (await get(port, b"/metrics"))[0] == 200
        assert [await reader.read() for reader, _ in idle[:11]] == [b""] * 11
        for _, writer in idle:
            writer.close()

    serve(scenario)


def test_an_unfinished_request_is_dropped(monkeypatch):
    monkeypatch.setattr(metrics, "CONNECTION_S", 0.05)

    async def scenario(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(b"GET /metrics HTTP/1.1\r\n")
            return await reader.read()

    assert serve(scenario) == b""


def test_noise_and_clients_that_hang_up_do_no_harm():
    async def scenario(port):
        chance = random.Random(1)
        for _ in range(100):
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(
                chance.choice([b"GET /metrics HTTP/1.1\n\n", chance.randbytes(chance.randrange(99_999))])
            )
            writer.transport.abort()
        return (await get(port, b"/metrics"))[0]

    assert serve(scenario) == 200


def seconds_for_pages(count, cost):
    ration, now = metrics.Ration(), 1000.0
    for _ in range(count):
        now = max(now, ration.ready_at) + cost
        ration.spend(cost, now)
    return now - 1000.0


def test_a_few_scrapes_at_once_do_not_wait_and_a_flood_gets_its_share():
    assert seconds_for_pages(20, cost=0.001) == pytest.approx(0.02)
    assert 10_000 * 0.001 / seconds_for_pages(10_000, cost=0.001) == pytest.approx(0.2, rel=0.02)
