"""Edits to the fleet file of a fleet that runs: on a virtual clock, and as a real process."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import msgspec
import pytest
import trio
import trio.testing

from runtime.app import reload
from runtime.app.reload import BAD_EDIT, RESTART, Reloader
from runtime.domain.errors import RepoUnreachable, Unauthorized
from runtime.domain.ports.executor import ProcessContext
from runtime.domain.ports.tracker import Connection, Provider
from runtime.testing.harness import virtual
from runtime.tracker import pool
from tests.protocol.agent_scripts import (
    are_done,
    edit_file,
    fail_with,
    finish_turn,
    has_label,
    has_running_turns,
    work_long,
)
from tests.support.file_events import drop_events
from tests.support.fleets import build_tracker_table, wait_until
from tests.support.sandbox import open_launcher, require_bubblewrap
from tests.support.scripted_agent import ScriptedAgent


async def start_with_reloader(harness, *extra_toml, **options):
    member = await harness.start(*extra_toml, **options)
    harness.tasks.start_soon(partial(Reloader(()).watch_file, member.fleet, watch=False))
    return member


async def save_fleet_file(member, text=None):
    """Write `text`, or else the member's tables, and wait for the reload."""
    temporary_file = member.directory / "draft"
    temporary_file.write_bytes(msgspec.toml.encode(member.tables) if text is None else text.encode())
    temporary_file.replace(member.directory / "fleet.toml")
    await anyio.sleep(5)


@pytest.fixture(autouse=True)
def no_threads(request, monkeypatch):
    """A virtual clock would jump ahead while a thread works."""
    if "anyio_backend" in request.fixturenames:
        return

    async def run_inline(function, *arguments, **options):
        return function(*arguments)

    monkeypatch.setattr("anyio.to_thread.run_sync", run_inline)


def list_status_states(harness, prefix):
    return [item.open for item in harness.board.items.values() if item.title.startswith(f"[{prefix}] Status")]


@virtual
async def test_more_concurrency_starts_waiting_work(harness):
    harness.script.plan("*", work_long)
    member = await start_with_reloader(harness, "concurrency = 1")
    harness.offer(), harness.offer()
    await anyio.sleep(60)
    assert len(has_running_turns(harness)()) == 1
    member.tables["concurrency"] = 2
    await save_fleet_file(member)
    await harness.until(lambda: len(has_running_turns(harness)()) == 2, within=30)


@virtual
async def test_a_run_keeps_its_settings_and_the_next_gets_the_new(harness):
    harness.script.plan("*", work_long, finish_turn)
    member = await start_with_reloader(harness, '[executors.script]\nmodels = ["old"]')
    first = harness.offer()
    await harness.until(has_running_turns(harness, first))
    (member.directory / "own.md").write_text("Write in Dutch.")
    member.tables["executors"] = {"renamed": {"kind": "scripted", "models": ["new"]}}
    member.tables["agents"]["IMP"] = {"prompt": "own.md", "item_time": "10m"}
    await save_fleet_file(member)
    second = harness.offer()
    await harness.until(are_done(harness, first), within=4000)
    assert [(turn.model, "Dutch" in turn.text) for turn in harness.script.turns] == [("old", False), ("new", True)]
    assert harness.board.item(second).has("needs feedback")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("concurrency = [", "not valid TOML"),
        ("", "trackers is missing"),
        ('{file}\n[nudge]\nurls = ["pigeon://roof"]', "nudge.urls"),
        ('{file}\n[trackers.more]\nkind = "simulated"\n', "agents.IMP.tracker is needed"),
    ],
)
@virtual
async def test_invalid_edit_changes_nothing_until_it_is_fixed(harness, text, cause):
    member = await start_with_reloader(harness)
    before = member.fleet.settings
    await save_fleet_file(member, text.replace("{file}", msgspec.toml.encode(member.tables).decode()))
    assert cause in member.fleet.problems[BAD_EDIT]
    assert member.fleet.settings is before
    await harness.until(are_done(harness, harness.offer()))
    await save_fleet_file(member)
    assert member.fleet.problems == {}


@virtual
async def test_what_needs_a_restart_is_named(harness):
    member = await start_with_reloader(harness)
    member.tables |= {"state_dir": "elsewhere", "server": {"port": 1234}, "concurrency": 3}
    await save_fleet_file(member)
    assert "state_dir, server needs a restart" in member.fleet.problems[RESTART]
    assert (member.fleet.settings.state_dir.name, member.fleet.settings.concurrency) == (".boardmate", 3)

    member.tables["trackers"]["main"] |= {"endpoint": "https://other.example.org", "api_key": "for-the-other"}
    await save_fleet_file(member)
    assert "trackers.main.endpoint needs a restart" in member.fleet.problems[BAD_EDIT]
    assert member.fleet.boards["main"].get_identity("IMP").account == "bot"


@virtual
async def test_added_agent_starts_with_its_own_account(harness):
    member = await start_with_reloader(harness, '[agents.IMP]\nlabels = ["code"]')
    item = harness.offer("Write it down", "docs")
    member.tables["agents"]["DOC"] = {"labels": ["docs"], "handle": "writer", "api_key": "scribe"}
    await save_fleet_file(member)
    await harness.until(lambda: not harness.board.item(item).open)
    assert {(comment.author, "/writer" in comment.body) for comment in harness.said(item)} == {("scribe", True)}
    assert list_status_states(harness, "DOC") == list_status_states(harness, "IMP") == [True]


@virtual
async def test_a_removed_agent_finishes_its_run_and_closes_its_status(harness):
    harness.script.plan("OLD", work_long)
    member = await start_with_reloader(harness, '[agents.IMP]\nlabels = ["code"]', agents=("IMP", "OLD"))
    first = harness.offer()
    await harness.until(has_running_turns(harness, first))
    del member.tables["agents"]["OLD"]
    await save_fleet_file(member)
    later = harness.offer()
    await harness.until(are_done(harness, first), within=4000)
    await harness.until(lambda: list_status_states(harness, "OLD") == [False], within=30)
    assert (list(member.fleet.settings.agents), list(member.fleet.leadership.roles)) == (["IMP"], ["IMP"])
    assert harness.board.item(later).labels == ("agent/ready",)


@virtual
async def test_restored_agent_resumes_its_review(harness):
    harness.script.plan("OLD", edit_file)
    member = await start_with_reloader(harness, '[agents.IMP]\nlabels = ["code"]', agents=("IMP", "OLD"), repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    del member.tables["agents"]["OLD"]
    await save_fleet_file(member)
    harness.board.merge(*harness.board.pulls)
    await anyio.sleep(600)
    assert harness.board.item(item).open
    member.tables["agents"]["OLD"] = {}
    await save_fleet_file(member)
    await harness.until(are_done(harness, item))
    assert list_status_states(harness, "OLD") == [False, True]


@virtual
async def test_an_agent_moves_to_another_repository_after_its_run(harness):
    async def edit_slowly(turn):
        await turn.work(300)
        await edit_file(turn)

    harness.script.plan("*", edit_slowly)
    member = await start_with_reloader(harness, repo=True)
    first = harness.offer()
    await harness.until(has_running_turns(harness, first))
    member.tables["repos"] = {"next": {"url": "https://git.example.org/acme/next.git"}}
    await save_fleet_file(member)
    second = harness.offer()
    await harness.until(has_label(harness, second, "agent/review"), within=2000)
    assert [pull.branch for pull in harness.board.pulls.values()] == [f"boardmate/main-{first}"]


@virtual
async def test_a_schedule_and_a_trusted_account_can_be_added(harness):
    member = await start_with_reloader(harness, agents=("IMP", "NIGHT"))
    member.tables["agents"]["NIGHT"] = {"schedule": "*/10 * * * *"}
    member.tables["trackers"]["main"]["trusted"] = ["newcomer"]
    await save_fleet_file(member)
    item = harness.board.create("A question").id
    harness.board.say(item, "/imp what do you think?", by="newcomer")
    await harness.until(lambda: {turn.prefix for turn in harness.script.turns} == {"IMP", "NIGHT"}, within=700)


@virtual
async def test_an_edit_of_a_paused_executor_lets_it_try_again(harness):
    harness.script.plan("*", fail_with("401: the key has expired"))
    member = await start_with_reloader(harness)
    items = [harness.offer() for _ in range(3)]
    await harness.until(lambda: (health := member.fleet.store.health.get("script")) and health.probe_at)
    harness.script.plan("*", finish_turn)
    member.tables["executors"]["script"]["set_env"] = {"MODEL_KEY": "a-new-model-key"}
    await save_fleet_file(member)
    assert member.fleet.store.health.get("script") is None
    await harness.until(are_done(harness, *items))


@virtual
async def test_review_survives_a_token_rotation(harness):
    async def raise_unauthorized(*arguments):
        raise Unauthorized("The token was revoked.")

    harness.script.plan("*", edit_file)
    member = await start_with_reloader(harness, repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    member.fleet.boards["main"].client.perform_request = raise_unauthorized
    await anyio.sleep(120)
    member.tables["trackers"]["main"]["api_key"] = "bot"
    await save_fleet_file(member)
    harness.board.merge(*harness.board.pulls)
    await harness.until(are_done(harness, item))


@virtual
async def test_an_edit_during_an_outage_is_tried_again(harness):
    member = await start_with_reloader(harness)
    harness.down = True
    member.tables["agents"]["DOC"] = {}
    await save_fleet_file(member)
    assert "does not answer" in member.fleet.problems[BAD_EDIT]
    harness.down = False
    await harness.until(lambda: member.fleet.leadership.is_owner("DOC"), within=120)


@virtual
async def test_an_edit_during_an_outage_of_the_repository_is_tried_again(harness, monkeypatch):
    async def fail(*_):
        raise RepoUnreachable("repos.app.url cannot be read (HTTP 502).")

    member = await start_with_reloader(harness)
    member.tables["repos"] = {"app": {"url": "https://git.example.org/acme/app.git"}}
    with monkeypatch.context() as patch:
        patch.setattr("runtime.testing.scripted._WorkspaceSource.check", fail)
        await save_fleet_file(member)
    assert "HTTP 502" in member.fleet.problems[BAD_EDIT]
    await harness.until(lambda: "app" in member.fleet.settings.repos, within=120)


@virtual
async def test_replaced_client_is_closed_after_the_grace_period(harness):
    open_keys = []

    @asynccontextmanager
    async def connect(connection):
        open_keys.append(connection.api_key)
        yield object()
        open_keys.remove(connection.api_key)

    async with pool.open_pool(Provider(kind="any", connect=connect)) as clients:
        _, new = [
            await clients.get_client(Connection(name="main", options=None, api_key=key)) for key in ("old", "new")
        ]
        clients.close_unused([new])
        await anyio.sleep(pool.CLOSE_DELAY - 1)
        assert open_keys == ["old", "new"]
        await anyio.sleep(2)
        assert open_keys == ["new"]
    assert open_keys == []


@asynccontextmanager
async def record_reloads(path, monkeypatch, *, watch=True):
    """Follow `path`, and yield the reloader and a stream of the file's text at each reload."""
    send_stream, receive_stream = anyio.create_memory_object_stream(100)
    reloader = Reloader(reload.read_file_signature(path))
    monkeypatch.setattr(reloader, "_reload_settings", lambda fleet, path: send_stream.send(path.read_text()))
    fleet = SimpleNamespace(settings=SimpleNamespace(file=path), stop=anyio.Event())
    with send_stream, receive_stream, anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(reloader.watch_file, fleet, watch=watch))
            await anyio.wait_all_tasks_blocked()
            yield reloader, receive_stream
            tasks.cancel_scope.cancel()


@pytest.mark.anyio
@pytest.mark.parametrize("has_events", [True, False])
async def test_every_kind_of_save_causes_a_reload(tmp_path, monkeypatch, has_events):
    monkeypatch.setattr(reload, "DEBOUNCE_DELAY", 0)
    monkeypatch.setattr(reload, "POLL_INTERVAL", 3600 if has_events else 0.01)
    if not has_events:
        drop_events(monkeypatch)
    for version in ("..v1", "..v2"):  # the layout of a Kubernetes ConfigMap volume
        (tmp_path / version).mkdir()
        (tmp_path / version / "fleet.toml").write_text(version)
    (tmp_path / "..data").symlink_to("..v1")
    (path := tmp_path / "fleet.toml").symlink_to("..data/fleet.toml")
    async with record_reloads(path, monkeypatch) as (reloader, reloads):
        (tmp_path / "..data_tmp").symlink_to("..v2")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        assert await reloads.receive() == "..v2"
        await anyio.wait_all_tasks_blocked()
        (tmp_path / "..v2" / "fleet.toml").write_text("edited in place")
        assert await reloads.receive() == "edited in place"
        await anyio.wait_all_tasks_blocked()
        (tmp_path / "draft").write_text("renamed")
        (tmp_path / "draft").replace(path)
        assert await reloads.receive() == "renamed"
        await anyio.wait_all_tasks_blocked()
        reloader.request_reload()
        assert await reloads.receive() == "renamed"


def test_a_partly_written_file_is_not_loaded(tmp_path, monkeypatch):
    async def write_slowly():
        async with record_reloads(path, monkeypatch, watch=False) as (_, reloads):
            for length in range(1, 21):
                path.write_text("x" * length)
                await anyio.sleep(reload.DEBOUNCE_DELAY * 0.9)
            return await reloads.receive()

    (path := tmp_path / "fleet.toml").touch()
    assert trio.run(write_slowly, clock=trio.testing.MockClock(autojump_threshold=0)) == "x" * 20


def test_a_real_fleet_follows_edits_renames_links_and_sighup(fleets, tmp_path):
    fleet = fleets({"kind": "local"}, ScriptedAgent(tmp_path / "agent").build_executor_table()).start()
    path = fleet.directory / "fleet.toml"
    text = path.read_text()
    (fleet.directory / "linked.toml").write_text(text + "\n[agents.LINKED]\n")
    (fleet.directory / "link").symlink_to("linked.toml")

    path.write_text("concurrency = 0\n" + text)
    wait_until(lambda: "The last good settings stay in force" in fleet.read_output())
    assert "concurrency" in fleet.run_command("status").stdout
    (fleet.directory / "link").replace(path)
    wait_until(lambda: '"agent":"LINKED"' in fleet.read_output())
    fleet.process.send_signal(signal.SIGHUP)
    wait_until(lambda: fleet.read_output().count("Reloaded") == 2)
    fleet.stop()


@pytest.mark.anyio
async def test_the_sandbox_hides_the_new_target_of_a_swapped_link(tmp_path):
    require_bubblewrap()
    context, shown = ProcessContext(workspace=tmp_path / "work", home=tmp_path / "home"), tmp_path / "shown"
    for directory in (context.workspace, shown):
        directory.mkdir()
    for name in ("next.toml", "other.txt"):
        (shown / name).write_text(f"inside {name}")
    async with open_launcher(tmp_path / "fleet", readable=(shown,)) as launcher:
        (tmp_path / "link").symlink_to(shown / "next.toml")
        (tmp_path / "link").replace(tmp_path / "fleet" / "fleet.toml")
        output = (await launcher.run(["cat", f"{shown}/next.toml", f"{shown}/other.txt"], context, 60)).output
    assert ("inside next.toml" in output, "inside other.txt" in output) == (False, True)


def test_a_rotated_token_takes_over_on_gitea(fleets, repo, tmp_path):
    fleet = fleets(
        build_tracker_table(repo, api_key=repo.gitea.create_token("bot")),
        ScriptedAgent(tmp_path / "agent").build_executor_table(),
    ).start()
    table = fleet.tables["trackers"]["main"]
    old, table["api_key"] = table["api_key"], "not-a-token-at-all"
    fleet.write_fleet_file()
    wait_until(lambda: "trackers.main.api_key is not accepted" in fleet.read_output())
    table["api_key"] = repo.gitea.tokens["teammate"]
    fleet.write_fleet_file()
    wait_until(lambda: "Reloaded" in fleet.read_output())
    number = repo.create_ready_issue()
    wait_until(lambda: repo.is_closed(number))
    assert {comment["user"]["login"] for comment in repo.call_api("GET", f"issues/{number}/comments")} == {"teammate"}
    assert not any(token in fleet.read_output() for token in (old, table["api_key"], "not-a-token-at-all"))


def test_closing_the_terminal_stops_the_fleet_cleanly(fleets, tmp_path):
    fleet = fleets({"kind": "local"}, ScriptedAgent(tmp_path / "agent").build_executor_table())
    controller, terminal_fd = pty.openpty()
    fleet.process = subprocess.Popen(
        [sys.executable, "-m", "runtime"],
        cwd=fleet.directory,
        env=fleet.env,
        stdin=terminal_fd,
        stdout=terminal_fd,
        stderr=terminal_fd,
    )
    os.close(terminal_fd)
    with open(controller, "rb") as terminal:
        assert any(b"on duty" in line for line in terminal)
    fleet.process.send_signal(signal.SIGHUP)
    assert fleet.process.wait(60) == 0
    assert "status: Done" in (fleet.directory / "board" / "BOARD-1.md").read_text()
