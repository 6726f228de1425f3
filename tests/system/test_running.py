"""Startup, shutdown and the run modes."""

import os
import pty
import select
import socket
import subprocess

import pytest

from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.scripted_agent import call_finish, call_tool, sleep_until_cancelled, spawn_daemon, write_file
from tests.system.common import (
    LOCAL_TRACKER,
    get_branch_name,
    is_alive,
    is_done,
    list_log_events,
    list_records,
    list_summaries,
    write_board_item,
)


@pytest.fixture
def closed_port():
    """A port that is bound, so that no other process gets it, but not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.mark.parametrize("key", ["api_key", "repo", "endpoint", "url"])
def test_an_invalid_setting_stops_startup_with_a_one_line_error(fleets, repo, agent, key):
    invalid_values = {
        "api_key": "0123456789abcdef",
        "repo": f"{repo.owner}/ap",
        "endpoint": f"{repo.endpoint}/{repo.name}",
    }
    number, tracker, repos = repo.create_ready_issue(), build_tracker_table(repo), build_repos_table(repo)
    if key == "url":
        repos["app"]["url"] = f"{repo.endpoint}/{invalid_values['repo']}.git"
    else:
        tracker[key] = invalid_values[key]
    result = fleets(tracker, agent.build_executor_table(), repos=repos).run_command("--fleet", "fleet.toml")
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (error_line,) = result.stderr.splitlines()
    assert error_line.startswith("fleet.toml: repos.app.url" if key == "url" else f"fleet.toml: trackers.main.{key} ")
    assert tracker["api_key"] not in error_line
    assert (repo.list_comments(number), len(repo.list_issues("all"))) == ([], 1)


def test_https_on_an_http_port_stops_startup(fleets, repo, agent):
    result = fleets(
        build_tracker_table(repo, endpoint=repo.endpoint.replace("http:", "https:")), agent.build_executor_table()
    ).run_command()
    assert (result.returncode, result.stderr.startswith("fleet.toml: trackers.main.endpoint ")) == (2, True), (
        result.stderr
    )


def test_status_names_a_board_file_whose_name_is_not_utf8(fleets, agent):
    fleet = fleets(LOCAL_TRACKER, agent.build_executor_table())
    valid_item = write_board_item(fleet, 1)
    valid_item.with_name(os.fsdecode(b"BOARD-7-caf\xe9.md")).write_text("# Misnamed\n")
    fleet.start()
    wait_until(lambda: is_done(valid_item))
    status = fleet.run_command("status")
    assert (status.returncode, "BOARD-7-caf" in status.stdout) == (0, True), status.stderr


def test_a_tracker_that_is_down_at_startup_is_retried_while_the_other_is_served(fleets, repo, agent, proxy):
    number, proxy.down = repo.create_ready_issue(), True
    agent.set_plan(number, [write_file("a.txt", "a\n"), call_finish()])
    trackers = {"main": build_tracker_table(repo, endpoint=proxy.url), "board": LOCAL_TRACKER}
    agents = {"IMP": {"tracker": "main"}, "DOC": {"tracker": "board", "repo": ""}}
    repos = build_repos_table(repo, url=f"{proxy.url}/{repo.name}.git")
    fleet = fleets(None, agent.build_executor_table(), agents, trackers=trackers, repos=repos)
    local_item = write_board_item(fleet, 1)
    fleet.start(wait=False)
    wait_until(lambda: is_done(local_item))
    fleet.url = (fleet.directory / ".boardmate/address").read_text().strip()
    response = fleet.fetch_path("/readyz")
    assert (response.status_code, response.text) == (
        503,
        "starting: waiting for the tracker main and the repository app\n",
    )
    assert "gave no answer" in fleet.run_command("status").stdout

    proxy.down = False
    wait_until(lambda: "agent/review" in repo.get_labels(number))
    assert (fleet.fetch_path("/readyz").status_code, list_log_events(fleet, "error")) == (200, [])
    assert sum("cannot be read" in line for line in list_log_events(fleet, "warning")) == 1


def test_nothing_is_claimed_until_a_repository_that_is_down_at_startup_responds(fleets, repo, agent, proxy):
    number, proxy.down = repo.create_ready_issue(), True
    fleet = fleets(
        build_tracker_table(repo),
        agent.build_executor_table(),
        repos=build_repos_table(repo, url=f"{proxy.url}/{repo.name}.git"),
    )
    fleet.start(wait=False)
    wait_until(lambda: len(proxy.requests) > 1)  # the check has been repeated
    assert repo.list_comments(number) == []
    proxy.down = False
    wait_until(lambda: repo.is_closed(number))


@pytest.mark.parametrize("command", [["--once"], ["--dry-run", "--once"], ["work", "1"], ["hold", "1"]], ids=" ".join)
def test_a_one_shot_command_names_the_tracker_that_is_down(fleets, repo, agent, closed_port, command):
    result = fleets(
        build_tracker_table(repo, endpoint=f"http://127.0.0.1:{closed_port}"), agent.build_executor_table()
    ).run_command(*command)
    assert (result.returncode, "the tracker main" in result.stderr.splitlines()[-1]) == (1, True), result.stderr


CRASH_SCRIPT = """
import runtime.app.fleet
from runtime.cli import main

async def fail(fleet):
    raise AttributeError(f"no such name: {fleet.settings.secrets[0]}")

runtime.app.fleet.check_repos = fail
main()
"""


@pytest.mark.parametrize("variables", [{}, {"BOARDMATE_TRACEBACK": "1"}], ids=["short", "whole"])
def test_an_unexpected_crash_prints_its_cause(fleets, repo, agent, variables):
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table(), env=variables)
    command = [fleet.python, "-c", CRASH_SCRIPT]
    result = subprocess.run(command, cwd=fleet.directory, env=fleet.env, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "AttributeError: no such name: ***" in result.stderr) == (1, True), result.stderr
    if variables:
        assert "in open_fleet" in result.stderr
    else:
        assert result.stderr.splitlines() == [
            "Boardmate crashed: AttributeError: no such name: *** (in fail, <string>:6)",
            "Set BOARDMATE_TRACEBACK=1 to print the whole traceback.",
        ]


def test_sigterm_suspends_a_run_and_the_next_start_resumes_it(fleets, repo, agent):
    number = repo.create_ready_issue()
    agent.set_plan(
        number,
        [write_file("half.txt", "half\n"), spawn_daemon(), sleep_until_cancelled()],
        [write_file("rest.txt", "rest\n"), call_finish()],
    )
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table(), repos=build_repos_table(repo)).start()
    (daemon,) = wait_until(lambda: agent.list_events(number, "child"))
    fleet.stop()
    assert not is_alive(daemon["pid"]) and not is_alive(daemon["child"])
    assert len(repo.list_comments(number, "Suspended")) == 1
    assert repo.list_issues(title="Status:") == []

    fleet.start()
    wait_until(lambda: "agent/review" in repo.get_labels(number))
    first, second = agent.list_prompts(number)
    assert first["session"] == second["session"]
    assert [repo.read_file(name, get_branch_name(number)) for name in ("half.txt", "rest.txt")] == ["half\n", "rest\n"]
    assert [(record.claim.epoch, record.claim.attempts) for record in list_records(repo, number) if record.claim] == [
        (1, 0)
    ]
    assert list_log_events(fleet, "error") == []


def test_once_completes_all_work_that_needs_no_person_and_exits(fleets, repo, agent):
    plain, blocked, asking = repo.create_ready_issue(), repo.create_ready_issue(), repo.create_ready_issue()
    held = repo.create_ready_issue(labels=["needs feedback"])
    repo.add_blocker(blocked, plain)
    agent.set_plan(asking, [call_tool("ask", question="Which colour?")])
    result = fleets(build_tracker_table(repo), agent.build_executor_table()).run_command("--once")
    assert result.returncode == 0, result.stderr
    assert [repo.is_closed(number) for number in (plain, blocked, asking, held)] == [True, True, False, False]
    assert "agent/needs-input" in repo.get_labels(asking)
    assert (repo.list_comments(held), repo.list_issues(title="Status:")) == ([], [])


def test_a_dry_run_writes_nothing(fleets, repo, agent, proxy):
    repo.create_ready_issue("Paint the fence")
    repo.set_status(repo.get_head(), "success")
    trackers = {"main": build_tracker_table(repo, endpoint=proxy.url), "board": LOCAL_TRACKER}
    agents = {"IMP": {"tracker": "main"}, "DOC": {"tracker": "board"}}
    repos = build_repos_table(repo, url=f"{proxy.url}/{repo.name}.git")
    fleet = fleets(None, agent.build_executor_table(), agents, trackers=trackers, repos=repos)
    write_board_item(fleet, 1, "Oil the gate")

    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in fleet.directory.rglob("*")}

    before = snapshot_files()
    result = fleet.run_command("--dry-run", "--once")
    assert result.returncode == 0, result.stderr
    assert all(f"would claim: {title}" in result.stderr for title in ("Paint the fence", "Oil the gate"))
    assert {request.method for request in proxy.requests} == {"GET"}
    assert (snapshot_files(), agent.list_events()) == (before, [])


def test_work_asks_at_the_terminal_and_parks_nothing(fleets, repo, agent):
    number, other = repo.create_issue("Pick a colour"), repo.create_ready_issue()
    agent.set_plan(
        number, [call_tool("ask", question="Which colour?", options=["Red", "Green"]), call_finish("Painted.")]
    )
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table())
    master_fd, slave_fd = pty.openpty()
    command = [fleet.python, "-m", "runtime", "work", str(number)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    fleet.process = subprocess.Popen(command, cwd=fleet.directory, env=fleet.env, **streams)
    screen = bytearray()

    def is_on_screen(text):
        while select.select([master_fd], [], [], 0)[0]:
            screen.extend(os.read(master_fd, 65536))
        return text in screen.decode(errors="replace")

    try:
        wait_until(lambda: is_on_screen("Your answer") or fleet.process.poll() is not None)
        assert is_on_screen(f"{number} - Pick a colour") and is_on_screen("2. Green"), screen
        assert repo.get_labels(number) == {"agent/claimed"}
        os.write(master_fd, b"2\n")
        wait_until(lambda: is_on_screen(f"#{number} is closed."))
        assert fleet.process.wait(60) == 0
    finally:
        os.close(master_fd)
        os.close(slave_fd)
    assert agent.list_tool_results(number, "ask") == [{"status": "answered", "answer": "Green"}]
    assert (repo.is_closed(number), len(list_summaries(repo, number))) == (True, 1)
    assert (repo.list_comments(other), repo.list_issues("all", "Status:")) == ([], [])


def test_a_malformed_board_file_is_logged_and_skipped(fleets, agent):
    fleet = fleets(LOCAL_TRACKER, agent.build_executor_table())
    valid_item = write_board_item(fleet, 1)
    invalid_files = {
        write_board_item(fleet, 2): b"---\nlabels: [agent/ready\n---\n# Unclosed\n",
        write_board_item(fleet, 3): b"---\nlabels: [agent/ready]\n---\n# Caf\xe9\n",
        write_board_item(fleet, 4): b"---\nlabels: [agent/ready]\nx: " + b"[" * 5000 + b"]" * 5000 + b"\n---\n# Deep\n",
        write_board_item(fleet, 5): b"---\nlabels: [agent/ready]\n---\n# Large\n" + b"word " * 2_000_000,
    }
    for path, content in invalid_files.items():
        path.write_bytes(content)
    fleet.start()
    wait_until(lambda: is_done(valid_item))
    assert [sum(path.name in line for line in list_log_events(fleet, "warning")) for path in invalid_files] == [
        1
    ] * len(invalid_files)
    assert all(path.read_bytes() == content for path, content in invalid_files.items())

    repaired_item = write_board_item(fleet, 2)
    wait_until(lambda: is_done(repaired_item))
    assert [prompt["item"] for prompt in agent.list_prompts()] == ["BOARD-1", "BOARD-2"]
