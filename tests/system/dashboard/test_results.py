"""The Results page, on a month of stored results and two items that really run."""

import csv
import re

import pytest
from playwright.sync_api import expect

from tests.support.fleets import wait_until
from tests.support.past_results import MAX_ITEM_USD, store_results
from tests.support.scripted_agent import call_finish, call_tool, report_usage
from tests.system.dashboard.browser import open_page
from tests.system.dashboard.conftest import run_until_exit
from tests.system.dashboard.fixtures import DashboardFleet

COSTLIEST_TITLE = "=Rewrite <b>the ledger</b>"
COSTLIEST_USD = MAX_ITEM_USD + 5.25


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = DashboardFleet(tmp_path_factory.mktemp("results"))
    store_results(fleet.directory / ".boardmate")
    with run_until_exit(fleet):
        fleet.offer_item(COSTLIEST_TITLE, [report_usage(COSTLIEST_USD, 1000), call_finish("Done.")])
        fleet.offer_item("Report no cost", [call_tool("ask", question="Which?")])
        wait_until(lambda: {"closed": 1, "parked": 1}.items() <= fleet.fetch_query("overview")["states"].items())
        yield fleet


def get_item_rows(page):
    return page.get_by_role("region", name="Items").locator("tbody tr")


def test_the_costliest_item_is_one_click_from_the_overview(page, fleet):
    open_page(page, fleet)
    page.get_by_role("region", name="Spend").get_by_role("link", name="Costliest items").click()
    first_row = get_item_rows(page).first
    expect(first_row).to_contain_text(f"${COSTLIEST_USD}")
    expect(first_row).to_be_in_viewport()
    first_row.get_by_role("link", name=COSTLIEST_TITLE).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(COSTLIEST_TITLE)


def test_the_page_shows_the_report_of_the_period_in_its_url(page, fleet):
    open_page(page, fleet, "results")
    page.get_by_role("link", name="30 days").press("Enter")
    expect(page).to_have_url(re.compile(r"#/results\?since=30d$"))
    zone = page.evaluate("() => Intl.DateTimeFormat().resolvedOptions().timeZone")
    report = fleet.fetch_query("report", since="30d", time_zone=zone)
    totals, figures = report["totals"], page.get_by_role("list", name="Totals").locator("strong")
    expect(figures.first).to_have_text(str(totals["merged"]))
    assert figures.all_inner_texts()[1:7] == [
        *(str(totals[outcome]) for outcome in ("completed", "abandoned", "waiting")),
        f"{totals['merge_rate']:.0%}",
        *(f"≥\xa0${totals[name]:,.2f}" for name in ("usd_per_merge", "usd")),
    ]
    expect(page.get_by_role("region", name="By agent").locator("td.name")).to_have_text(
        [row["name"] for row in report["agents"]]
    )

    chart = page.get_by_role("region", name="Spend by day")
    chart.get_by_role("img").last.hover()
    expect(chart.locator(".tooltip:visible")).to_contain_text(f"${report['trend'][-1]['usd']:,.2f}")

    page.get_by_role("link", name="Next").press("Enter")
    expect(page.get_by_text(f"26 to 50 of {report['item_count']}")).to_be_visible()
    expect(get_item_rows(page).first).to_be_in_viewport()
    page.get_by_role("navigation", name="Outcome").get_by_role("link", name="Waiting").press("Enter")
    expect(get_item_rows(page).locator("td:last-child")).to_have_text(["Unknown"])
    expect(get_item_rows(page)).to_be_in_viewport()

    page.get_by_role("link", name="Dates").press("Enter")
    page.get_by_label("From", exact=True).fill("2020-01-01")
    page.get_by_label("To", exact=True).fill("2020-01-31")
    page.get_by_role("button", name="Show").press("Enter")
    expect(page.get_by_role("heading", name="No results in this period")).to_be_visible()
    expect(page.locator(".title")).to_contain_text(re.compile(r"Jan 1\s+–\s+31, 2020"))
    open_page(page, fleet, "results?since=soon")
    expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("since 'soon' must be")


def test_a_chart_shows_its_values_by_touch_and_keyboard_on_a_phone(browser, fleet):
    zone = "Asia/Kolkata"
    trend = fleet.fetch_query("report", since="30d", time_zone=zone)["trend"]
    with browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True, timezone_id=zone) as context:
        page = context.new_page()
        open_page(page, fleet, "results?since=30d")
        chart = page.get_by_role("region", name="Outcomes by day")
        columns, tooltip = chart.get_by_role("img"), chart.locator(".tooltip:visible")
        expect(columns).to_have_count(len(trend))
        expect(page.locator(".title")).to_contain_text(re.compile("Asia/(Kolkata|Calcutta)"))

        def check_tooltip(index):
            counts = [str(trend[index][outcome]) for outcome in ("merged", "completed", "abandoned")]
            expect(tooltip.locator(".line strong")).to_have_text(counts)
            expect(tooltip).to_contain_text(f" {int(trend[index]['label'][-2:])}Merged")
            assert page.evaluate("() => document.documentElement.scrollWidth") == 390

        columns.nth(15).tap()
        check_tooltip(15)
        page.keyboard.press("End")
        page.keyboard.press("ArrowLeft")
        check_tooltip(-2)
        page.keyboard.press("Tab")
        expect(page.get_by_role("region", name="Spend by day").get_by_role("img").last).to_be_focused()


def test_the_csv_download_has_the_token_only_in_a_header(page, fleet):
    open_page(page, fleet, "results?since=7d&sort=cost")
    with page.expect_request("**/api/report.csv?*") as request, page.expect_download() as download:
        page.get_by_role("button", name="Download CSV: items").click()
    assert fleet.token not in request.value.url + download.value.url
    assert download.value.suggested_filename == "boardmate-items.csv"
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert len(rows) == fleet.fetch_query("report", since="7d")["item_count"] > 25
    assert rows[0]["title"] == f"'{COSTLIEST_TITLE}"


def test_a_change_in_the_fleet_does_not_repeat_the_query(page, fleet):
    urls = []
    page.on("request", lambda request: "/api/report?" in request.url and urls.append(request.url))
    open_page(page, fleet, "results?since=365d")
    expect(get_item_rows(page)).to_have_count(25)
    fleet.post_action("pause")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    assert len(urls) == 1
    with page.expect_request("**/api/report?*"):
        page.get_by_role("button", name="Refresh").click()
    fleet.post_action("resume")
