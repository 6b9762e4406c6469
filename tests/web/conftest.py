"""Chromium fixtures for the dashboard tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (executable := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"The dashboard's tests need one of {', '.join(BROWSERS)} on PATH.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a CSP violation or a request to a non-loopback host."""
    errors = []

    def record_console_error(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_console_error)
        page.on(
            "request",
            lambda request: (
                request.url.removeprefix("blob:").startswith("http://127.0.0.1:")
                or errors.append(request.url)
            ),
        )
        yield page
    assert errors == []
