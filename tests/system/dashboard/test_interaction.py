"""A person runs a local board from the dashboard, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from adapters.trackers.local.files import MAX_BYTES
from tests.support.fleets import wait_until
from tests.support.scripted_agent import (
    call_finish,
    call_tool,
    return_error,
    send_text,
    sleep_until_cancelled,
    wait_for_file,
)
from tests.system.dashboard.browser import get_button, get_card, open_item, open_page


def offer_question(fleet, question, *options):
    return fleet.offer_item(question, [call_tool("ask", question=question, options=options)], [call_finish()])


def test_an_item_is_added_edited_held_moved_and_worked(page, fleet):
    open_page(page, fleet)
    page.get_by_role("link", name="New item").click()
    page.get_by_label("Title").fill("Cache the rates")
    page.get_by_label("Description").fill("For **one** hour.")
    page.get_by_label("Offer it").uncheck()
    get_button(page, "Add item").click()
    expect(page.locator(".prose strong")).to_have_text("one")
    file = fleet.board / f"{page.locator('h1 .id').inner_text()}.md"

    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Title").fill("Cache the exchange rates")
    page.get_by_label("Labels").fill("money, speed")
    get_button(page, "Save").click()
    expect(page.locator(".chip")).to_have_text(["money", "speed"])
    page.get_by_label("Comment on").fill("Mind the weekend.")
    get_button(page, "Comment").click()
    expect(page.locator(".comment")).to_contain_text("Mind the weekend.")
    expect(page.get_by_label("Comment on")).to_have_value("")
    assert "# Cache the exchange rates\n\nFor **one** hour." in file.read_text()

    page.get_by_label("Reason for the hold").fill("Ask finance")
    for button_name, state in (("Hold", "On hold"), ("Release", "Not offered"), ("Cancelled", "Cancelled")):
        get_button(page, button_name).click()
        expect(page.locator(".facts .badge")).to_have_text(state)
    get_button(page, "Todo").click()
    get_button(page, "Offer to agents").click()
    wait_until(lambda: "status: Done" in file.read_text())
    assert "Ask finance" in file.read_text()


def test_an_option_answers_the_question_once(page, fleet):
    name = offer_question(fleet, "How many replicas?", "2", "1")
    open_page(page, fleet)
    get_button(get_card(page, name), "2").dblclick()
    wait_until(lambda: fleet.get_state(name) == "closed")
    assert [
        entry["text"] for entry in fleet.fetch_query("item", item=name)["comments"] if entry["source"] == "person"
    ] == ["2"]


def test_draft_answer_survives_every_refresh(page, fleet):
    earlier = offer_question(fleet, "Which colour should the logo have?")
    wait_until(lambda: fleet.get_state(earlier) == "parked")
    name = offer_question(fleet, "May I drop the index?")
    open_page(page, fleet)
    box = get_card(page, name).get_by_role("textbox")
    box.press_sequentially("Only night")
    for _ in "night":
        page.keyboard.press("ArrowLeft")

    fleet.post_action("answer", item=earlier, text="Green")
    fleet.post_action("answer", item=name, text="Yes")
    expect(get_card(page, earlier)).to_have_count(0)
    expect(get_card(page, name)).to_contain_text("no longer waits")
    page.keyboard.type("at ")
    expect(box).to_have_value("Only at night")

    open_item(page, fleet, name)
    page.reload()
    page.get_by_label("Comment on").press("Control+Enter")
    expect(page.locator(".comment", has_text="Only at night")).to_have_count(1)


def test_reordering_keeps_the_focus(page, fleet):
    open_page(page, fleet)
    kept = page.evaluate(
        """async () => {
            const { h, patch } = await import("./dashboard/dom.js");
            const root = document.body.appendChild(document.createElement("div"));
            const draw = (keys) => patch(root, [[...keys].map((key) => h("button", { key }, key))]);
            draw("abcd");
            root.children[2].focus();
            const results = ["cabd", "dbac", "xcy", "ycdx"].map((keys) => {
                draw(keys);
                return `${root.textContent} ${document.activeElement.textContent}`;
            });
            root.remove();
            return results;
        }"""
    )
    assert kept == ["cabd c", "dbac c", "xcy c", "ycdx c"]


def test_edit_does_not_overwrite_a_concurrent_edit(page, fleet):
    key = fleet.post_action("add", title="Shared", body="First.", offer=False)["key"]
    open_page(page, fleet, f"edit?key={key}")
    page.get_by_label("Description").fill("Mine.")
    fleet.post_action("edit", item=key, title="Renamed", body="Theirs.")
    get_button(page, "Save").click()
    expect(page.get_by_role("status")).to_contain_text("has changed since this edit began")
    expect(page.locator(".conflict")).to_contain_text("Theirs.")
    get_button(page, "I have taken that into account").click()
    get_button(page, "Save").click()
    expect(page.locator("h1")).to_contain_text("Renamed")
    assert fleet.fetch_query("item", item=key)["body"] == "Mine."


def test_the_transcript_is_live(page, fleet, tmp_path):
    name = fleet.offer_item(
        "Talk",
        [send_text("First <b>line</b>.\n"), wait_for_file(tmp_path / "go"), send_text("Second.\n"), call_finish()],
    )
    open_item(page, fleet, name)
    expect(page.get_by_role("log")).to_contain_text("First <b>line</b>.")
    expect(page.get_by_role("region", name="Why")).to_contain_text("IMP is working on it")
    (tmp_path / "go").touch()
    expect(page.locator(".log-line > pre", has_text=re.compile("^(First|Second)"))).to_have_count(2)
    page.get_by_role("link", name="Full page").click()
    expect(page.locator("h1")).to_have_text("Work run")
    expect(page.get_by_role("log")).to_contain_text("Second.")


@pytest.mark.new_page
def test_search_and_paging_work_from_the_keyboard(page, fleet):
    for number in range(1000, 1060):
        fleet.write_item(number, f"Chore {number}?")
    wait_until(lambda: len(fleet.fetch_query("items", search="Chore", limit=100)["items"]) == 60)
    page.goto(fleet.link)
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.locator("tbody tr")).to_have_count(50)
    page.keyboard.type("chore")
    page.get_by_role("link", name="Older").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(10)
    page.get_by_role("searchbox").fill("1042?")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("BOARD-1042 Chore 1042?")
    page.keyboard.press("n")
    expect(page.get_by_label("Title")).to_be_focused()


@pytest.mark.usefixtures("accepted_dialogs")
def test_a_blocker_and_a_pause_are_shown_and_lifted(page, fleet):
    fleet.agent.set_plan("IMP", [sleep_until_cancelled()])  # or it would fix the blocker at once
    fleet.post_action("announce", message="main is red", priority="CI-Blocker")
    open_page(page, fleet)
    get_button(page.locator(".need", has_text="main is red"), "Close").click()
    expect(page.get_by_text("Nothing needs you.")).to_be_visible()
    get_button(page, "Pause").click()
    expect(page.get_by_role("alert")).to_contain_text("paused")
    get_button(page, "Resume").click()
    expect(page.locator(".fleet-status")).to_have_text("Running")
    fleet.agent.set_plan("IMP", [call_finish()])


def test_a_backoff_is_ended_and_the_run_is_then_cancelled(page, fleet):
    name = fleet.offer_item("Flaky", [return_error("No luck.")], [sleep_until_cancelled()])
    wait_until(lambda: fleet.get_state(name) == "retrying")
    open_item(page, fleet, name)
    get_button(page, "Retry now").click()
    expect(page.get_by_role("status")).to_contain_text("ended the backoff")
    wait_until(lambda: len(fleet.agent.list_prompts(name)) == 2)

    page.once("dialog", lambda dialog: dialog.dismiss())
    get_button(page, "Cancel work").click()
    assert fleet.get_state(name) == "working"
    page.once("dialog", lambda dialog: dialog.accept())
    get_button(page, "Cancel work").click()
    expect(page.locator(".facts .badge")).to_have_text("Not offered")
    wait_until(lambda: fleet.agent.list_events(name, "cancelled"))


@pytest.mark.usefixtures("accepted_dialogs")
def test_a_refused_write_is_dismissed_and_another_is_sent_again(page, fleet):
    fleet.write_item(2000, "Full", "x" * (MAX_BYTES - 100))
    wait_until(lambda: fleet.fetch_query("items", search="Full")["items"])
    for text in ("Kept.", "Given up."):
        assert "larger than" in fleet.run_command("comment", "BOARD-2000", text).stderr
    fleet.write_item(2000, "Full", "Room again.")
    open_page(page, fleet)
    refused = page.locator(".need", has_text="Not sent")
    expect(refused).to_have_count(2)
    get_button(refused.first, "Dismiss").click()
    expect(refused).to_have_count(1)
    get_button(refused, "Retry all").click()
    expect(refused).to_have_count(0)
    wait_until(lambda: fleet.fetch_query("item", item="BOARD-2000")["comments"])
    assert [entry["text"] for entry in fleet.fetch_query("item", item="BOARD-2000")["comments"]] == ["Kept."]


def test_an_unknown_item_is_named(page, fleet):
    open_item(page, fleet, "BOARD-99999")
    expect(page.get_by_role("main")).to_contain_text("knows no item main/BOARD-99999")
