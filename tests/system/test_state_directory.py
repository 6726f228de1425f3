"""A state directory that is full, corrupt or deleted."""

import errno
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import components
from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.scripted_agent import call_finish, call_tool, sleep_until_cancelled, wait_for_file, write_file
from tests.system.common import (
    SHORT_BACKOFF,
    get_branch_name,
    list_duplicate_keys,
    list_log_events,
    list_records,
    list_summaries,
)

DISK_FULL_MESSAGE = "cannot be written"


class SmallDisk:
    """A tmpfs at `path`, in the mount namespace of `namespace_process`. `python` runs in that namespace."""

    def __init__(self, path, namespace_process):
        self.path, self.python = path, path.with_name("python")
        self._filler = Path(f"/proc/{namespace_process.pid}/root{path}/filler")
        nsenter_command = [components.find_program("nsenter"), f"--target={namespace_process.pid}", "--mount"]
        nsenter_command += ["--user", "--preserve-credentials"] if os.geteuid() else []
        chdir_command = ["sh", "-c", 'cd "$0" && exec "$@"']
        self.python.write_text(
            f'#!/bin/sh\nexec {shlex.join(nsenter_command + chdir_command)} "$PWD" {shlex.quote(sys.executable)} "$@"'
        )
        self.python.chmod(0o755)

    def fill_space(self):
        with self._filler.open("ab", buffering=0) as file, pytest.raises(OSError) as caught:
            while True:
                file.write(bytes(4096))
        assert caught.value.errno == errno.ENOSPC

    def free_space(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    unshare = [components.find_program("unshare"), "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && read end', path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process:
        if not namespace_process.stdout.readline():
            components.report_missing("a private mount namespace")
        yield SmallDisk(path, namespace_process)


@pytest.fixture
def small_disk_fleet(disk, fleets, repo, agent):
    tables = {"state_dir": str(disk.path / "state"), "repos": build_repos_table(repo), "limits": SHORT_BACKOFF}
    return fleets(
        build_tracker_table(repo),
        agent.build_executor_table(),
        {"IMP": {"concurrency": 4}},
        python=disk.python,
        **tables,
    )


def list_attempt_counts(repo, number):
    return [record.claim.attempts for record in list_records(repo, number) if record.claim]


def test_a_full_disk_stops_new_work_and_loses_nothing(small_disk_fleet, disk, repo, agent, tmp_path):
    fleet, trigger = small_disk_fleet, tmp_path / "go"
    finishing, failing, discussion = (
        repo.create_ready_issue(),
        repo.create_ready_issue(),
        repo.create_issue("Just talk"),
    )
    agent.set_plan(finishing, [write_file("a.txt", "a\n"), wait_for_file(trigger), call_finish()])
    agent.set_plan(failing, [wait_for_file(trigger), write_file("b.txt", "b\n"), call_finish()])
    fleet.start()
    wait_until(lambda: len(agent.list_prompts()) == 2)
    disk.fill_space()
    trigger.touch()
    repo.add_comment(discussion, "/imp are you there?")
    wait_until(lambda: any(DISK_FULL_MESSAGE in line for line in list_log_events(fleet, "error")))
    later = repo.create_ready_issue()
    wait_until(lambda: any(line.startswith("retrying") for line in list_log_events(fleet, "info")))
    time.sleep(3)  # several polls, in which nothing may happen
    response = fleet.fetch_path("/readyz")
    assert (response.status_code, DISK_FULL_MESSAGE in response.text) == (503, True)
    assert (repo.list_comments(later), len(agent.list_prompts())) == ([], 2)

    disk.free_space()
    wait_until(
        lambda: (
            all(list_summaries(repo, number) for number in (finishing, failing, later))
            and repo.list_comments(discussion, "Done.")
        )
    )
    assert [repo.read_file("a.txt", get_branch_name(finishing)), repo.read_file("b.txt", get_branch_name(failing))] == [
        "a\n",
        "b\n",
    ]
    assert [len(agent.list_prompts(number)) for number in (finishing, failing, later, discussion)] == [1, 2, 1, 1]
    assert [list_attempt_counts(repo, number) for number in (finishing, failing, later)] == [[0]] * 3
    assert (len(list_log_events(fleet, "error")), fleet.fetch_path("/readyz").status_code) == (1, 200)


@pytest.mark.soak
def test_a_fleet_stops_on_a_full_disk_and_reports_why_it_cannot_start(small_disk_fleet, disk, repo, agent):
    def assert_start_fails():
        result = fleet.run_command("--once")
        assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
        assert "state_dir" in result.stderr and "free some space" in result.stderr

    fleet, number = small_disk_fleet, repo.create_ready_issue()
    agent.set_plan(number, [write_file("a.txt", "a\n"), sleep_until_cancelled()], [call_finish()])
    disk.fill_space()
    assert_start_fails()
    disk.free_space()
    fleet.start()
    wait_until(lambda: agent.list_prompts(number))
    disk.fill_space()
    repo.add_comment(number, "Mind the gap.")
    wait_until(lambda: DISK_FULL_MESSAGE in fleet.read_output())
    fleet.stop()
    disk.fill_space()
    assert_start_fails()

    disk.free_space()
    fleet.start()
    wait_until(lambda: "agent/review" in repo.get_labels(number))
    assert "Mind the gap." in agent.list_prompts(number)[-1]["text"]
    assert (
        repo.read_file("a.txt", get_branch_name(number)),
        list_attempt_counts(repo, number),
        list_duplicate_keys(repo, number),
    ) == ("a\n", [0], [])


def overwrite_pages(state):
    size = (state / "state.db").stat().st_size
    with (state / "state.db").open("r+b") as file:
        file.seek(4096)
        file.write(b"\xa5" * (size - 4096))


def replace_with_text(state):
    (state / "state.db").write_text("not a database\n" * 100)


def change_one_byte(state):
    content = (state / "state.db").read_bytes()
    assert b'"phase":"parked"' in content
    (state / "state.db").write_bytes(content.replace(b'"phase":"parked"', b'"phase":"parket"'))


def corrupt_instance_id(state):
    (state / "instance").write_bytes(b"\xff\xfe")


@pytest.mark.parametrize(
    "corrupt_state",
    [
        change_one_byte,
        *(
            pytest.param(function, marks=pytest.mark.soak)
            for function in (corrupt_instance_id, overwrite_pages, replace_with_text, shutil.rmtree)
        ),
    ],
)
def test_lost_state_is_rebuilt_from_the_board(fleets, repo, agent, corrupt_state):
    done, parked, review, working = (repo.create_ready_issue() for _ in range(4))
    discussion = repo.create_issue("Just talk")
    agent.set_plan(parked, [call_tool("ask", question="Which colour?", options=["Red", "Green"])], [call_finish()])
    agent.set_plan(review, [write_file("a.txt", "a\n"), call_finish()])
    agent.set_plan(working, [sleep_until_cancelled()], [call_finish()])
    # Deleting the directory deletes the instance id, so the fleet waits for its own leases to expire.
    limits = {"lease": "10s"} if corrupt_state is shutil.rmtree else {}
    fleet = fleets(
        build_tracker_table(repo), agent.build_executor_table(), repos=build_repos_table(repo), limits=limits
    ).start()
    repo.add_comment(discussion, "/imp are you there?")
    wait_until(lambda: "agent/review" in repo.get_labels(review) and "agent/needs-input" in repo.get_labels(parked))
    wait_until(lambda: repo.is_closed(done) and agent.list_prompts(working) and repo.list_comments(discussion, "Done."))
    fleet.stop()

    instance = (fleet.directory / ".boardmate/instance").read_bytes()
    corrupt_state(state := fleet.directory / ".boardmate")
    name = "instance" if corrupt_state is corrupt_instance_id else "state.db"
    corrupt_contents = [path.read_bytes() for path in state.glob(name)]
    repo.add_comment(parked, "2")
    repo.merge_pull(repo.list_pulls()[0]["number"])
    fleet.start()
    wait_until(lambda: all(repo.is_closed(number) for number in (parked, review, working)))
    fleet.stop()
    assert [path.read_bytes() for path in state.glob("corrupt-*")] == corrupt_contents
    assert ((state / "instance").read_bytes() == instance) == (corrupt_state is not shutil.rmtree)
    assert ["is corrupt" in line for line in list_log_events(fleet, "error")] == [True] * len(corrupt_contents)
    assert [len(agent.list_prompts(number)) for number in (done, parked, review, working, discussion)] == [
        1,
        2,
        1,
        2,
        1,
    ]
    assert [len(list_summaries(repo, number)) for number in (done, parked, review, working)] == [1] * 4
    assert "Green" in agent.list_prompts(parked)[1]["text"]
    assert sorted(issue["title"][-9:] for issue in repo.list_issues("all", "Status:")) == ["(Cycle 1)", "(Cycle 2)"]
