"""The dashboard and the command line tell the truth about items, agents and the fleet, in real Chromium."""

import re
import signal
import unicodedata

import pytest
from playwright.sync_api import expect

from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_finish, call_tool, sleep_until_cancelled
from tests.system.dashboard.browser import get_card, open_item, open_page, pause_clock
from tests.system.dashboard.conftest import run_until_exit
from tests.system.dashboard.fixtures import DashboardFleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    agents = {"IMP": {"concurrency": 8}, "QA": {"labels": ["area/qa"], "limits": {"daily_runs": 1}}}
    created = DashboardFleet(tmp_path_factory.mktemp("facts"), agents=agents)
    for number in range(100, 210):
        created.write_item(number, f"Chore {number}")
    with run_until_exit(created) as started:
        yield started


@pytest.mark.usefixtures("accepted_dialogs")
def test_closing_a_blocker_ends_its_fix(page, fleet):
    fleet.agent.set_plan("IMP", [sleep_until_cancelled()])
    fleet.agent.set_plan("QA", [sleep_until_cancelled()])
    fleet.post_action("announce", message="main is red", priority="CI-Blocker")
    wait_until(lambda: fleet.fetch_query("items", search="Fix red", state="working")["items"])
    open_page(page, fleet)
    page.locator(".need", has_text="main is red").get_by_role("button", name="Close").press("Enter")
    expect(page.get_by_role("region", name="Agents")).to_contain_text("0 of 2 working")
    open_page(page, fleet, "items?search=Fix+red")
    expect(page.locator("tbody .badge")).to_have_text(["Cancelled"])
    fleet.agent.set_plan("IMP", [call_finish()])


def test_back_restores_the_position_and_the_next_page_starts_at_its_top(page, fleet):
    page.set_viewport_size({"width": 390, "height": 700})
    open_page(page, fleet, "items?state=open")
    page.get_by_role("searchbox").fill("chore")
    expect(page.locator("tbody .item", has_text="Chore")).to_have_count(50)
    link = page.locator("tbody .item").nth(40)
    link.focus()
    title, top = link.inner_text(), page.evaluate("() => scrollY")
    assert top > 500
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(title)
    page.go_back()
    expect(page.get_by_role("link", name=title)).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("chore")
    assert page.evaluate("() => scrollY") == top

    page.get_by_role("link", name="Older").press("Enter")
    expect(page.get_by_role("link", name=title)).to_have_count(0)
    expect(page.get_by_role("main")).to_be_focused()
    assert page.evaluate("() => scrollY") == 0
    page.go_back()
    expect(page.get_by_role("link", name="Older")).to_be_focused()
    expect(page.get_by_role("link", name="Older")).to_be_in_viewport()


def test_search_finds_closed_items_any_case_and_any_word_order(page, fleet):
    name = fleet.add_item("Überweisung an die Straße prüfen")
    other = fleet.add_item(f"Follow up on {name}")
    fleet.post_action("move", item=name, to="completed")
    fleet.post_action("comment", item=other, text="Newer.")
    open_page(page, fleet, "items")
    for search in (name.lower(), "überweisung", unicodedata.normalize("NFD", "ÜBERWEISUNG"), "prüfen STRASSE"):
        page.get_by_role("searchbox").fill("no such words")
        expect(page.get_by_text("No item matches.")).to_be_visible()
        page.get_by_role("searchbox").fill(search)
        expect(page.locator("tbody .id").first).to_have_text(name)


def test_finished_item_has_the_true_order_and_outcome(page, fleet):
    done, cancelled = fleet.offer_item("Outcome one", [call_finish()]), fleet.add_item("Outcome two")
    fleet.post_action("move", item=cancelled, to="canceled")
    wait_until(lambda: fleet.get_state(done) == "closed")
    open_item(page, fleet, done)
    expect(page.locator(".timeline > li").last).to_have_text("Outcome Done")
    expect(page.locator(".timeline")).to_have_text(
        re.compile(r"Work run began.*Run ended: finished.*/imp.*Done\.", re.S)
    )
    assert "Done." not in page.locator(".timeline").inner_text().partition("Work run began")[0]
    open_page(page, fleet, "items?search=outcome")
    expect(page.locator("tbody .badge.good")).to_have_text(["Done"])
    expect(page.locator("tbody .badge.cancelled")).to_have_text(["Cancelled"])
    expect(page.get_by_text("Outcome two")).to_have_css("text-decoration-line", "line-through")


def test_malformed_file_shows_its_parse_error(page, fleet):
    fleet.write_item(300, "Typo", "The old description.")
    wait_until(lambda: fleet.fetch_query("items", search="Typo")["items"])
    open_item(page, fleet, "BOARD-300")
    expect(page.get_by_role("main")).to_contain_text("The old description.")
    fleet.write_item(300, "Typo", "The new description.", ["agent/ready"], status="Tood")
    fleet.write_item(301, "Never read", status="Tood")
    expect(page.get_by_role("region", name="Why")).to_contain_text("BOARD-300.md has the status 'Tood'")
    expect(page.get_by_role("main")).not_to_contain_text(re.compile("old description|does not carry"))
    assert "has the status 'Tood'" in fleet.run_command("why", "BOARD-300").stdout
    open_item(page, fleet, "BOARD-301")
    expect(page.get_by_role("main")).to_contain_text("BOARD-301.md has the status 'Tood'")
    fleet.write_item(300, "Typo")
    fleet.write_item(301, "Corrected")
    expect(page.locator("h1")).to_have_text("BOARD-301 Corrected")


@pytest.mark.usefixtures("accepted_dialogs")
def test_blockers_are_explained_linked_and_removed(page, fleet):
    fleet.agent.set_plan("BOARD-400", [call_finish()])
    file = fleet.board / "BOARD-400.md"
    file.write_text("---\nlabels: [agent/ready]\nblocked_by: [BOARD-100, 9999]\n---\n# Waiting\n")
    open_item(page, fleet, "BOARD-400")
    expect(page.get_by_role("region", name="Why")).to_contain_text("The board has no item BOARD-9999")
    panel = page.get_by_role("region", name="Blocked by")
    expect(panel.get_by_role("link")).to_have_attribute("href", "#/item?key=main%2FBOARD-100")
    assert "boardmate unblock main/BOARD-400 BOARD-9999" in fleet.run_command("why", "BOARD-400").stdout
    panel.get_by_role("button", name="Remove the blocker BOARD-9999").press("Enter")
    expect(panel.get_by_role("listitem")).to_have_count(1)
    assert "blocked_by: [BOARD-100]\n" in file.read_text()
    assert "no longer blocks" in fleet.run_command("unblock", "BOARD-400", "board-100").stdout
    expect(page.locator(".facts .badge")).to_have_text("Done")


def test_reply_run_and_an_agents_own_budget_are_shown(page, fleet):
    name = fleet.add_item("Discussed")
    fleet.agent.set_plan(name, [sleep_until_cancelled()])
    fleet.post_action("comment", item=name, text="/imp what do you think?")
    fleet.agent.set_plan(other := fleet.add_item("Tested"), [call_finish()])
    fleet.post_action("comment", item=other, text="/qa and you?")
    open_page(page, fleet)
    agents = page.get_by_role("region", name="Agents")
    expect(agents.get_by_role("row", name="IMP")).to_contain_text(f"Replying on {name}")
    expect(agents.get_by_role("row", name="QA")).to_contain_text("1 / 1 runs")
    expect(get_card(page, "Agent QA")).to_contain_text("QA's own budget daily_runs of 1 run is spent")
    assert f"replying on {name}" in fleet.run_command("status").stdout


def test_hold_reason_and_the_end_of_a_long_question_are_visible(page, fleet):
    question = "\n".join(f"- Consideration {number} is one that needs some words" for number in range(30))
    asked = fleet.offer_item("Long", [call_tool("ask", question=f"{question}\n\nMay I delete them?")])
    fleet.post_action("hold", item=(held := fleet.add_item("Paused")), reason="Ask finance first")
    open_page(page, fleet)
    expect(get_card(page, held)).to_contain_text("Ask finance first")
    text = get_card(page, asked).locator(".prose")
    expect(text).to_contain_text("May I delete them?")
    assert text.evaluate("(element) => element.scrollHeight <= element.clientHeight")
    status = fleet.run_command("status").stdout
    assert "Ask finance first" in status and "May I delete them?" in status
    open_item(page, fleet, held)
    expect(page.get_by_role("region", name="Why")).to_contain_text("Ask finance first")


@pytest.mark.new_page
def test_fleet_that_hangs_is_noticed_before_any_request_times_out(page, fleet):
    def is_noticed_after_one_second():
        page.clock.run_for(1000)
        return page.locator(".fleet-status").inner_text() == "Not responding"

    pause_clock(page)
    open_page(page, fleet, "new")
    expect(page.locator(".fleet-status")).to_have_text("Running")
    fleet.process.send_signal(signal.SIGSTOP)
    try:
        assert any(is_noticed_after_one_second() for _ in range(15))
        expect(page.get_by_role("alert")).to_contain_text("The fleet does not answer")
    finally:
        fleet.process.send_signal(signal.SIGCONT)
    page.clock.resume()
    expect(page.locator(".fleet-status")).to_have_text("Running")
