"""The state that a release stored is opened without loss, and its work resumes.

Each directory in `stored` was written by the release that it is named for, and is never edited. It has a finished
item with a recorded answer, a parked item, a held item with an operator's comment still in the outbox, and a closed
status issue.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_finish, call_tool
from tests.system.common import LOCAL_TRACKER, is_done, list_log_events, read_front_matter

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())


def restore_release(release, directory):
    for name in ("board", "decisions"):
        shutil.copytree(release / name, directory / name)
    (state := directory / ".boardmate").mkdir(mode=0o700)
    shutil.copy(release / "instance", state)
    with closing(sqlite3.connect(state / "state.db")) as database:
        database.executescript((release / "state.sql").read_text())


def read_outcomes(fleet):
    report = json.loads(fleet.run_command("report", "--since", "all", "--json").stdout)
    return {row["item"]: row["outcome"] for row in report["items"]}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_fleet_resumes_from_the_state_of_a_release(fleets, agent, release):
    # The maximum `keep`, so that the janitor does not delete the history.
    fleet = fleets(LOCAL_TRACKER, agent.build_executor_table(), keep="3650d")
    restore_release(release, fleet.directory)
    done, parked, held, status, next_status = (fleet.directory / f"board/BOARD-{number}.md" for number in range(1, 6))
    original_texts = {path: path.read_text() for path in (done, status)}
    agent.set_plan("BOARD-2", [call_tool("recall", query="currency of totals"), call_finish()])

    stored = (fleet.directory / ".boardmate/state.db").read_bytes()
    assert "It deletes data." in fleet.run_command("logs", "BOARD-3").stdout
    assert read_outcomes(fleet) == {"BOARD-1": "completed", "BOARD-2": "waiting", "BOARD-3": "waiting"}
    assert (fleet.directory / ".boardmate/state.db").read_bytes() == stored
    fleet.start()
    wait_until(lambda: "Ask billing first." in held.read_text() and next_status.exists())
    assert "(Cycle 2)" in next_status.read_text()
    assert "It deletes data." in fleet.run_command("logs", "BOARD-3").stdout
    assert fleet.run_command("answer", "BOARD-2", "2").returncode == 0
    wait_until(lambda: is_done(parked))
    outcomes = {"BOARD-1": "completed", "BOARD-2": "completed", "BOARD-3": "waiting"}
    wait_until(lambda: read_outcomes(fleet) == outcomes)
    exported = fleet.run_command("report", "--since", "all", "--by", "Agent", "--csv").stdout
    assert exported.splitlines()[1].startswith('"IMP",0,2,0,')
    fleet.stop()

    (prompt,) = agent.list_prompts()
    assert (prompt["item"], "RabbitMQ" in prompt["text"]) == ("BOARD-2", True)
    assert "Euro" in str(agent.list_tool_results(name="recall"))
    assert parked.read_text().count("**Question:**") == 1
    assert (held.read_text().count("Ask billing first."), "needs feedback" in read_front_matter(held)) == (1, True)
    assert {path: path.read_text() for path in original_texts} == original_texts
    assert list_log_events(fleet, "error") == []
