import shutil

import pytest

from tests.support.traces import toy


@pytest.fixture(scope="package")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("Debian's chromium is not installed")
    with api.sync_playwright() as playwright:
        running = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        yield running
        running.close()


@pytest.fixture(scope="package")
def _tab(browser):
    tab = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    tab.set_default_timeout(15_000)
    return tab


@pytest.fixture
def show(_tab, tmp_path):
    """Opens the test's `page.html`, which must not fail or load anything."""
    address = (tmp_path / "page.html").as_uri()
    trouble = []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: trouble.append(message.text),
        "request": lambda request: request.url == address or trouble.append(request.url),
    }
    for event, listener in listeners.items():
        _tab.on(event, listener)

    def open_page():
        _tab.set_viewport_size({"width": 1400, "height": 800})
        _tab.goto(address)
        return _tab

    yield open_page
    for event, listener in listeners.items():
        _tab.remove_listener(event, listener)
    assert trouble == []


@pytest.fixture
def visit(show, tmp_path):
    """Runs a command with --html, and opens the page."""

    def run(*arguments):
        assert toy(*arguments, "--html", tmp_path / "page.html")[2] == ""
        return show()

    return run
