"""A click, a key press or a command acts once, on what the person saw."""

import os
import pty
import select
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_finish, call_tool, sleep_until_cancelled
from tests.system.dashboard.browser import get_button, get_card, open_item, open_page, pause_clock, press_button

RETRY_OPTIONS = ["3 times", "5 times", "10 times"]


def offer_questions(fleet, *questions, options=("Yes", "No")):
    """No two questions in this module may be similar, or the agent gets the earlier answer from memory."""
    turns = ([call_tool("ask", question=question, options=options)] for question in questions)
    name = fleet.offer_item("Decide", *turns, [call_finish()])
    wait_for_question(fleet, name, questions[0])
    return name


def wait_for_question(fleet, name, text):
    wait_until(lambda: (fleet.fetch_query("item", item=name)["question"] or {}).get("text") == text)


def list_comments(fleet, name):
    return [row["text"] for row in fleet.fetch_query("item", item=name)["comments"] if row["source"] == "person"]


def read_until(descriptor, text):
    output = b""
    while text.encode() not in output:
        assert select.select([descriptor], [], [], 60)[0], output
        output += os.read(descriptor, 4096)
    return output.decode(errors="replace")


def get_centre(control):
    control.hover()
    box = control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_second_click_does_not_reach_the_next_row(page, fleet):
    holds = [fleet.add_item("Held", labels=["needs feedback"]) for _ in range(2)]
    first, second = (offer_questions(fleet, text) for text in ("Rename it?", "Delete the production backups?"))
    open_page(page, fleet)
    for name, label, other in ((first, "Yes", second), (holds[1], "Release", holds[0])):
        position = get_centre(get_button(get_card(page, name), label))
        other_box = get_card(page, other).bounding_box()
        page.mouse.click(*position)
        expect(get_card(page, name)).to_have_count(0)
        page.mouse.click(*position)
        assert get_card(page, other).bounding_box() == other_box
    page.mouse.move(0, 0)
    expect(page.locator(".removed-row")).to_have_count(0)
    assert (list_comments(fleet, first), list_comments(fleet, second)) == (["Yes"], [])
    assert [fleet.get_state(name) for name in holds] == ["held", "open"]
    fleet.post_action("answer", item=second, text="No")
    fleet.post_action("release", item=holds[0])


def test_second_tap_does_not_reach_the_next_row(browser, fleet):
    other, name = (fleet.add_item("Held", labels=["needs feedback"]) for _ in range(2))
    with browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True) as context:
        page = context.new_page()
        pause_clock(page)
        open_page(page, fleet)
        release = get_button(get_card(page, name), "Release")
        expect(release).to_be_visible()
        page.clock.run_for(1000)
        release.tap(trial=True)
        box = release.bounding_box()
        page.touchscreen.tap(box["x"] + 10, box["y"] + 10)
        expect(get_card(page, name)).to_have_count(0)
        page.clock.run_for(1000)  # so that a control which had moved would accept the tap
        page.touchscreen.tap(box["x"] + 10, box["y"] + 10)
        expect(page.locator(".removed-row")).to_have_count(1)
        page.clock.run_for(3000)
        expect(page.locator(".removed-row")).to_have_count(0)
    assert fleet.get_state(other) == "held"
    fleet.post_action("release", item=other)


@pytest.mark.new_page
def test_control_that_has_just_changed_does_not_fire(page, fleet, accepted_dialogs):
    pause_clock(page)
    open_item(page, fleet, name := fleet.add_item("Held", labels=["needs feedback"]))
    expect(get_button(page, "Release")).to_be_visible()
    page.clock.run_for(1000)
    get_button(page, "Release").click()
    get_button(page, "Offer to agents").click(force=True)

    get_button(page, "Pause").focus()
    page.keyboard.down("Enter")
    expect(get_button(page, "Resume")).to_be_enabled()
    get_button(page, "Resume").press("Space")
    page.clock.run_for(1000)
    page.keyboard.down("Enter")  # a repetition of the key that is still down
    page.keyboard.up("Enter")
    assert get_button(page, "Resume").get_attribute("aria-disabled") is None
    assert (fleet.get_state(name), fleet.fetch_query("overview")["paused"], len(accepted_dialogs)) == ("open", True, 1)
    page.keyboard.press("Enter")
    expect(get_button(page, "Pause")).to_be_visible()


def test_draft_is_kept_and_not_sent_to_the_next_question(page, fleet):
    name = offer_questions(fleet, "Squash commits?", "Wipe staging?")
    open_page(page, fleet)
    card = get_card(page, name)
    card.get_by_role("textbox").fill("Yes, go ahead")
    fleet.post_action("answer", item=name, text="No")
    expect(card).to_contain_text("for the earlier question “Squash commits?”")
    page.reload()
    card.get_by_role("textbox").press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("has a new question")
    assert list_comments(fleet, name) == ["No"]
    get_button(card, "Use it for this question").click()
    get_button(card, "Answer").click()
    wait_until(lambda: list_comments(fleet, name) == ["No", "Yes, go ahead"])


def test_answer_waits_for_the_tracker(page, fleet):
    name = offer_questions(fleet, "Add an index?")
    open_page(page, fleet)
    moved = fleet.board.rename(fleet.board.with_name("unmounted"))
    try:
        wait_until(lambda: fleet.fetch_query("overview")["needs"]["problems"])
        get_button(get_card(page, name), "Yes").click()
        expect(get_card(page, name).locator(".badge")).to_have_text("Waiting")
        page.reload()
        expect(get_card(page, name)).to_contain_text("Answered: Yes")
        expect(get_card(page, name).get_by_role("button")).to_have_count(0)
    finally:
        moved.rename(fleet.board)
    wait_until(lambda: fleet.get_state(name) == "closed")
    assert list_comments(fleet, name) == ["Yes"]


def test_comment_whose_response_was_lost_is_posted_once(page, fleet):
    def drop_response(route):
        route.fetch()
        route.abort()

    open_item(page, fleet, name := fleet.add_item("Quiet"))
    page.route("**/api/comment", drop_response)
    page.get_by_label("Comment on").fill("Only once")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("did not answer")
    page.unroute("**/api/comment")
    page.reload()
    page.get_by_label("Comment on").press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("Commented")
    assert list_comments(fleet, name) == ["Only once"]


def test_abandoned_or_open_title_draft_conflicts_with_a_newer_title(page, fleet):
    name = fleet.add_item("Original")
    file = fleet.board / f"{name}.md"
    open_page(page, fleet, f"edit?key=main/{name}")
    page.get_by_label("Title").fill("Mine")
    open_page(page, fleet, "items")
    file.write_text(file.read_text().replace("Original", "Theirs"))
    open_page(page, fleet, f"edit?key=main/{name}")
    get_button(page, "Save").click()
    expect(page.get_by_role("status")).to_contain_text(f"The title of {name} has changed")
    expect(page.locator(".conflict")).to_contain_text("Theirs")
    assert "# Theirs" in file.read_text()
    get_button(page, "I have taken that into account").click()

    file.write_text(file.read_text().replace("Theirs", "Newest"))  # while the editor is open
    expect(page.locator(".conflict")).to_contain_text("Newest")
    with page.expect_response("**/api/edit") as response:
        get_button(page, "Save").click()
    assert response.value.status == 409
    assert "# Newest" in file.read_text()
    get_button(page, "I have taken that into account").click()
    get_button(page, "Save").click()
    expect(page.locator("h1")).to_contain_text("Mine")


def test_html_comment_is_refused_with_the_reason(page, fleet):
    open_page(page, fleet, "new")
    page.get_by_label("Title").fill("Clean the template")
    for route, label in (("new", "Description"), (f"item?key=main/{fleet.add_item('Template')}", "Comment on")):
        open_page(page, fleet, route)
        page.get_by_label(label).fill("Remove <!-- legacy -->")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("status")).to_contain_text(f"The {'text' if route == 'new' else 'comment'} has a part")
        expect(page.get_by_label(label)).to_have_value("Remove <!-- legacy -->")


def test_number_shows_its_meaning_before_it_is_sent(page, fleet):
    name = offer_questions(fleet, "How often should it retry?", options=RETRY_OPTIONS)
    open_page(page, fleet)
    get_card(page, name).get_by_role("textbox").fill("3")
    expect(get_card(page, name)).to_contain_text("This sends option 3: 10 times")
    page.keyboard.press("Control+Enter")
    wait_until(lambda: list_comments(fleet, name) == ["10 times"])


def test_answer_form_is_under_the_question_and_stays_there_while_in_use(page, fleet):
    name = offer_questions(fleet, "Vendor the parser?")
    open_item(page, fleet, name)
    explanation, timeline = (page.get_by_role("region", name=title) for title in ("Why", "Timeline"))
    explanation.get_by_label("Answer on").fill("Only the")
    fleet.post_action("answer", item=name, text="No")
    expect(page.locator(".facts .badge")).to_have_text("Done")
    page.keyboard.type(" lexer")
    expect(explanation.get_by_label("Comment on")).to_have_value("Only the lexer")
    press_button(explanation, "Comment")
    expect(timeline.get_by_label("Comment on")).to_have_value("")
    assert list_comments(fleet, name) == ["No", "Only the lexer"]


def test_command_on_a_terminal_answers_only_the_question_that_it_showed(fleet):
    name = offer_questions(fleet, "Ping count?", "Purge attempts?", options=RETRY_OPTIONS)
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "runtime", "answer", name, "3"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen(command, cwd=fleet.directory, env=fleet.env, **streams)
    try:
        shown = read_until(controller, "[y/N]")
        assert "Ping count?" in shown and "Answer “10 times”?" in shown
        fleet.post_action("answer", item=name, text="5 times")
        wait_for_question(fleet, name, "Purge attempts?")
        os.write(controller, b"y\n")
        read_until(controller, "has a new question")
        assert process.wait(60) == 1
    finally:
        process.kill()
        process.wait()
        os.close(controller)
        os.close(terminal)
    version = fleet.run_command("why", name).stdout.partition("--question ")[2].split()[0]
    fleet.run_command("answer", name, "1", "--question", version).check_returncode()
    assert list_comments(fleet, name) == ["5 times", "1"]


def test_done_on_a_running_item_is_confirmed(page, fleet):
    name = fleet.offer_item("Running", [sleep_until_cancelled()])
    wait_until(lambda: fleet.get_state(name) == "working")
    open_item(page, fleet, name)
    page.once("dialog", lambda dialog: dialog.dismiss())
    get_button(page, "Done").click()
    assert fleet.get_state(name) == "working"
    page.once("dialog", lambda dialog: dialog.accept())
    get_button(page, "Done").click()
    expect(page.locator(".facts .badge")).to_have_text("Done")


@pytest.mark.new_page
def test_padded_link_signs_in_and_every_tab_signs_out(page, fleet):
    page.goto(fleet.url)
    page.get_by_label("Or paste").fill(f" {fleet.link} ")
    page.keyboard.press("Enter")
    other, absent = page.context.new_page(), page.context.new_page()
    for tab in (other, absent):
        tab.goto(f"{fleet.link}%20")
        expect(tab.locator(".fleet-status")).to_have_text("Running")
    absent.goto(f"{fleet.url}/dashboard/icon.svg")
    get_button(page, "Sign out").click()
    expect(get_button(other, "Sign in")).to_be_visible()
    absent.goto(fleet.url)
    expect(get_button(absent, "Sign in")).to_be_visible()
    assert fleet.token not in other.evaluate("JSON.stringify([sessionStorage, localStorage])")
