"""Headless Chromium that can reach only 127.0.0.1, and actions on the console."""

import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from deploy.dependencies import LaunchError, find_on_path, print_note, run_command

EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


@contextmanager
def launch_browser():
    """Yield a Playwright browser, and close it on exit."""
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


@contextmanager
def open_page(browser, **context_options):
    """Yield a page, and fail on an uncaught error or a Content Security Policy violation."""
    page_errors = []

    def record_policy_violation(message):
        if "Security Policy" in message.text:
            page_errors.append(message.text)

    with browser.new_context(**context_options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("console", record_policy_violation)
        yield page
    assert not page_errors


def expect_list(page, answer):
    """Assert that the console shows the titles and scores of a non-empty `answer`."""
    assert answer["items"]
    expect(page.locator("#list .score")).to_have_text(
        [f"{entry['score']:,}" for entry in answer["items"]]
    )
    expect(page.locator("#list bdi")).to_have_text([entry["title"] for entry in answer["items"]])


def submit_rating(page, item, rating):
    """Fill and submit the rating form."""
    page.get_by_label("Item", exact=True).fill(item)
    page.get_by_label("Rating", exact=True).fill(str(rating))
    page.keyboard.press("Enter")


@cache
def find_chromium() -> Path:
    """Return the path of Chromium. As root on Debian, install it if it is missing."""
    if configured_path := os.environ.get("CHROMIUM"):
        return Path(configured_path)
    if executable_path := next(filter(None, map(find_on_path, EXECUTABLE_NAMES)), None):
        return executable_path
    if os.geteuid() == 0 and find_on_path("apt-get"):
        print_note("Installing Chromium with apt-get (once).")
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        run_command("apt-get", "update", env=env)
        run_command("apt-get", "install", "--yes", "--no-install-recommends", "chromium", env=env)
    if executable_path := find_on_path("chromium"):
        return executable_path
    raise LaunchError(
        "The console's tests need Chromium: install it (sudo apt-get install chromium), "
        "or set CHROMIUM to the path of Chromium or Chrome."
    )
