"""The commands, against a real fleet process and with none running."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import structlog

from runtime import cli
from runtime.cli import terminal
from tests.support.fleets import build_tracker_table, wait_until
from tests.support.scripted_agent import ScriptedAgent, call_finish, call_tool, send_text

ASK = call_tool("ask", question="Which [red]store[/red]?", options=["Postgres", "SQLite"])


@pytest.fixture
def boardmate(monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.setattr("runtime.telemetry.logs.configure_logging", lambda *_: None)

    def run(fleet, *arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(
            sys, "argv", ["boardmate", "--fleet", str(fleet.directory / "fleet.toml"), *map(str, arguments)]
        )
        with structlog.testing.capture_logs(), pytest.raises(SystemExit) as exit_info:
            cli.main()
        out, err = capsys.readouterr()
        assert (exit_info.value.code or 0) == code, err
        assert err.count("\n") == bool(code)
        return json.loads(out) if "--json" in arguments else err or out

    return run


@pytest.fixture
def agent(tmp_path):
    scripted = ScriptedAgent(tmp_path / "agent")
    scripted.set_plan("*", [send_text("Looking \x1b[2J\x9b31m[bold]now\r\n"), ASK], [call_finish()])
    return scripted


def test_a_question_on_a_running_local_board(fleets, agent, boardmate):
    fleet = fleets({"kind": "local"}, agent.build_executor_table(), state_dir="kept/state")
    assert boardmate(fleet, "add", "Add", "a", ":smile:", "cache") == "Added BOARD-1 and offered it.\n"
    fleet.start()
    wait_until(lambda: [run for run in boardmate(fleet, "runs", "--json") if run["outcome"] == "asked"])
    (fleet.directory / "fleet.toml").write_text((fleet.directory / "fleet.toml").read_text() + "\n[broken")
    status = boardmate(fleet, "status", "--tree")
    for text in ("is running", "Add a :smile: cache", "Which [red]store[/red]?", "2. SQLite", "answer BOARD-1"):
        assert text in status
    log = boardmate(fleet, "logs", "BOARD-1")
    assert "[bold]now" in log and log.replace("\n", "").isprintable()
    assert log.index("run began") < log.index("Looking") < log.index("run ended: asked")
    assert boardmate(fleet, "answer", "BOARD-1", "9", code=1).startswith("The question has options 1 to 2")
    follow = [sys.executable, "-m", "runtime", "logs", "BOARD-1", "--follow", "--json"]
    with subprocess.Popen(follow, cwd=fleet.directory, stdout=subprocess.PIPE) as follower:
        try:
            follower.stdout.readline()
            assert boardmate(fleet, "answer", "board-1", "2") == "Answered BOARD-1: SQLite.\n"
            assert any("IMP done" in json.loads(line)["text"] for line in follower.stdout)
        finally:
            follower.terminate()
    assert "IMP: answer (rule 3" in boardmate(fleet, "why", "BOARD-1")


def test_a_fleet_that_was_killed_on_gitea(fleets, agent, boardmate, repo, proxy, monkeypatch):
    tracker = build_tracker_table(repo, endpoint=proxy.url, api_key="$BOARD_TOKEN")
    fleet = fleets(tracker, agent.build_executor_table(), env={"BOARD_TOKEN": repo.gitea.tokens["bot"]}).start()
    item = repo.create_ready_issue("Add a cache")
    wait_until(lambda: repo.get_assignees(item) == {"reviewer"})
    wait_until(lambda: [run for run in boardmate(fleet, "runs", "--json") if run["outcome"] == "asked"])
    fleet.kill()
    request_count = len(proxy.requests)
    status = boardmate(fleet, "status")
    assert "is not running" in status and f"boardmate answer {item} " in status
    assert "waits for a person to answer" in boardmate(fleet, "why", f"#{item}")
    assert "Looking" in boardmate(fleet, "logs", item)
    assert "(Cycle 1)" in boardmate(fleet, "tracking", "last-state", "imp")
    assert "BOARD_TOKEN" in boardmate(fleet, "answer", item, "2", code=2)
    assert boardmate(fleet, "pause").startswith("Paused") and boardmate(fleet, "status", "--json")["paused"]
    assert boardmate(fleet, "resume") == "Resumed.\n"
    assert len(proxy.requests) <= request_count + 2  # a poll may have been under way

    monkeypatch.setenv("BOARD_TOKEN", repo.gitea.tokens["bot"])
    boardmate(fleet, "hold", item)
    assert "needs feedback" in repo.get_labels(item)
    boardmate(fleet, "answer", item, "2")
    boardmate(fleet, "release", item)
    assert boardmate(fleet, "status", "--json")["needs"]["questions"] == []
    fleet.start()
    wait_until(lambda: repo.is_closed(item))


def test_actions_need_no_agent_program_and_wait_for_each_other(fleets, boardmate):
    fleet = fleets({"kind": "local"}, {"kind": "acp", "command": ["not-installed"], "sandbox": ["nor-this"]})
    assert "is not running" in boardmate(fleet, "status")
    assert not (fleet.directory / ".boardmate").exists()
    with ThreadPoolExecutor() as pool:
        added = list(pool.map(lambda text: fleet.run_command("add", "A task", "--body", "-", input=text), "xy"))
    assert sorted(result.stdout for result in added) == [f"Added BOARD-{number} and offered it.\n" for number in (1, 2)]
    assert "IMP would take it, but the fleet is not running." in boardmate(fleet, "why", "BOARD-1")
    for arguments, expected in [
        ("comment BOARD-1 A remark", "Commented on BOARD-1."),
        ("cancel BOARD-1", "it stays open"),
        ("retry BOARD-1", "Offered BOARD-1."),
        ("retry --dismiss", "Dismissed 0 failed writes."),
        ("announce -p ci-blocker Main is red", "Announced as BOARD-3"),
        ("status", "Blocker  BOARD-3 Main is red"),
        ("tracking announcements --min-priority high", "Main is red"),
        ("tracking own imp", "No announcement is open."),
        ("tracking review imp", "It listens to"),
        ("tracking close-announcement BOARD-3", "Closed BOARD-3."),
        ("tracking create-status imp Resting", "cycle 1 of IMP"),
        ("tracking update-status imp A note", "Added the note"),
        ("tracking close-status imp", "Closed the status issue"),
        ("tracking last-state imp", "- A note"),
        ("tracking next-cycle imp", "2"),
    ]:
        assert expected in boardmate(fleet, *arguments.split())
    assert boardmate(fleet, "comment", "BOARD-1", "\udcff", code=1) == "The text is not valid UTF-8.\n"
    assert boardmate(fleet, "why", "\x1b[2Jx", code=1).strip().isprintable()
    (fleet.directory / ".boardmate" / "state.db").write_text("not a database, but long enough to be read as one" * 99)
    assert "cannot be read" in boardmate(fleet, "status", code=1)


@pytest.mark.parametrize(("arguments", "unimported"), [(["--help"], {"msgspec", "anyio"}), (["status"], set())])
def test_fast_commands_import_no_slow_library(fleets, agent, arguments, unimported):
    fleet = fleets({"kind": "local"}, agent.build_executor_table(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    result = fleet.run_command(*arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"acp", "mcp", "uvicorn", "apprise", *unimported}


def test_no_control_code_is_printed(capsys):
    codes = "".join(map(chr, [*range(0x20), *range(0x7F, 0xA0), 0x202E, 0x2066]))
    terminal.print_parts(
        terminal.render_text(codes + "a"), terminal.render_table([[codes + "b", terminal.render_line(codes + "c")]])
    )
    terminal.print_json(codes)
    out = capsys.readouterr().out
    assert out.replace("\n", "").isprintable() and json.loads(out.splitlines()[-1]) == codes
