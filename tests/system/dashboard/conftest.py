from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.system.dashboard.browser import launch_chromium
from tests.system.dashboard.fixtures import DashboardFleet, create_busy_fleet, wait_until_busy

VIEWPORT = {"width": 1360, "height": 900}
RESET_SCRIPT = """async () => {
    (await import("./dashboard/state.js")).showNotice("");
    for (const name of Object.keys(sessionStorage)) if (name.startsWith("draft ")) sessionStorage.removeItem(name);
    location.hash = "#/item?key=no-such-item";
}"""


@contextmanager
def run_until_exit(fleet):
    try:
        yield fleet.start()
    finally:
        try:
            fleet.stop()
        finally:
            fleet.kill()
    assert fleet.token not in fleet.read_output()
    assert "Traceback" not in fleet.read_output()


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, since no other event loop can start while Playwright's is running."""
    with launch_chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    tables = {"agents": {"IMP": {"concurrency": 8}}, "server": {"port": 0, "names": ["fleet.example.test"]}}
    tables["limits"] = {"retry_backoff": "5m"}  # so that only a button ends one
    with run_until_exit(DashboardFleet(tmp_path_factory.mktemp("fleet"), **tables)) as started:
        yield started


@pytest.fixture(scope="module")
def busy_fleet(tmp_path_factory):
    with run_until_exit(create_busy_fleet(tmp_path_factory.mktemp("busy"))) as started:
        wait_until_busy(started)
        yield started


@contextmanager
def create_page(browser):
    """Yield a page in a new context, and the list of its scripts' errors and content security policy violations."""
    with browser.new_context(viewport=VIEWPORT) as context:
        context.set_default_timeout(60_000)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page, errors


def reset_page(page):
    """Leave none of a test's routes, drafts, messages or content to the next test."""
    page.unroute_all()
    page.mouse.move(0, 0)
    page.set_viewport_size(VIEWPORT)
    if page.url != "about:blank":
        page.evaluate(RESET_SCRIPT)
        expect(page.get_by_role("main")).to_contain_text("no-such-item")


@pytest.fixture(scope="module")
def shared_page(browser):
    with create_page(browser) as created:
        yield created


@pytest.fixture
def page(request, browser):
    """The module's page, since loading one costs as much CPU as most tests do. The marker `new_page` gives a new one.

    A test fails if a script throws, or breaks the content security policy.
    """
    if request.node.get_closest_marker("new_page"):
        with create_page(browser) as (opened, errors):
            yield opened
    else:
        opened, errors = request.getfixturevalue("shared_page")
        errors.clear()
        yield opened
        reset_page(opened)
    assert errors == []


@pytest.fixture
def accepted_dialogs(page):
    """Accept every confirmation of the page. The value is the list of their messages."""
    messages = []

    def accept_dialog(dialog):
        messages.append(dialog.message)
        dialog.accept()

    page.on("dialog", accept_dialog)
    yield messages
    page.remove_listener("dialog", accept_dialog)
