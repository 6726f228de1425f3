"""The code in docs/extending.md runs as it is shown."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from runtime import plugins
from runtime.testing.harness import virtual
from runtime.testing.scripted import Script
from tests.adapters.scenarios.runner import start_fleet

ROOT = Path(__file__).parents[3]
ACTOR, TEST, TRACKER, PACK, EXECUTOR = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
)


def load_definition(code, name):
    exec(code, namespace := {"__name__": __name__})
    return namespace[name]


def test_the_actor_is_the_example_and_its_test_passes():
    assert (ROOT / "examples/stale-sweeper/stale_sweeper.py").read_text() == ACTOR
    with plugins.registered("actors", "stale-sweeper", load_definition(ACTOR, "StaleSweeper")):
        load_definition(TEST, "test_a_reminder_follows")()


@virtual
async def test_the_tracker_and_the_pack_serve_a_fleet(harness):
    harness.script.plan("*", lambda turn: turn.call("risk_flag"), lambda turn: turn.finish())
    with (
        plugins.registered("trackers", "corkboard", load_definition(TRACKER, "provider")),
        plugins.registered("tools", "risk", load_definition(PACK, "pack")),
    ):
        member = await harness.start('[trackers.main]\nkind = "corkboard"\ntools = ["risk"]')
        mirror = member.fleet.boards["main"].mirror
        await harness.until(lambda: not mirror.item("1").open)
    assert mirror.item("1").labels == ("risky",)


@pytest.mark.anyio
async def test_the_executor_completes_an_item(tmp_path):
    (program := tmp_path / "agent").write_text('#!/bin/sh\necho "$1" | grep -o "Sweep the yard" | sed s/Sweep/Swept/\n')
    program.chmod(0o755)
    (tmp_path / "board").mkdir()
    (item := tmp_path / "board/BOARD-1.md").write_text("---\nlabels: [agent/ready]\n---\n# Sweep the yard\n")
    executors = {"one": {"kind": "one-shot", "program": str(program), "sandbox": "none"}}
    with plugins.registered("executors", "one-shot", load_definition(EXECUTOR, "provider")):
        async with start_fleet(tmp_path, {"kind": "local"}, Script(), executors=executors, server={"port": 0}) as fleet:
            await fleet.wait_until(lambda: "status: Done" in item.read_text())
    assert "Swept the yard" in item.read_text()


def test_plugins_pass_strict_mypy(tmp_path):
    (tmp_path / "actor_block.py").write_text(ACTOR)
    (tmp_path / "executor_block.py").write_text(EXECUTOR)
    files = [ROOT / "tests/system/install/typed_plugin.py", *tmp_path.glob("*.py")]
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}/cache"]
    result = subprocess.run([*command, *files], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "Success: no issues found in 3 source files", result.stdout + result.stderr
