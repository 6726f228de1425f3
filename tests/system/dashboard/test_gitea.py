"""The dashboard's actions and its review, in Chromium, against a real Gitea."""

import pytest
from playwright.sync_api import expect

from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.gitea import Repo
from tests.support.proxy import Proxy
from tests.support.scripted_agent import call_finish, call_tool, write_file
from tests.system.dashboard.browser import get_button, get_card, open_item, open_page, press_button
from tests.system.dashboard.conftest import run_until_exit
from tests.system.dashboard.fixtures import DashboardFleet


@pytest.fixture(scope="module")
def repo(gitea):
    return Repo(gitea)


@pytest.fixture(scope="module")
def proxy(gitea):
    with Proxy(gitea.port) as running:
        yield running


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, repo, proxy):
    tracker, repos = build_tracker_table(repo, endpoint=proxy.url), build_repos_table(repo)
    with run_until_exit(DashboardFleet(tmp_path_factory.mktemp("gitea"), tracker, repos=repos)) as started:
        yield started


def test_hold_release_and_an_answer_during_an_outage_happen_once(page, fleet, repo, proxy):
    number = repo.create_issue("Store the orders")
    question = call_tool("ask", question="Which database?", options=["SQLite", "PostgreSQL"])
    fleet.agent.set_plan(number, [question], [call_finish()])
    wait_until(lambda: fleet.fetch_query("items", search="orders")["items"])
    open_item(page, fleet, number)
    page.get_by_label("Reason for the hold").fill("Ask finance")
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="Why")).to_contain_text("Ask finance")
    assert repo.get_labels(number) == {"needs feedback"}
    get_button(page, "Release").dblclick()
    expect(page.locator(".facts .badge")).to_have_text("Not offered")
    assert repo.get_labels(number) == set()

    press_button(page, "Offer to agents")
    wait_until(lambda: "agent/needs-input" in repo.get_labels(number))
    open_page(page, fleet)
    card = get_card(page, f"#{number}")
    expect(get_button(card, "PostgreSQL")).to_be_visible()
    proxy.down = True
    try:
        get_button(card, "PostgreSQL").dblclick()
        expect(card.locator(".badge")).to_have_text("Waiting")
        expect(card.get_by_role("button")).to_have_count(0)
    finally:
        proxy.down = False
    wait_until(lambda: len(fleet.agent.list_prompts(number)) == 2)
    expect(card).to_have_count(0)
    assert sum("SQLite" not in text for text in repo.list_comments(number, "PostgreSQL")) == 1


def test_a_pull_request_is_sent_back_then_accepted_and_merged(page, fleet, repo):
    number = repo.create_issue("Count the sheep")
    fleet.agent.set_plan(number, *([write_file("sheep.txt", f"{word}\n"), call_finish()] for word in ("one", "two")))
    repo.add_labels(number, "agent/ready")
    wait_until(lambda: "agent/review" in repo.get_labels(number))
    open_item(page, fleet, number)
    panel = page.get_by_role("region", name="Review")
    expect(panel.locator("tr.added .code")).to_have_text("one")
    panel.get_by_label("Changes to request").fill("One hides behind the barn.")
    press_button(panel, "Request changes")
    wait_until(lambda: len(fleet.agent.list_prompts(number)) == 2 and fleet.get_state(str(number)) == "review")
    assert "One hides behind the barn." in fleet.agent.list_prompts(number)[1]["text"]
    (pull,), head = repo.list_pulls(), repo.get_head(f"boardmate/main-{number}")
    repo.set_status(head, "pending", "unit-tests")
    repo.call_api("PUT", "collaborators/outsider", {"permission": "read"}, by="admin")
    repo.add_comment(number, "/imp count the goats too", by="outsider")

    open_page(page, fleet)
    expect(page.locator(".need").filter(has_text="Count the sheep")).to_contain_text("Checks pending")
    expect(page.locator(".need").filter(has_text="outsider")).to_contain_text('add "outsider" to trusted')
    page.get_by_role("link", name=f"Review #{number}").press("Enter")
    expect(panel.locator("tr.added .code")).to_have_text("two")
    expect(panel.get_by_role("list", name="Checks")).to_contain_text("unit-tests")
    expect(panel).to_contain_text(f"merge commit {head[:12]} into main")
    press_button(panel, "Accept and merge")
    expect(panel).to_contain_text("You accepted this commit.")
    assert repo.list_pulls()
    repo.set_status(head, "success", "unit-tests")
    wait_until(lambda: repo.is_closed(number))
    assert (repo.read_file("sheep.txt"), len(fleet.agent.list_prompts(number))) == ("two\n", 2)
    assert len(repo.list_comments(pull["number"], f"operator accepted commit {head}")) == 1
