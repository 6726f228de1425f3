"""Delivery of an agent's work to the repository, on a real Gitea."""

import subprocess

import pytest

from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.sandbox import require_bubblewrap
from tests.support.scripted_agent import call_finish, run_shell, write_file
from tests.system.common import (
    LOCAL_TRACKER,
    SHORT_BACKOFF,
    get_branch_name,
    is_done,
    list_duplicate_keys,
    list_log_events,
    list_summaries,
    read_front_matter,
    write_board_item,
)


def wait_for_review(repo, number, round_count):
    wait_until(lambda: len(list_summaries(repo, number)) == round_count and "agent/review" in repo.get_labels(number))


def test_an_item_goes_from_ready_label_to_merge(fleets, repo, agent):
    number = repo.create_issue("Count the sheep")
    agent.set_plan(number, *([write_file("sheep.txt", f"{n}\n"), call_finish(f"Round {n}.")] for n in (1, 2, 3)))
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table(), repos=build_repos_table(repo)).start()
    repo.add_labels(number, "agent/ready")
    wait_for_review(repo, number, 1)
    (pull,) = repo.list_pulls()
    assert (pull["title"], "Round 1." in pull["body"]) == ("Count the sheep", True)
    wait_until(lambda: repo.get_assignees(number) == {"reviewer"})

    repo.set_status(repo.get_head(get_branch_name(number)), "failure", "unit-tests", "Expected two sheep")
    wait_for_review(repo, number, 2)
    assert all(part in agent.list_prompts(number)[1]["text"] for part in ("unit-tests", "Expected two sheep"))
    repo.set_status(repo.get_head(get_branch_name(number)), "success", "unit-tests")

    repo.submit_review(pull["number"], text="Nearly there.", inline=[("sheep.txt", 1, "One hides behind the barn.")])
    wait_for_review(repo, number, 3)
    prompt_text = agent.list_prompts(number)[2]["text"]
    assert all(part in prompt_text for part in ("Nearly there.", "One hides behind the barn.", "sheep.txt"))

    repo.merge_pull(pull["number"], delete_branch=True)
    wait_until(lambda: repo.is_closed(number) and repo.get_labels(number) == set())
    wait_until(lambda: not list(fleet.directory.glob(".boardmate/workspaces/*/work")))
    assert repo.read_file("sheep.txt") == "3\n"
    assert len({prompt["session"] for prompt in agent.list_prompts()}) == 1
    assert (len(agent.list_prompts()), len(repo.list_pulls("all")), list_duplicate_keys(repo, number)) == (3, 1, [])
    assert list_log_events(fleet, "error") == list_log_events(fleet, "warning") == []


@pytest.mark.soak
def test_a_merge_conflict_is_sent_to_the_agent(fleets, repo, agent):
    number = repo.create_ready_issue()
    resolve_conflict = [run_shell("cat README.md"), write_file("README.md", "both\n"), call_finish("Merged.")]
    agent.set_plan(number, [write_file("README.md", "ours\n"), call_finish()], resolve_conflict)
    fleets(build_tracker_table(repo), agent.build_executor_table(), repos=build_repos_table(repo)).start()
    wait_for_review(repo, number, 1)
    repo.commit_file("README.md", "theirs\n")

    wait_for_review(repo, number, 2)
    assert "README.md" in agent.list_prompts(number)[1]["text"]
    assert all(part in agent.list_events(number, "shell")[0]["output"] for part in ("<<<<<<<", "ours", "theirs"))
    repo.merge_pull(repo.list_pulls()[0]["number"])
    wait_until(lambda: repo.is_closed(number))
    assert (repo.read_file("README.md"), len(agent.list_prompts())) == ("both\n", 2)


def test_a_local_board_delivers_through_a_forge(fleets, repo, agent):
    agent.set_plan(
        "*",
        [write_file("a.txt", "one\n"), call_finish()],
        [write_file("a.txt", "two\n"), call_finish("Counted again.")],
    )
    trackers = {"board": LOCAL_TRACKER, "main": build_tracker_table(repo)}
    fleet = fleets(
        None,
        agent.build_executor_table(),
        {"IMP": {"tracker": "board"}},
        trackers=trackers,
        repos=build_repos_table(repo),
    )
    item = write_board_item(fleet, 1)
    fleet.start()
    wait_until(lambda: "agent/review" in read_front_matter(item))
    (pull,) = repo.list_pulls()
    assert pull["html_url"] in item.read_text()

    repo.add_comment(pull["number"], "Make it two.")
    wait_until(lambda: repo.list_comments(pull["number"], "Counted again."))
    assert "Make it two." in agent.list_prompts()[1]["text"]
    repo.merge_pull(pull["number"])
    wait_until(lambda: is_done(item))
    assert repo.read_file("a.txt") == "two\n"
    assert repo.list_issues("all") == []


def test_without_a_forge_the_branch_is_pushed_and_named_in_a_comment(fleets, repo, agent, tmp_path):
    remote = tmp_path / "remote.git"
    subprocess.run(["git", "clone", "-q", "--bare", repo.clone_url, remote], check=True)
    number = repo.create_ready_issue()
    agent.set_plan(number, [write_file("a.txt", "one\n"), call_finish()])
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table(), repos={"app": {"url": str(remote)}}).start()
    wait_for_review(repo, number, 1)
    assert subprocess.check_output(["git", "-C", remote, "show", f"{get_branch_name(number)}:a.txt"]) == b"one\n"
    assert len(repo.list_comments(number, f"`{get_branch_name(number)}`")) == 1
    assert repo.list_pulls("all") == []

    repo.close_issue(number)
    wait_until(
        lambda: repo.get_labels(number) == set() and not list(fleet.directory.glob(".boardmate/workspaces/*/work"))
    )


def test_hooks_run_in_order_and_only_verified_work_is_pushed(fleets, repo, agent, tmp_path):
    calls = tmp_path / "calls"
    hooks = {name: f"echo {name} >> {calls}" for name in ("after_create", "before_run", "after_run", "before_remove")}
    verify = f"echo verify >> {calls}; grep good a.txt || {{ echo a.txt is $((2 + 2)) kinds of bad; false; }}"
    number = repo.create_ready_issue()
    list_remote_branches = run_shell(f"git ls-remote {repo.clone_url} 'boardmate/*'")
    agent.set_plan(
        number,
        [write_file("a.txt", "bad\n"), call_finish()],
        [list_remote_branches, write_file("a.txt", "good\n"), call_finish()],
    )
    repos = build_repos_table(repo, hooks=hooks, verify=verify)
    fleets(build_tracker_table(repo), agent.build_executor_table(), repos=repos, limits=SHORT_BACKOFF).start()

    wait_for_review(repo, number, 1)
    assert "a.txt is 4 kinds of bad" in agent.list_prompts(number)[1]["text"]
    assert [(event["code"], event["output"]) for event in agent.list_events(number, "shell")] == [(0, "")]
    repo.merge_pull(repo.list_pulls()[0]["number"])
    wait_until(lambda: "before_remove" in calls.read_text())
    assert calls.read_text().split() == ["after_create", *["before_run", "after_run", "verify"] * 2, "before_remove"]
    assert repo.read_file("a.txt") == "good\n"


def test_a_command_agent_calls_tools_from_the_sandbox(fleets, repo):
    require_bubblewrap()
    script = """
        set -e
        grep -q 'Name the cat' -
        boardmate tool forgejo_comment --body "Thinking about item $BOARDMATE_ITEM under $(cat /proc/1/comm)."
        boardmate tool decide 'choice=Call it Tom' reversible=true confident=false > cat.json
        boardmate tool finish '{"summary": "It is Tom."}'
    """
    number = repo.create_ready_issue("Name the cat")
    fleets(
        build_tracker_table(repo), {"kind": "command", "command": ["sh", "-c", script]}, repos=build_repos_table(repo)
    ).start()
    wait_for_review(repo, number, 1)
    assert len(repo.list_comments(number, f"Thinking about item {number} under bwrap.")) == 1
    assert "proceed-with-trail" in repo.read_file("cat.json", get_branch_name(number))
    assert all(part in repo.list_pulls()[0]["body"] for part in ("Call it Tom", "It is Tom."))
    assert "agent/assumption" in repo.get_labels(number)
