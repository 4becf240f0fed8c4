"""Headless Chromium, which reaches nothing but loopback."""

import contextlib
import shutil

from tests.cluster import PATIENCE_S

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--disable-lcd-text"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
EXPECTED = ("Failed to load resource", "Canvas2D: Multiple readback")  # a refusal; a test reading pixels


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@contextlib.contextmanager
def tab(browser, link, width=1440, height=1000, **options):
    """In a fresh profile. On leaving, no script may have failed, broken the policy or asked another site."""
    faults = []
    origin = link.partition("/#")[0]
    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.on("console", lambda line: line.text.startswith(EXPECTED) or faults.append(line.text))
        page.goto(link)
        try:
            yield page
        finally:
            assert not faults, faults
