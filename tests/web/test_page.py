"""The page, in Chromium."""

import re
import shutil

import pytest

from covey.client import Cluster as Client
from tests.cluster import wait_until
from tests.web.browser import chromium, tab
from tests.web.serving import ESCAPES, ESCAPES_AS_TEXT, MARKUP, serving
from tests.web.stand_in import DEAD, NODES, node_name, stand_in

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.peer, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

# Points of the map's canvas that have a job's colour, in the window's coordinates.
PAINTED = """async (job) => {
    const probe = new OffscreenCanvas(1, 1).getContext("2d");
    probe.fillStyle = (await import("/format.js")).jobColour(job);
    probe.fillRect(0, 0, 1, 1);
    const [wanted] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
    const canvas = document.querySelector(".map canvas");
    const { width, height } = canvas, { left, top } = canvas.getBoundingClientRect();
    const pixels = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, width, height).data.buffer);
    const first = pixels.indexOf(wanted);
    const count = pixels.filter((pixel) => pixel === wanted).length;
    return count && { count, x: left + (first % width) + 0.5, y: top + Math.floor(first / width) + 2 };
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, web):
    with tab(browser, web.next_link()) as opened:
        expect(opened.locator("#live")).to_have_text("live")
        yield opened


def painted(page, job):
    return wait_until(lambda: page.evaluate(PAINTED, job), f"job {job} on the map")


def go(page, place):
    page.fill("#jump", str(place))
    page.press("#jump", "Enter")


def shows_as_text(page, text, *selectors):
    for selector in selectors:
        expect(page.locator(selector).filter(has_text=text).first).to_be_visible()
    assert page.locator("img").count() == 1  # the logo
    assert not re.search("[\x07\x1b\u202e]", page.content())


def test_a_job_from_its_submission_to_its_end(page, client, gate):
    script = f"echo first; {gate.wait}; echo last >&2; exit 3"
    job = client.submit(["sh", "-c", script], node="node2", binding="explicit:1,2", hold=True, name="live")
    expect(page.locator(".queue tbody tr")).to_contain_text([re.compile("live.*held")])
    job.release()
    spot = painted(page, job.id)
    page.mouse.move(spot["x"], spot["y"])
    expect(page.locator("#tip")).to_contain_text(re.compile("node2.*live.*6, on socket 1, core 2"))
    expect(page.locator(".figure").nth(1)).to_contain_text("2 / 47")

    page.mouse.click(spot["x"], spot["y"])
    expect(page.locator(".why")).to_have_text("It is running on node2")
    expect(page.locator(".log")).to_have_text("first\n")
    gate.open()
    expect(page.locator("h1 .state")).to_have_text("failed")
    expect(page.locator(".tasks")).to_contain_text("exited with 3")
    expect(page.locator(".log")).to_have_text("first\nlast\n")
    expect(page.locator(".log .stderr")).to_have_text("last\n")
    expect(page.locator(".track i")).to_have_attribute("data-state", "failed")
    page.click("text=Retry")
    expect(page.locator(".tasks")).to_contain_text("try 2")


def test_reasons_and_buttons(page, client):
    job = client.submit(["true"], gpus=1, queue_anyway=True)
    go(page, job.id)
    expect(page.locator(".reasons")).to_contain_text(re.compile("node1, node2, node3.*GPU"))
    page.click("text=Hold")
    expect(page.locator("h1 .state")).to_have_text("held")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("[data-action=cancel]")
    assert job.wait().state == "cancelled"
    go(page, 999999)
    expect(page.locator("main")).to_contain_text("There is no job 999999")


def test_a_real_jobs_name_command_items_and_output_show_as_text(page, client, gate):
    command = ["sh", "-c", f'echo "$COVEY_ITEM"; {gate.wait}', MARKUP + ESCAPES]
    job = client.submit(command, name=MARKUP, each=[MARKUP + ESCAPES], node="node1")
    shows_as_text(page, MARKUP, ".queue", ".running")
    go(page, "node1")
    shows_as_text(page, MARKUP, "td")
    go(page, job.id)
    shows_as_text(page, MARKUP + ESCAPES_AS_TEXT, "dd", ".tasks td", ".log")
    gate.open()
    shows_as_text(page, MARKUP, "h1", ".events")


def test_a_link_lets_one_browser_in(browser, cluster):
    with serving(cluster.nodes[0].dir) as web, tab(browser, web.link, color_scheme="dark") as first:
        expect(first.locator("#live")).to_have_text("live")
        assert "token" not in first.url and first.context.cookies() == []
        with tab(browser, web.link) as second:
            expect(second.locator("#problems")).to_contain_text("This link was used already")
            expect(second.locator("main")).to_be_hidden()
            second.goto(web.next_link())
            expect(second.locator(".figure").first).to_contain_text("3 / 3")
        expect(first.locator("body")).to_have_css("background-color", "rgb(12, 14, 19)")
        first.click("#theme")
        first.reload()
        expect(first.locator("#live")).to_have_text("live")
        expect(first.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
        web.process.terminate()
        expect(first.locator("#live")).to_have_text("disconnected")
        web.process.wait()


def test_a_thousand_nodes_and_a_million_tasks(browser, tmp_path):
    text = MARKUP + ESCAPES_AS_TEXT
    with stand_in(tmp_path, MARKUP + ESCAPES), serving(tmp_path) as web, tab(browser, web.link) as page:
        canvas = page.locator(".map canvas")
        expect(canvas).to_have_attribute("aria-label", f"A map of {NODES:,} nodes")
        expect(page.locator(".figures")).to_contain_text("100,000 unfinished jobs")
        # Job 1 fills the first 150 nodes, and job 34 the last 25 that are full. All are in view at once.
        first, last = painted(page, 1), painted(page, 34)
        assert first["count"] >= 149 * 64 and last["count"] >= 25 * 64
        assert page.locator(".map").evaluate("map => map.scrollHeight === map.clientHeight")
        page.mouse.move(first["x"], first["y"])
        shows_as_text(page, text, "#tip", "#problems", ".running", ".queue", ".events")
        assert page.locator("*").count() < 2000

        for _ in range(5):
            page.get_by_label("Zoom in").click()
        assert canvas.bounding_box()["height"] < 700 < page.locator(".sheet").bounding_box()["height"]
        page.get_by_label("Filter nodes").fill("dead")
        expect(canvas).to_have_attribute("aria-label", "A map of 1 node")
        page.get_by_label("Next jobs").click()
        expect(page.locator(".queue tbody tr").first).to_contain_text("sweep-26")
        canvas.click(position={"x": 20, "y": 12})
        expect(page.locator("h1")).to_contain_text(node_name(DEAD))
        shows_as_text(page, text, ".why")

        go(page, 1)
        page.get_by_label("Go to task").fill("999950")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("999,901\u20131,000,000 of 1,000,000")
        expect(page.locator("[aria-selected=true]")).to_be_in_viewport()
        shows_as_text(page, text, "h1", ".why", "dd", ".tasks td", ".events")


def test_it_rides_out_an_election_and_a_restart_of_its_node(browser, cluster):
    leader = cluster.leader()
    own = next(node for node in cluster.nodes if node is not leader)
    with serving(own.dir) as web, tab(browser, web.link) as page, Client(own.dir) as client:
        expect(page.locator("#cluster")).to_contain_text(f"coordinator {leader.name}")
        try:
            leader.kill()
            own.kill()
            expect(page.locator("#live")).to_have_text("waiting")
            own.start()
            job = client.submit(["sleep", "600"], name="afterwards", node=own.name)
            painted(page, job.id)
            expect(page.locator(".queue")).to_contain_text("afterwards")
            expect(page.locator("#cluster")).to_contain_text(f"coordinator {cluster.leader().name}")
            expect(page.locator("#problems")).to_contain_text(leader.name)
            expect(page.locator("#live")).to_have_text("live")
            job.cancel()
        finally:
            for node in leader, own:
                node.running or node.start()
            cluster.wait_ready()
