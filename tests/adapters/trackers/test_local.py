import os
import shutil
import subprocess
import sys
import threading
from contextlib import aclosing
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace

from adapters.trackers.local import Options, feed, files, provider
from runtime.domain.errors import NotFound, Rejected, SettingsError, Unavailable
from runtime.domain.model.items import Blocker, Change, Draft, Outline
from runtime.domain.ports.tracker import Connection, Unobserved
from runtime.state import file_watcher
from runtime.testing import conformance
from tests.support.conformance import assert_conforms
from tests.support.file_events import drop_events, fail_watches

pytestmark = pytest.mark.anyio
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs leases and atomic swaps")

ITEM = "---\nstatus: Todo\nlabels: [agent/ready]\nestimate: 3  # days\n---\n# Tidy up\n\nKeep this line.\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


class BoardFixture(Unobserved):
    def __init__(self, path):
        self.path, self.problems, self.cursor = path, {}, None

    def problem(self, subject, message):
        self.problems = {key: value for key, value in {**self.problems, subject: message}.items() if value}

    def connect(self, **overrides):
        return provider.connect(
            Connection(name="main", options=Options(path=str(self.path)), observer=self, **overrides)
        )

    def write_item(self, number, text=ITEM):
        path = self.path / f"BOARD-{number}.md"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    async def read_feed(self, client):
        """Read the feed to its end, and return the pages merged into one."""
        items, comments, removed, has_more = {}, {}, [], True
        while has_more:
            page = await client.changes(self.cursor)
            self.cursor, has_more = page.cursor, page.more
            items |= {item.id: item for item in page.items}
            comments |= {(comment.item_id, comment.id): comment for comment in page.comments}
            removed += page.removed
        return replace(page, items=list(items.values()), comments=list(comments.values()), removed=removed)

    async def poll_until(self, client, predicate):
        with anyio.fail_after(60):
            async with aclosing(client.watch()) as watch:
                async for _ in watch:
                    if predicate(page := await self.read_feed(client)):
                        return page
        return None


def get_item_ids(page):
    return [item.id for item in page.items]


@pytest.fixture
def board(tmp_path):
    (tmp_path / "board").mkdir()
    return BoardFixture(tmp_path / "board")


async def start_watch(client):
    async with aclosing(client.watch()) as watch:
        await anext(watch)
    await anyio.wait_all_tasks_blocked()


@pytest.fixture(params=["watched", "unwatched", "portable"])
async def client(request, board, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr("adapters.trackers.local.linux._libc", object())
        monkeypatch.setattr(file_watcher, "sys", SimpleNamespace(platform="darwin"))
    async with board.connect() as client:
        if request.param != "unwatched":
            await start_watch(client)
        yield client


@pytest.mark.parametrize("name", conformance.CHECKS)
async def test_conforms(client, name):
    result = await conformance.run(name, conformance.Subject(client, provider.traits))
    assert_conforms("local", result)


@pytest.mark.parametrize("eol", ["\n", "\r\n", "\r"])
async def test_a_write_changes_only_the_edited_values(board, client, eol):
    path = board.write_item(1, "\ufeff" + ITEM.replace("\n", eol))
    path.chmod(0o640)
    (item,) = await client.fetch(["BOARD-1"])
    await client.update(item, Change(add_labels=("b",), state_type="completed", remove_labels=("Agent/Ready",)))
    expected = "\ufeff" + ITEM.replace("Todo", "Done").replace("agent/ready", "b").replace("\n", eol)
    assert (path.read_bytes().decode(), path.stat().st_mode & 0o777) == (expected, 0o640)
    assert os.listdir(board.path) == ["BOARD-1.md"]


async def test_an_appended_answer_keeps_its_id_and_date(board, client):
    path = board.write_item(1)
    question = await client.comment("BOARD-1", "Which?", "k")
    await board.read_feed(client)
    path.write_text(path.read_text() + "The second.")
    os.utime(path, (5000, 5000))
    (answer,) = (await board.read_feed(client)).comments
    assert (answer.body, answer.created_at) == ("The second.", 5000) and answer.position > question.position
    await client.delete_comment("BOARD-1", question.id)
    assert not (await board.read_feed(client)).comments
    path.write_text(path.read_text().replace("second", "first") + "\nAnd hurry.\n")
    async with board.connect() as restarted:
        edited, later = (await board.read_feed(restarted)).comments
    assert (edited.id, edited.position, edited.created_at, edited.body) == (answer.id, 2, 5000, "The first.")
    assert (later.position, later.body) == (3, "And hurry.")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nstatus: [\n---\n", "invalid YAML"),
        ("---\nstatus: Todo\n# T\n", "no `---`"),
        ("---\nstatus: Somehow\n---\n", "'Somehow'"),
        ("---\nstatus: Todo\nStatus: Done\n---\n", "twice"),
        ("---\npriority: soon\n---\n", "'soon'"),
        ("---\nblocked_by: that one\n---\n", "'that one'"),
        ("---\nlabels: {a: b}\n---\n", "`labels`"),
        (f"---\n{ALIAS_BOMB}---\n", "10,000 values"),
        ("---\na: " + "[" * 30 + "]" * 30 + "\n---\n", "20 levels"),
        ("x" * (files.MAX_BYTES + 1), "larger than"),
        (ITEM.encode("utf-16"), "UTF-8"),
    ],
    ids=range(11),
)
async def test_a_malformed_file_is_reported_and_not_modified(board, client, text, cause):
    board.write_item(1)
    await board.read_feed(client)
    before = board.write_item(1, text).read_bytes()
    board.write_item(2)
    page = await board.read_feed(client)
    assert (get_item_ids(page), page.removed) == (["BOARD-2"], [])
    assert cause in board.problems["BOARD-1.md"]
    with pytest.raises(Unavailable, match=r"BOARD-1\.md"):
        await client.comment("BOARD-1", "Hello", "k")
    assert (board.path / "BOARD-1.md").read_bytes() == before
    board.write_item(1, ITEM + "Mended.\n")
    assert (get_item_ids(await board.read_feed(client)), board.problems) == (["BOARD-1"], {})


async def test_duplicate_numbers_and_misnamed_files_are_reported(board, client):
    board.write_item(1)
    invalid_paths = [board.write_item("01"), board.write_item("2-login")]
    assert get_item_ids(await board.read_feed(client)) == []
    assert set(board.problems) == {"BOARD-1.md", "BOARD-01.md", "BOARD-2-login.md"}
    for path in invalid_paths:
        path.unlink()
    assert get_item_ids(await board.read_feed(client)) == ["BOARD-1"]
    await board.poll_until(client, lambda _: not board.problems)


async def test_an_editors_save_is_not_reported_as_a_deletion(board, client, monkeypatch):
    path = board.write_item(1)
    await board.read_feed(client)
    with monkeypatch.context() as patch:
        patch.setattr(feed, "SAVE_TIMEOUT", 1000)
        for save in (lambda: path.rename(board.path / "BOARD-1.md~"), lambda: path.write_text("")):
            save()
            page = await board.read_feed(client)
            assert (page.items, page.removed, board.problems) == ([], [], {})
    board.write_item(1, ITEM + "Saved.\n")
    assert get_item_ids(await board.read_feed(client)) == ["BOARD-1"]
    path.unlink()
    assert (await board.poll_until(client, lambda page: page.removed)).removed == ["BOARD-1"]
    assert await client.fetch(["BOARD-1"]) == []


async def test_the_watch_wakes_for_a_new_file(board, client):
    await board.read_feed(client)
    async with anyio.create_task_group() as group:
        group.start_soon(board.poll_until, client, lambda page: get_item_ids(page) == ["BOARD-5"])
        await anyio.wait_all_tasks_blocked()
        board.write_item(5)
        assert await client.fetch(["BOARD-5"])  # takes the event that the watch waits for


async def test_a_restart_reads_only_what_changed(board, monkeypatch):
    paths = [board.write_item(number) for number in (1, 2, 3, 4)]
    board.write_item(6, "---\n")
    outside = board.path.parent / "old.md"
    outside.write_text(ITEM)
    monkeypatch.setattr(feed, "SAVE_TIMEOUT", 0)
    await anyio.sleep(0.1 if paths[0].stat().st_ctime_ns % 10_000_000 else 2.1)
    async with board.connect() as client:
        await board.read_feed(client)
    times = paths[1].stat()
    board.write_item(2, ITEM.replace("Todo", "Done"))
    os.utime(paths[1], ns=(times.st_atime_ns, times.st_mtime_ns))
    paths[2].unlink()
    outside.rename(board.path / "BOARD-9.md")
    board.problems = {}
    async with board.connect() as client:
        page = await board.read_feed(client)
        assert {"BOARD-2", "BOARD-9"} <= set(get_item_ids(page)) and "BOARD-1" not in get_item_ids(page)
        assert (page.removed, list(board.problems)) == (["BOARD-3"], ["BOARD-6.md"])
        assert {item.id for item in await client.candidates()} == {"BOARD-1", "BOARD-4", "BOARD-9"}
        assert get_item_ids(await board.read_feed(client)) == []


async def test_a_cursor_can_be_used_again(board, client):
    cursor = (await board.read_feed(client)).cursor
    board.write_item(1, ITEM + "## Comments\nHello\n")
    first = await board.read_feed(client)
    board.cursor = cursor
    second = await board.read_feed(client)
    assert (first.items, first.comments) == (second.items, second.comments) and first.comments


@pytest.mark.parametrize("break_watch", [drop_events, fail_watches])
async def test_a_poll_shows_every_change_without_events(board, monkeypatch, break_watch):
    break_watch(monkeypatch)
    monkeypatch.setattr(feed, "SAVE_TIMEOUT", 0)
    deleted_path = [board.write_item(number) for number in (1, 2)][1]
    async with board.connect() as client:
        await start_watch(client)
        await board.read_feed(client)
        board.write_item(1, ITEM.replace("agent/ready", "agent/hold"))
        deleted_path.unlink()
        board.write_item(7)
        page = await board.read_feed(client)
        assert (get_item_ids(page), page.removed) == (["BOARD-1", "BOARD-7"], ["BOARD-2"])
        assert page.items[0].labels == ("agent/hold",)
        board.write_item(20)
        assert (await client.create(Draft(title="New"), "k")).id == "BOARD-21"


async def test_the_periodic_scan_finds_an_edit_whose_event_was_lost(board, monkeypatch):
    drop_events(monkeypatch, board.path)
    monkeypatch.setattr(feed, "SCAN_INTERVAL", 0)
    board.write_item(1)
    async with board.connect() as client:
        await start_watch(client)
        await board.read_feed(client)
        board.write_item(1, ITEM + "Edited.\n")
        assert get_item_ids(await board.read_feed(client)) == ["BOARD-1"]


async def test_reads_and_conditional_writes_do_not_depend_on_events(board, monkeypatch):
    drop_events(monkeypatch, board.path)
    path = board.write_item(1)
    async with board.connect() as client:
        await start_watch(client)
        (item,) = (await board.read_feed(client)).items
        board.write_item(1, held_text := ITEM.replace("agent/ready", "agent/ready, agent/hold"))
        assert await client.comment_with(item.id, "Claimed.", Change(), {}, Outline.of(item, [])) is None
        assert path.read_text() == held_text
        assert (await client.read(item)).item.has("agent/hold")
        await client.comment(item.id, "Ours", "k")
        assert [comment.body for comment in (await board.read_feed(client)).comments] == ["Ours"]
        path.unlink()
        assert await client.fetch([item.id]) == []


@linux_only
async def test_a_watched_poll_shows_an_edit_made_just_before_it_without_a_scan(board, monkeypatch):
    monkeypatch.setattr(file_watcher, "FLUSH_TIMEOUT", 60)
    monkeypatch.setattr(feed, "SCAN_INTERVAL", 3600)
    monkeypatch.setattr("adapters.trackers.local.directory._MISSED_EVENT_DELAY_NS", 3600 * 10**9)
    async with board.connect() as client:
        await start_watch(client)
        await board.read_feed(client)
        monkeypatch.setattr(feed.ChangeFeed, "_scan_directory", lambda _: pytest.fail("the directory was scanned"))
        for revision in range(10):
            await client.create(Draft(title="Ours"), "k")
            board.write_item(1, f"# Revision {revision}\n")
            assert f"Revision {revision}" in [item.title for item in (await board.read_feed(client)).items]
            board.write_item(1, f"# Revision {revision}b\n")
            assert [item.title for item in (await board.read_feed(client)).items] == [f"Revision {revision}b"]


async def test_a_replaced_directory_is_followed(board):
    async with board.connect() as client:
        await start_watch(client)
        await board.read_feed(client)
        board.write_item(1)
        assert get_item_ids(await board.read_feed(client)) == ["BOARD-1"]
        shutil.rmtree(board.path)
        with pytest.raises(Unavailable, match="directory"):
            await board.read_feed(client)
        board.path.mkdir()
        board.write_item(2)
        assert get_item_ids(await board.read_feed(client)) == ["BOARD-2"]
        board.write_item(3)
        assert get_item_ids(await board.read_feed(client)) == ["BOARD-3"]


@linux_only
@pytest.mark.parametrize("by_rename", [True, False])
async def test_a_save_just_before_the_exchange_is_kept(board, monkeypatch, by_rename):
    path, exchange = board.write_item(1), files.linux.exchange_files

    async def save_before_retry(_):
        monkeypatch.undo()
        board.write_item(1, ITEM + "Typed.\n")

    def save_first(*paths):
        monkeypatch.undo()
        if by_rename:
            board.write_item("draft", ITEM + "Typed.\n").rename(path)
        else:
            with pytest.raises(BlockingIOError):  # an editor would wait here, holding the old file
                os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            monkeypatch.setattr(files.anyio, "sleep", save_before_retry)
        return exchange(*paths)

    monkeypatch.setattr(files.linux, "exchange_files", save_first)
    async with board.connect() as client:
        await client.comment("BOARD-1", "Ours", "k")
    assert path.read_text().startswith(ITEM + "Typed.\n") and path.read_text().count("Ours") == 1


@linux_only
async def test_a_write_waits_for_an_editor_that_has_the_file_open(board, monkeypatch):
    path = board.write_item(1)
    with path.open("a") as editor:
        editor.write("Typed.\n")
        monkeypatch.setattr(files, "_LEASE_TIMEOUT", 60)
        monkeypatch.setattr(files.time, "sleep", lambda _: editor.close())
        async with board.connect() as client:
            await client.comment("BOARD-1", "Ours", "k")
    assert path.read_text().startswith(ITEM + "Typed.\n") and path.read_text().count("Ours") == 1


async def test_processes_lose_none_of_each_others_writes(board, client):
    path = board.write_item(1)
    script = (
        "import anyio, sys; from adapters.trackers.local import files\n"
        "for n in range(30):\n"
        "    anyio.run(files.rewrite_file, sys.argv[1], lambda old: old.text.replace('[', f'[theirs{n}, ', 1))"
    )
    (item,) = await client.fetch(["BOARD-1"])
    with subprocess.Popen([sys.executable, "-c", script, path]) as other, anyio.fail_after(60):
        while "theirs0" not in path.read_text():
            await anyio.sleep(0.001)
        async with anyio.create_task_group() as group:
            for n in range(30):
                group.start_soon(client.update, item, Change(add_labels=(f"ours{n}",)))
    assert (other.returncode, len((await client.read(item)).item.labels)) == (0, 61)


async def test_new_ids_follow_the_highest(board, client):
    board.write_item(41, "---\n")
    async with anyio.create_task_group() as group:
        for title in "abc":
            group.start_soon(client.create, Draft(title=title), title)
    assert {item.title for item in await client.fetch(["BOARD-42", "BOARD-43", "BOARD-44"])} == set("abc")


async def test_blockers_report_whether_they_are_done(board, client):
    board.write_item(1, ITEM.replace("Todo", "done"))
    board.write_item(2, "---\nblocked_by: 1, 9\n---\n")
    (item,) = (await board.read_feed(client)).items
    assert item.blocked_by == (Blocker("BOARD-1", True), Blocker("BOARD-9", False))
    assert "BOARD-9" in board.problems["BOARD-2 blocked_by"]


async def test_an_id_is_never_a_path(board, client):
    (board.path.parent / "BOARD-1.md").write_text(ITEM)
    with pytest.raises(NotFound):
        await client.comment("../BOARD-1", "Hello", "k")


async def test_a_dry_run_creates_nothing(board):
    board.path.rmdir()
    async with board.connect(read_only=True) as client:
        with pytest.raises(SettingsError, match=r"trackers\.main\.path"):
            await client.check()
        with pytest.raises(Rejected):
            await client.create(Draft(title="T"), "k")
    assert not board.path.exists()


@pytest.mark.parametrize("eol", ["\n", "\r\n"])
async def test_an_atomic_write_gives_the_file_that_separate_writes_would(board, eol):
    text = "\ufeff" + (ITEM + "\n## Comments\n\nMind the tests.\n").replace("\n", eol)
    paths, change = [board.write_item(number, text) for number in (1, 2)], Change(state_type="completed")
    async with board.connect(now=lambda: 9000.0) as client:
        for path in paths:
            os.utime(path, (5000, 5000))
            claim = await client.comment(path.stem, "Working.", "k")
        one, two = await client.fetch(["BOARD-1", "BOARD-2"])
        seen = Outline.of(one, [comment.id for comment in (await client.read(one)).comments])
        await client.comment_with(one.id, "Finished.", change, {claim.id: "Done."}, seen)
        await client.comment(two.id, "Finished.", "k")
        await client.update(two, change)
        await client.edit_comment(two.id, claim.id, "Done.")
    assert paths[0].read_bytes() == paths[1].read_bytes()


async def test_a_cancelled_write_leaves_no_temporary_file_and_no_lock(board, client):
    path = board.write_item(1)

    def cancel_during_edit(old):
        scope.cancel()
        return old.text + "Cancelled.\n"

    with anyio.CancelScope() as scope:
        await files.rewrite_file(str(path), cancel_during_edit)
    assert (path.read_text(), os.listdir(path.parent)) == (ITEM, [path.name])
    assert (await client.comment("BOARD-1", "Ours", "k")).body == "Ours"


async def test_a_long_file_is_edited_in_a_thread(board):
    is_on_main_thread = []

    def append_text(old):
        is_on_main_thread.append(threading.current_thread() is threading.main_thread())
        return old.text + "Text.\n" * 10_000

    path = board.write_item(1)
    for _ in range(2):
        await files.rewrite_file(str(path), append_text)
    assert (is_on_main_thread, path.read_text()) == ([True, False], ITEM + "Text.\n" * 20_000)
