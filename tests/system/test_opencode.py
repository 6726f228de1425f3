"""The real opencode, in the sandbox, on a real Gitea. Only its model is scripted."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import netns
from tests.support.attachments import build_image, upload_asset
from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.sandbox import require_bubblewrap
from tests.support.scripted_model import ScriptedModel, ShellStep, TextStep, ToolCallStep, WriteFileStep
from tests.system.common import get_branch_name, list_log_events, list_posts, list_summaries
from tests.system.dashboard.browser import launch_chromium


@pytest.fixture
def model():
    require_bubblewrap()
    with ScriptedModel() as server:
        yield server


@netns.private
def test_an_edit_is_pushed_to_the_items_branch_and_shown_in_the_dashboard(fleets, repo, model):
    number = repo.create_ready_issue("Greet the world", body="Write the greeting in Esperanto.")
    upload_asset(repo, f"issues/{number}", "flag.jpg", build_image("JPEG"))
    print_pid_1 = ShellStep('echo "pid 1 is $(cat /proc/1/comm)"')
    model.add_steps(
        print_pid_1,
        WriteFileStep("hello.txt", "Saluton\n"),
        ToolCallStep("finish", {"summary": "I greeted."}),
        TextStep("Bye"),
    )
    fleet = fleets(
        build_tracker_table(repo), model.build_executor_table("opencode"), repos=build_repos_table(repo)
    ).start()

    wait_until(lambda: "agent/review" in repo.get_labels(number), 200)
    assert "Write the greeting in Esperanto." in model.last_request_text
    assert '"url": "data:image/png;base64,' in model.last_request_text
    assert f"at the commit `{repo.get_head()[:12]}`" in model.last_request_text
    assert "pid 1 is bwrap" in model.last_request_text
    assert repo.read_file("hello.txt", get_branch_name(number)) == "Saluton\n"
    assert [pull["head"]["ref"] for pull in repo.list_pulls()] == [get_branch_name(number)]
    assert len(list_posts(repo, number, "I greeted.")) == 1
    with launch_chromium() as browser:
        page = browser.new_page()
        page.goto(fleet.run_command("dashboard").stdout.strip())
        page.get_by_role("link", name=f"Review #{number}").press("Enter")
        expect(page.locator("tr.added .code")).to_have_text("Saluton")
        expect(page.get_by_role("log")).to_contain_text(re.compile(r"/proc/1/comm.*hello\.txt.*I greeted\.", re.S))
    fleet.stop()
    assert list_log_events(fleet, "error") == []


@netns.private
@pytest.mark.soak
def test_a_parked_run_resumes_the_same_session_after_a_restart(fleets, repo, model):
    number = repo.create_ready_issue("Add storage")
    # Only the agent's own session holds this command's output: the thread and the workspace do not.
    question = {"question": "Which database?", "options": ["SQLite", "PostgreSQL"]}
    model.add_steps(ShellStep("echo quince-$((6 * 7))"), ToolCallStep("ask", question), TextStep("I will wait."))
    fleet = fleets(
        build_tracker_table(repo), model.build_executor_table("opencode"), repos=build_repos_table(repo)
    ).start()
    wait_until(lambda: repo.get_assignees(number) == {"reviewer"}, 200)
    assert "agent/needs-input" in repo.get_labels(number)
    wait_until(lambda: not model.steps)
    fleet.stop()

    request_count = len(model.requests)
    model.add_steps(
        WriteFileStep("db.txt", "PostgreSQL\n"), ToolCallStep("finish", {"summary": "Stored."}), TextStep("Bye")
    )
    fleet.start()
    repo.add_comment(number, "The second, with pooling.")
    wait_until(lambda: "agent/review" in repo.get_labels(number), 200)
    resumed_request = str(model.requests[request_count])
    assert "quince-42" in resumed_request
    assert "The second, with pooling." in resumed_request
    assert repo.read_file("db.txt", get_branch_name(number)) == "PostgreSQL\n"
    assert "agent/needs-input" not in repo.get_labels(number)
    assert (len(repo.list_comments(number, "**Question:**")), len(list_summaries(repo, number))) == (1, 1)


@netns.private
@pytest.mark.soak
def test_a_persons_pull_request_is_reviewed_inline_fixed_when_offered_and_merged_after_approval(fleets, repo, model):
    person_commit = repo.commit_file("total.py", "def total(prices):\n    return max(prices)\n", "topic", start="main")
    number = repo.open_pull("topic", "Add totals", by="teammate")
    repo.set_status(person_commit, "success")
    finding = {"path": "total.py", "line": 2, "body": "This is the largest price, not the sum."}
    review = {"verdict": "request_changes", "body": "One fault.", "comments": [finding]}
    model.add_steps(
        ShellStep("git rev-parse HEAD | sed 's/^/workspace at /'"),
        ToolCallStep("submit_review", review),
        ToolCallStep("finish", {"summary": "I reviewed it."}),
        TextStep("Bye"),
    )
    repos = build_repos_table(repo, merge="approved")
    fleet = fleets(build_tracker_table(repo), model.build_executor_table("opencode"), repos=repos).start()

    repo.call_api("POST", f"pulls/{number}/requested_reviewers", {"reviewers": ["bot"]}, by="teammate")
    (submitted,) = wait_until(lambda: list_reviews(repo, number, "REQUEST_CHANGES"), 200)
    (inline,) = repo.call_api("GET", f"pulls/{number}/reviews/{submitted['id']}/comments")
    assert (submitted["user"]["login"], submitted["commit_id"]) == ("bot", person_commit)
    assert (inline["path"], inline["position"]) == ("total.py", 2)
    assert finding["body"] in inline["body"]
    assert "+    return max(prices)" in str(model.requests[0])
    assert f"workspace at {person_commit}" in model.last_request_text
    wait_until(lambda: not model.steps)

    request_count, fixed_text = len(model.requests), "def total(prices):\n    return sum(prices)\n"
    model.add_steps(
        ShellStep("sed -i s/max/sum/ total.py"),
        ToolCallStep("finish", {"summary": "It sums now.", "title": "Sum the prices"}),
        TextStep("Bye"),
    )
    repo.add_labels(number, "agent/ready", by="teammate")
    wait_until(lambda: "agent/review" in repo.get_labels(number), 200)
    assert finding["body"] in str(model.requests[request_count])
    assert repo.read_file("total.py", "topic") == fixed_text
    assert [(pull["number"], pull["title"]) for pull in repo.list_pulls()] == [(number, "Add totals")]

    repo.set_status(fixed_commit := repo.get_head("topic"), "success")
    wait_until(lambda: "approv" in fleet.run_command("why", str(number)).stdout)
    assert not repo.is_closed(number)
    wait_until(lambda: repo.call_api("GET", f"pulls/{number}")["head"]["sha"] == fixed_commit)
    repo.submit_review(number, "APPROVED", "")
    wait_until(lambda: repo.is_closed(number) and not repo.get_labels(number))
    assert repo.call_api("GET", f"pulls/{number}")["merged_by"]["login"] == "bot"
    assert repo.read_file("total.py") == fixed_text
    assert len(repo.list_comments(number, "It sums now.")) == 1
    assert not repo.list_comments(number, "I reviewed it.")
    fleet.stop()
    assert list_log_events(fleet, "error") == []


def list_reviews(repo, number, state):
    return [review for review in repo.call_api("GET", f"pulls/{number}/reviews") if review["state"] == state]
