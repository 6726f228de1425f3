"""One issue becomes three merged pull requests in two repositories of a real Gitea, although the fleet is killed."""

import threading

from tests.support.fleets import build_tracker_table, wait_until
from tests.support.gitea import Repo
from tests.support.scripted_agent import call_finish, call_tool, run_shell, write_file
from tests.system.common import list_duplicate_keys, list_log_events

STEPS = [
    {"id": "page", "title": "Show accounts", "body": "List them.", "blocked_by": ["api"], "repo": "site"},
    {"id": "api", "title": "Serve accounts", "body": "Return them.", "blocked_by": ["schema"]},
    {"id": "schema", "title": "Store accounts", "body": "Add a table."},
]


def wait_for_pull(repo, title):
    (pull,) = wait_until(lambda: [pull for pull in repo.list_pulls() if pull["title"] == title])
    return pull["number"]


def test_an_approved_plan_is_merged_in_order_across_repositories_and_kills(fleets, repo, agent, proxy):
    app, site = repo, Repo(repo.gitea, owner=repo.owner, name="site")
    parent = app.create_ready_issue("Add accounts")
    agent.set_plan(f"app#{parent}", [call_tool("propose_plan", summary="Three parts.", steps=STEPS)])
    agent.set_plan("*", [run_shell("ls"), write_file("{item}.txt", "Done.\n"), call_finish()])
    tracker = build_tracker_table(app, repo=f"{app.owner}/*", coordination_repo=app.name, endpoint=proxy.url)
    fleet = fleets(tracker, agent.build_executor_table(), repos={"all": {"forge": "main", "ci_interval": "1s"}})
    is_killed = threading.Event()

    def kill_at_second_child(request):
        """Gitea creates the issue, and the fleet never learns its number."""
        if request.path.endswith("/issues") and b'"Serve accounts"' in request.body and not is_killed.is_set():
            fleet.kill()
            is_killed.set()

    proxy.rule = kill_at_second_child
    fleet.start()
    wait_until(lambda: "agent/needs-input" in app.get_labels(parent))
    assert [issue["number"] for issue in app.list_issues("all", " accounts")] == [parent]
    app.add_comment(parent, "1")
    wait_until(lambda: is_killed.is_set() and app.list_issues("all", "Serve accounts"))
    fleet.start()

    app.merge_pull(wait_for_pull(app, "Store accounts"))
    second_pull = wait_for_pull(app, "Serve accounts")
    fleet.kill()
    assert (site.list_pulls("all"), len(agent.list_prompts())) == ([], 3)
    app.merge_pull(second_pull)
    fleet.start()
    last_pull = wait_for_pull(site, "Show accounts")
    assert not app.is_closed(parent)
    site.merge_pull(last_pull)
    wait_until(lambda: app.is_closed(parent) and not app.get_labels(parent))

    (schema,), (api,) = app.list_issues("all", "Store accounts"), app.list_issues("all", "Serve accounts")
    (page,) = site.list_issues("all")
    names = [f"app#{parent}", f"app#{schema['number']}", f"app#{api['number']}", f"site#{page['number']}"]
    assert [prompt["item"] for prompt in agent.list_prompts()] == names
    assert f"{names[1]}.txt" in agent.list_events(names[2], "shell")[0]["output"]
    assert [pull["merged"] for each in (app, site) for pull in each.list_pulls("all")] == [True] * 3
    assert {issue["state"] for issue in (schema, api, page)} == {"closed"}
    assert [each["title"] for each in site.call_api("GET", f"issues/{page['number']}/dependencies")] == [api["title"]]
    (progress,) = app.list_comments(parent, "Plan progress")
    assert "3 of 3 steps complete" in progress
    assert (list_duplicate_keys(app, parent), list_log_events(fleet, "error")) == ([], [])
