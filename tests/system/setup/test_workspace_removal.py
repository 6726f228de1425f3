"""Counting, selecting and removing many workspaces from the command line."""

import json
import os
import subprocess
import time

import anyio
import pytest

from runtime.cli import workspaces as command
from runtime.cli.setup import inventory
from runtime.domain.errors import BoardmateError
from runtime.domain.model.setup_cache import CacheEntry
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.execution import layers
from runtime.execution.layers.origin import write_origin
from runtime.execution.layers.overlay import Overlay
from runtime.execution.layers.results import store_result
from runtime.execution.workspace import Workspaces
from runtime.execution.workspace.setup_cache.store import ResultStore, lock_result
from tests.support.sandbox import require_overlays

DAY = 86_400
FLEET = """
[trackers.main]
kind = "local"

[executors.main]
kind = "command"
command = "true"

[agents.IMP]

[agents.CRON]
schedule = "0 9 * * *"
"""


@pytest.fixture
def create_workspace(machine):
    (machine.directory / "fleet.toml").write_text(FLEET)
    source = Workspaces(machine.directory / ".boardmate/workspaces")

    def create(name, *files, age=0):
        directory = anyio.run(source.open, WorkspaceSpec(name=name, launcher=None)).process_context.workspace
        for file in files:
            (directory / file).parent.mkdir(exist_ok=True)
            (directory / file).write_text("unpublished")
        for path in (directory, *directory.rglob("*")):
            os.utime(path, (time.time() - age,) * 2)
        return directory

    return create


def list_names(machine, *arguments):
    return [row["name"] for row in json.loads(machine.invoke_cli("workspaces", "--json", *arguments).stdout)]


def test_status_counts_unused_workspaces_without_a_subprocess_and_one_command_removes_them(
    machine, create_workspace, monkeypatch
):
    assert "workspace" not in machine.invoke_cli("status").stdout
    for number in range(300):
        create_workspace(f"main/BOARD-{number}", "stray.log")
    create_workspace("schedule CRON", "in-use.txt")
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", lambda *_, **__: pytest.fail("status started a process"))
        assert "300 unused workspaces; to list: boardmate workspaces --unused" in machine.invoke_cli("status").stdout
        assert json.loads(machine.invoke_cli("status", "--json").stdout)["unused_workspaces"] == 300
    assert len(list_names(machine, "--unused")) == 300
    assert machine.invoke_cli("workspaces", "--remove", "--unused", "--force").exit_code == 0
    assert list_names(machine) == ["schedule CRON"]


def test_prepared_results_are_listed_and_discarded_and_one_in_use_keeps_its_files(machine, create_workspace):
    store, now = ResultStore(machine.directory / ".boardmate/workspaces"), time.time()
    for name in ("app", "site", "docs"):
        store.get_path(name).mkdir(parents=True)
        times = {"setup_at": now, "expires_at": now + DAY}
        store.add_entry(CacheEntry(id=name, key=name, repo=name, base="main", commit="1", size=2**20, **times))
    store.record_hit("app")
    assert "3 results, 3MB of 20GB, 1 hit" in machine.invoke_cli("status").stdout
    assert "main at 1" in machine.invoke_cli("workspaces", "--prepared").stdout
    with pytest.raises(BoardmateError, match="'ap' has no prepared result"):
        machine.invoke_cli("workspaces", "--prepared", "--remove", "--yes", "ap")
    with lock_result(store.get_path("site")):
        output = machine.invoke_cli("workspaces", "--prepared", "--remove", "--yes", "App", "site").stdout
    assert output == "Discarded 2 prepared results. The files of 1 stay until no workspace uses them.\n"
    rows = json.loads(machine.invoke_cli("workspaces", "--prepared", "--json").stdout)
    assert [(row["repo"], row["is_usable"]) for row in rows] == [("docs", True), ("site", False)]

    (nested := machine.directory / ".boardmate/work").mkdir()
    store.root.rename(nested / "workspaces")
    assert len(json.loads(machine.invoke_cli("workspaces", "--prepared", "--json").stdout)) == 2
    nested.rename(machine.directory / "runner")
    assert "--state-dir" in machine.invoke_cli("workspaces", "--prepared").stdout
    arguments = "workspaces", "--prepared", "--remove", "--yes", "--state-dir"
    assert machine.invoke_cli(*arguments, str(machine.directory / "runner")).stdout == "Discarded 2 prepared results.\n"
    with pytest.raises(BoardmateError, match="misspelt cannot be read"):
        machine.invoke_cli(*arguments, str(machine.directory / "misspelt"))


def test_an_overlay_is_marked_and_can_be_flattened(machine, create_workspace):
    require_overlays()
    work = create_workspace("main/1", "notes.txt")
    (origin := layers.get_setup_directory(work.parent.parent)).mkdir()
    work.rename(origin / "work")
    store_result(origin)
    write_origin(work.parent, origin)
    Overlay(work.parent).create(origin)

    assert "--flatten" in machine.invoke_cli("workspaces").stdout
    with pytest.raises(BoardmateError, match="--flatten needs a selection"):
        machine.invoke_cli("workspaces", "--flatten")
    assert "--flatten" not in machine.invoke_cli("workspaces", "--flatten", "1").stdout
    assert (work / "notes.txt").read_text() == "unpublished"


def test_yes_keeps_unpublished_work_that_was_not_named(machine, create_workspace):
    create_workspace("main/1")
    create_workspace("main/2", "notes.txt")
    with pytest.raises(BoardmateError, match="--yes"):
        machine.invoke_cli("workspaces", "--remove", "--unused")
    result = machine.invoke_cli("workspaces", "--remove", "--unused", "--yes", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, [row["name"] for row in report["removed"]]) == (1, ["main/1"])
    (kept,) = report["kept"]
    assert "--force" in kept["reason"]
    assert kept["workspace"]["unpublished"][0] in result.stderr
    assert list_names(machine) == ["main/2"]


def test_several_names_are_removed_unless_one_is_refused(machine, create_workspace):
    for name in ("main/1", "main/2", "main/3", "schedule CRON"):
        create_workspace(name, "notes.txt")
    refusals = {"in use": ["1", "schedule CRON"], "no workspace '9'": ["1", "9"], "no workspace ''": [""]}
    for message, names in (refusals | {"needs a selection": []}).items():
        with pytest.raises(BoardmateError, match=message):
            machine.invoke_cli("workspaces", "--remove", *names, "--force")
    assert len(list_names(machine)) == 4
    assert machine.invoke_cli("workspaces", "--remove", "1", "#3", "main/1", "--yes").exit_code == 0
    assert list_names(machine) == ["main/2", "schedule CRON"]


def test_age_is_that_of_the_newest_file(machine, create_workspace):
    create_workspace("main/1", "src/a.py", age=40 * DAY)
    (create_workspace("main/2", "src/a.py", age=40 * DAY) / "src/a.py").write_text("edited today")
    create_workspace("main/3", "src/a.py", age=20 * DAY)
    create_workspace("schedule CRON", age=40 * DAY)
    with pytest.raises(BoardmateError, match="--older-than must be a duration"):
        machine.invoke_cli("workspaces", "--remove", "--older-than", "30", "--force")
    machine.invoke_cli("workspaces", "--remove", "--older-than", "30d", "--force")
    assert list_names(machine) == ["main/2", "main/3", "schedule CRON"]


@pytest.mark.parametrize(("answers", "expected"), [([True, False], ["main/2"]), ([False, True], ["main/1"])])
def test_unpublished_work_has_its_own_question(machine, create_workspace, monkeypatch, answers, expected):
    create_workspace("main/1")
    create_workspace("main/2", "notes.txt")
    remaining = iter(answers)
    monkeypatch.setattr(command, "ask_confirmation", lambda _: next(remaining))
    machine.invoke_cli("workspaces", "--remove", "--unused")
    assert list_names(machine) == expected


def test_a_workspace_that_changes_during_the_question_is_kept(machine, create_workspace, monkeypatch):
    directory = create_workspace("main/1", "notes.txt", age=DAY)
    monkeypatch.setattr(command, "ask_confirmation", lambda _: (directory / "new.txt").write_text("unseen") > 0)
    assert "changed after it was shown" in machine.invoke_cli("workspaces", "--remove", "1").stdout
    assert (directory / "new.txt").exists()


def test_a_workspace_that_comes_into_use_during_a_removal_is_kept(machine, create_workspace, monkeypatch):
    first, second = create_workspace("main/1"), create_workspace("main/2")
    users = {second.parent.name: "IMP, working"}
    monkeypatch.setattr(inventory, "get_workspace_users", lambda _: {} if first.exists() else users)
    output = machine.invoke_cli("workspaces", "--remove", "--unused", "--force").stdout
    assert output == "Removed main/1.\nKept main/2. It is now in use (IMP, working); cancel its item first.\n"
    assert second.exists()
