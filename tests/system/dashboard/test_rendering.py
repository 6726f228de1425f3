"""What the pages show for a busy fleet, at desktop and phone widths."""

import msgspec
import pytest
from playwright.sync_api import expect

from runtime.control.views import FailedWriteRow, Problem
from tests.system.dashboard.browser import open_page

PAGES = {
    "": ".need",
    "items": ".filters",
    "results": ".breakdown",
    "item?key=main/BOARD-44": ".log-line",
    "edit?key=main/BOARD-44": "[data-first]",
}


@pytest.mark.new_page
def test_the_overview_begins_with_what_needs_a_person(page, busy_fleet):
    with page.expect_response("**/api/report?since=24h&*") as response:
        open_page(page, busy_fleet)
    expect(page).to_have_title("(3) Overview · Boardmate")
    expect(page.get_by_role("region").first).to_have_accessible_name("Needs you")
    expect(page.locator(".need > .badge")).to_have_text(["Question", "Hold", "Review"])
    expect(page.get_by_role("region", name="Agents")).to_contain_text("Retry failed webhook deliveries")
    expect(page.locator(".legend")).to_contain_text("Working 3")
    page.get_by_text("Every actor is running").press("Enter")
    expect(page.locator(".tree li li li", has_text="BOARD-44")).to_be_visible()
    merged_count = response.value.json()["totals"]["merged"]
    expect(page.get_by_role("region", name="Last 24 hours")).to_contain_text(f"Merged {merged_count} ")
    expect(page.locator(".day")).to_have_count(14)
    expect(page.locator(".day .bad")).to_have_count(1)
    expect(page.locator(".limit")).to_have_text("Daily budget $50")
    page.get_by_role("button", name="Tokens").click()
    expect(page.locator(".limit")).to_have_text("Daily budget 8M")


def test_tab_reaches_the_decisions_in_reading_order(page, busy_fleet):
    def press_tab_until(*names):
        for name in names:
            control = page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).first
            for _ in range(8):
                page.keyboard.press("Tab")
                if control.evaluate("(element) => element === document.activeElement"):
                    break
            expect(control).to_be_focused()
            expect(control).to_have_css("outline-style", "solid")

    open_page(page, busy_fleet)
    expect(page.locator(".need")).to_have_count(3)
    page.get_by_role("button", name="Skip to content").press("Enter")
    press_tab_until("Half to even", "Answer", "Release", "Review BOARD-42")
    page.keyboard.press("Enter")
    expect(page.locator("tr.added")).to_be_visible()
    press_tab_until("export.py", "Accept", "Request changes")


def test_no_page_is_wider_than_the_screen(page, busy_fleet):
    for route, selector in PAGES.items():
        open_page(page, busy_fleet, route)
        page.locator(selector).first.wait_for()
        for width in (320, 800):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("() => document.documentElement.scrollWidth") == width, route


@pytest.mark.new_page
def test_the_theme_follows_the_system_until_one_is_chosen(page, busy_fleet):
    page.emulate_media(color_scheme="dark")
    page.goto(busy_fleet.link)
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 18, 22)")
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


def test_problems_failed_writes_and_pull_requests_are_shown(page, busy_fleet):
    """The real overview is extended with the entries that a local board cannot produce."""
    overview = busy_fleet.fetch_query("overview")
    needs, review = overview["needs"], overview["needs"]["reviews"][0]
    needs["problems"] = [Problem(subject="executor agent", message="It is paused.")]
    needs["failed_writes"] = [
        FailedWriteRow(write="w", tracker="main", what="a comment", reason="403", at=overview["at"], is_retryable=True)
    ]
    addresses = ["javascript:alert(1)", *(f"https://example.org/pulls/{number}" for number in range(6))]
    needs["reviews"] = [review | {"key": address, "pull_url": address} for address in addresses]
    overview["trackers"].insert(0, overview["trackers"][0] | {"name": "forge", "editable": False})
    page.route("**/api/overview?*", lambda route: route.fulfill(json=msgspec.to_builtins(overview)))
    open_page(page, busy_fleet, "")
    expect(page.locator(".need", has_text="It is paused.").get_by_role("button")).to_have_text("Try now")
    expect(page.locator(".need", has_text="Not sent").get_by_role("button")).to_have_text(["Retry all", "Dismiss"])
    page.get_by_role("button", name="Show 2 more reviews").click()
    expect(page.get_by_role("link", name="Pull request ↗")).to_have_count(6)
    open_page(page, busy_fleet, "new")
    expect(page.get_by_role("combobox", name="Tracker")).to_have_value("main")
