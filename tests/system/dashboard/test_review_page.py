"""Reviewing a change in Chromium, on a local board with a plain git remote."""

import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.fleets import wait_until
from tests.support.sandbox import require_bubblewrap
from tests.support.scripted_agent import ScriptedAgent, call_finish, call_tool, run_shell, write_file
from tests.system.dashboard.browser import get_button, get_card, open_item, open_page, press_button
from tests.system.dashboard.conftest import run_until_exit
from tests.system.dashboard.fixtures import DashboardFleet

PHONE = {"width": 390, "height": 844}
EDITS = (
    "sed -i 's/^20$/20 \\xe2\\x80\\xae <img src=x>/' limits.txt; git mv notes.txt NOTES.md; printf '\\0' > logo.png;"
    "printf 'x%0300d\\n' 0 > wide.txt; seq 2500 > lock.txt"
)


def run_git(directory, script):
    command = ["sh", "-ec", f'git() {{ command git -c user.name=P -c user.email=p@example.org "$@"; }}; {script}']
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    require_bubblewrap()
    root = tmp_path_factory.mktemp("review")
    run_git(root, "git init -q --bare -b main remote.git; git clone -q remote.git person")
    run_git(
        root / "person", "seq 40 > limits.txt; seq 9 > notes.txt; git add .; git commit -m A; git push origin HEAD:main"
    )
    repos = {"app": {"url": str(root / "remote.git"), "ci_interval": "1h"}}
    created = DashboardFleet(root, repos=repos, agents={"IMP": {"concurrency": 4}})
    created.agent = ScriptedAgent(root / "agent", log_directory=created.directory)
    created.tables["executors"]["agent"] = created.agent.build_executor_table("bubblewrap")  # it restricts the network
    created.write_fleet_file()
    with run_until_exit(created) as started:
        started.person = root / "person"
        yield started


def has_no_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_branch_is_reviewed_and_accepted_at_phone_width(page, fleet):
    name = fleet.offer_item("Raise the limit", [run_shell(EDITS), call_finish("Raised.")])
    branch = f"boardmate/main-{name}"
    wait_until(lambda: fleet.get_state(name) == "review")
    page.set_viewport_size(PHONE)
    open_page(page, fleet, f"item?key=main/{name}")
    panel = page.get_by_role("region", name="Review")
    expect(panel.locator(".path")).to_have_text(
        ["notes.txt → NOTES.md", "limits.txt", "lock.txt", "logo.png", "wide.txt"]
    )
    expect(panel.locator("tr.added").first.locator("td")).to_have_text(["", "20", "+", "20 ⟨U+202E⟩ <img src=x>"])
    for text in ("No conflicts", "Invisible characters", "binary file", "2,000 lines", f"{branch} stays on the remote"):
        expect(panel).to_contain_text(text)
    expect(panel.get_by_role("button", name="lock.txt")).to_have_attribute("aria-expanded", "false")
    assert has_no_overflow(page)
    panel.get_by_role("button", name="limits.txt").press("Enter")
    expect(panel).not_to_contain_text("U+202E")

    fleet.post_action("comment", item=name, text="approved")
    expect(page.get_by_role("region", name="Timeline")).to_contain_text("it only approves the change")
    main = run_git(fleet.person, "git rev-parse origin/main")
    head = run_git(
        fleet.person,
        f"git fetch -q; git checkout -q {branch}; echo mine > mine.txt; git add .; git commit -qm B; git push -q;"
        "git rev-parse HEAD",
    )
    press_button(panel, "Accept")
    expect(page.get_by_role("status")).to_contain_text(f"is now at commit {head[:12]}")
    expect(panel).not_to_contain_text("mine.txt")
    press_button(panel, "Show the new commit")
    expect(panel).to_contain_text("mine.txt")
    output = fleet.run_command("review", name).stdout
    assert "\n+mine\n" in output and f"boardmate accept main/{name} {head[:12]}" in output

    press_button(panel, "Accept")
    wait_until(lambda: fleet.get_state(name) == "closed")
    assert run_git(fleet.person, f"git ls-remote origin {branch} main | cut -f1").split() == [head, main]
    assert len(fleet.fetch_query("runs", item=name)) == 1


def test_needs_you_shows_a_protected_change_a_plan_and_a_host(page, fleet):
    workflow = "mkdir -p .github/workflows; echo 'on: push' > .github/workflows/ci.yml"
    protected = fleet.offer_item("Add CI", [run_shell(workflow), call_finish()])
    steps = [{"id": "a", "title": "Add the column", "body": "Nullable."}]
    steps.append({"id": "b", "title": "Fill it", "body": "In batches.", "blocked_by": ["a"]})
    fleet.offer_item("Migrate", [call_tool("propose_plan", summary="In two steps.", steps=steps)])
    fleet.offer_item("Read docs", [call_tool("request_host", host="docs.example.test", reason="It has the schema.")])
    page.set_viewport_size(PHONE)
    open_page(page, fleet)
    rows = page.locator(".need")
    expect(rows.filter(has_text="Migrate").get_by_role("listitem")).to_have_text(
        ["Add the columnNullable.", "Fill it · after step 1In batches."]
    )
    expect(rows.filter(has_text="Read docs")).to_contain_text("Its reason: It has the schema.")
    row = rows.filter(has_text="Add CI")
    expect(row.locator("tr.added .code")).to_have_text("on: push")
    assert has_no_overflow(page)
    open_item(page, fleet, protected)
    expect(get_button(page, "Approve changes")).to_be_visible()
    expect(get_button(page, "Release")).to_have_count(0)
    expect(page.get_by_role("region", name="Why")).to_have_text(re.compile(r"needs a person's approval\.$"))
    page.go_back()
    press_button(row, "Approve changes")
    expect(row).to_contain_text("No conflicts")
    assert run_git(fleet.person, f"git fetch -q; git show origin/boardmate/main-{protected}:.github/workflows/ci.yml")


@pytest.mark.usefixtures("accepted_dialogs")
def test_closing_a_blocker_keeps_a_fix_that_has_published(page, fleet):
    fleet.agent.set_plan("IMP", [write_file("fix.txt", "Fixed\n"), call_finish()])
    fleet.post_action("announce", message="main is red", priority="CI-Blocker")
    (fix,) = wait_until(lambda: fleet.fetch_query("items", search="Fix red", state="review")["items"])
    open_page(page, fleet)
    press_button(get_card(page, "Blocker"), "Close")
    expect(get_card(page, "Blocker")).to_have_count(0)
    page.get_by_role("link", name=f"Review {fix['name']}").press("Enter")
    expect(page.locator("tr.added .code")).to_have_text("Fixed")
    expect(page.locator(".facts .badge")).to_have_text("In review")
