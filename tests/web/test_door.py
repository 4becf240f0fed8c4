"""Who gets in, over real sockets."""

import contextlib
import json
import socket

import psutil
import pytest

from covey.client.web import http
from tests.cluster import PATIENCE_S
from tests.web.serving import serving

ASKING = ["/api/cluster", "/api/node", "/api/events", "/api/jobs", "/api/job", "/api/log"]


def status(web, *arguments, **headers):
    return web.request(*arguments, **headers)[0]


def test_a_link_works_once_and_only_for_signing_in(cluster):
    with serving(cluster.nodes[0].dir) as web:
        assert status(web, "GET", "/api/cluster", web.token) == 401
        assert status(web, "POST", "/api/session", "wrong") == 401
        assert status(web, "POST", "/api/session", web.token, Origin="http://127.0.0.1:1") == 403
        code, headers, body = web.request("POST", "/api/session", web.token)
        first = json.loads(body)["session"]
        assert (code, headers["Set-Cookie"]) == (200, None)
        assert status(web, "POST", "/api/session", web.token) == 401
        assert status(web, "POST", "/api/session", first) == 401

        web.token = web.next_link().partition("#token=")[2]
        assert web.sign_in().session != first
        assert status(web, "GET", "/api/cluster") == status(web, "GET", "/api/cluster", first) == 200
    with serving(cluster.nodes[0].dir) as later:
        assert status(later, "GET", "/api/cluster", first) == 401


@pytest.mark.parametrize("given", [None, "Bearer ", "Bearer null", "Bearer é"])
def test_nothing_is_told_or_done_without_a_session(web, given):
    assert {status(web, "GET", path, Authorization=given) for path in ASKING} == {401}
    assert status(web, "POST", "/api/control?job=1&action=cancel", Authorization=given) == 401


def test_other_names_for_loopback_are_refused(web):
    for host in (
        "example.test",
        f"example.test:{web.port}",
        "localhost.example.test",
        "127.0.0.1.example.test",
    ):
        assert status(web, "GET", "/", Host=host) == status(web, "GET", "/api/cluster", Host=host) == 421
    assert (
        status(web, "GET", "/api/cluster", Host="localhost:9", Origin="http://localhost:9") == 200
    )  # a tunnel


def test_other_pages_are_refused_even_with_the_session(web, client):
    job = client.submit(["true"], hold=True)
    cancel = f"/api/control?job={job.id}&action=cancel"
    for origin in f"http://127.0.0.1:{web.port + 1}", f"http://localhost:{web.port}", "null":
        assert status(web, "GET", "/api/cluster", Origin=origin) == 403
        assert status(web, "POST", cancel, Origin=origin) == 403
        code, headers, _ = web.request("OPTIONS", cancel, Origin=origin)
        assert (code, headers["Access-Control-Allow-Origin"]) == (403, None)
    assert status(web, "GET", "/api/cluster", Sec_Fetch_Site="same-site") == 403
    assert status(web, "POST", cancel, Origin=None) == 403
    assert status(web, "GET", cancel) == 404
    assert job.show().state == "held"


def test_only_the_page_is_served_and_under_a_strict_policy(web):
    for path, kind in (
        ("/", "text/html"),
        ("/main.js", "text/javascript"),
        ("/api/events", "application/json"),
    ):
        code, headers, _ = web.request("GET", path)
        policy = headers["Content-Security-Policy"]
        assert (code, headers.get_content_type(), headers["X-Content-Type-Options"]) == (200, kind, "nosniff")
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
    assert web.request("HEAD", "/")[::2] == (200, b"")
    for path in "/../site.py", "/%2e%2e/site.py", "/page/main.js", "/api/":
        assert status(web, "GET", path) == 404


def test_it_listens_on_loopback_only(web):
    sockets = psutil.Process(web.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"\x16\x03\x01\x02\x00\r\n\r\n", b"400"),
        (b"GET / HTTP/1.0\r\n\r\n", b"421"),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nHost: example.test\r\n\r\n", b"400"),
        (b"POST /api/session HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\nx", b"413"),
        (b"GET /".ljust(http.REQUEST_BYTES + 1, b"a"), b"431"),
    ],
    ids=["tls", "no host", "two hosts", "body", "huge"],
)
def test_bad_requests_are_answered_and_closed(web, sent, code):
    with socket.create_connection(("127.0.0.1", web.port), PATIENCE_S) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read().split()[1] == code


def test_idle_connections_do_not_shut_the_browser_out(web):
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", web.port), PATIENCE_S))
            for _ in range(http.CONNECTIONS + 10)
        ]
        assert status(web, "GET", "/") == 200
        idle[0].setblocking(False)
        assert idle[0].recv(1) == b""


def test_the_command_says_why_it_cannot_start(cluster, web, tmp_path):
    taken = cluster.covey("web", "--port", web.port, check=False)
    assert (taken.returncode, taken.stdout) == (1, "")
    assert "already in use; choose another --port" in taken.stderr
    assert cluster.covey("web", "--port", "70000", check=False).returncode == 2
    alone = cluster.covey("web", env={"COVEY_DIR": str(tmp_path)}, check=False)
    assert alone.returncode == 1 and "no covey daemon" in alone.stderr
