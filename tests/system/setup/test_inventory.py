"""The small commands: workspaces, plugins, schema, version and completion; and the progress bar."""

import io
import json
import subprocess
import sys
from importlib.metadata import version

import jsonschema
import msgspec
import pytest
import structlog

from runtime.domain.errors import BoardmateError
from runtime.telemetry.logs import Renderer
from tests.support.fleets import wait_until
from tests.support.scripted_agent import ScriptedAgent, call_finish, sleep_until_cancelled, write_file


def test_only_an_unused_workspace_is_removed_after_confirmation(fleets, machine, tmp_path):
    agent = ScriptedAgent(tmp_path / "agent")
    agent.set_plan("BOARD-1", [write_file("notes.txt", "kept"), call_finish()])
    agent.set_plan("BOARD-2", [sleep_until_cancelled()])
    fleet = fleets({"kind": "local"}, agent.build_executor_table())
    (fleet.directory / "board").mkdir()
    for number in (1, 2):
        (fleet.directory / "board" / f"BOARD-{number}.md").write_text("---\nlabels: [agent/ready]\n---\n# Work\n")
    fleet.start()
    wait_until(lambda: "workspace kept" in fleet.read_output() and agent.list_prompts("BOARD-2"))

    def run_workspaces(*arguments):
        return machine.invoke_cli("workspaces", "--fleet", fleet.directory / "fleet.toml", *arguments).stdout

    def list_usage():
        rows = json.loads(run_workspaces("--json"))
        return {row["name"]: (row["in_use"], row["unpushed"]) for row in rows}

    wait_until(lambda: list_usage() == {"main/BOARD-1": ("", True), "main/BOARD-2": ("IMP, working", False)})
    for arguments, message in ((["BOARD-2", "-y"], "in use"), (["BOARD-1"], "--yes"), (["..", "-y"], "no workspace")):
        with pytest.raises(BoardmateError, match=message):
            run_workspaces("--remove", *arguments)
    assert "Removed main/BOARD-1" in run_workspaces("--remove", "board-1", "--yes")
    shown = run_workspaces()
    assert ("BOARD-1" in shown, "BOARD-2" in shown) == (False, True)


def test_plugins_names_one_that_fails_to_import(machine):
    info = machine.home / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[boardmate.trackers]\nbust = no_such_module:provider\n")
    machine.env["PYTHONPATH"] = str(machine.home)
    rows = {(row["group"], row["kind"]): row for row in json.loads(machine.run_cli("plugins", "--json").stdout)}
    assert "no_such_module" in rows["trackers", "bust"]["error"]
    assert rows["executors", "acp"] == {"group": "executors", "kind": "acp", "package": "boardmate", "error": ""}


def test_the_schema_accepts_what_init_writes(machine):
    machine.invoke_cli("init", "git@github.com:acme/app", "--agent", "claude")
    schema = json.loads(machine.invoke_cli("schema").output)
    fleet = msgspec.toml.decode((machine.directory / "fleet.toml").read_bytes())
    jsonschema.validate(fleet, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(fleet | {"concurency": 2}, schema)


def test_version_and_completion(machine):
    assert machine.invoke_cli("--version").output == f"boardmate {version('boardmate')}\n"
    machine.env |= {"_BOARDMATE_COMPLETE": "complete_bash", "COMP_WORDS": "boardmate doc", "COMP_CWORD": "1"}
    assert machine.run_cli().stdout.split() == ["doctor"]


def test_cli_imports_no_slow_library():
    code = "import sys, runtime.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"anyio", "httpx", "jinja2", "mcp", "structlog", "runtime.cli.setup"} & set(loaded)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_first_sync_draws_a_bar_that_the_next_line_erases():
    terminal = Terminal()
    render = Renderer(terminal, "auto")
    for count in (500, 1500):
        with pytest.raises(structlog.DropEvent):
            render(None, "info", {"event": "First sync", "synced": count})
    assert terminal.getvalue().count("\r") == 2
    assert terminal.getvalue().endswith("] 1,500 items")
    assert [render(None, "info", {"event": "on duty"}).startswith("\r\x1b[K") for _ in range(2)] == [True, False]
    assert json.loads(Renderer(io.StringIO(), "auto")(None, "info", {"event": "", "synced": 7}))["synced"] == 7
