"""Copies of the coordinator's and a runner's state directories, started beside the originals."""

import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.adapters.pool.cluster import is_alive
from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_finish, wait_for_file


def count_stored_runs(fleet):
    with closing(sqlite3.connect(fleet.directory / ".boardmate/state.db")) as database:
        return database.execute("SELECT count(*) FROM kv WHERE grp = 'pool pool runs'").fetchone()[0]


@pytest.mark.soak
def test_copies_do_not_affect_the_originals_run(temporal, pooled_fleets, runners, repo, agent, tmp_path):
    agent.set_plan("*", [wait_for_file(tmp_path / "gate"), call_finish()])
    original, item = pooled_fleets(temporal), repo.create_ready_issue()
    runner = runners(original, "original").start(wait=False)
    original.start()
    (prompt,) = wait_until(lambda: agent.list_prompts(item))

    copy = pooled_fleets(temporal)
    runner_copy = runners(original, "copy")
    for source, target in ((original.directory, copy.directory), (runner.directory, runner_copy.directory)):
        shutil.copytree(source / ".boardmate", target / ".boardmate", symlinks=True)
    runner_copy.start()
    assert is_alive(prompt["pid"])
    assert len({re.search(r"Runner (\S+) has", each.read_output())[1] for each in (runner, runner_copy)}) == 2
    copy.start()
    wait_until(lambda: "a copy of this state directory" in copy.read_output())
    wait_until(lambda: count_stored_runs(copy) == 0, timeout=10)  # it would terminate them after `ORPHAN_TIMEOUT`
    assert count_stored_runs(original) == 1
    (tmp_path / "gate").touch()
    wait_until(lambda: repo.is_closed(item))
    assert len(agent.list_prompts(item)) == 1

    original.stop()
    second = repo.create_ready_issue()
    wait_until(lambda: repo.is_closed(second))
    runs = [name.split("/") for name, _ in temporal.list_workflows("/attempt-")]
    assert len({parts[0] for parts in runs}) == 2
