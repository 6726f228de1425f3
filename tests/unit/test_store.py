import os
import random
import sqlite3
from contextlib import closing

import anyio
import msgspec
import pytest
from msgspec.structs import replace

from runtime.agent.run import Run
from runtime.control import access
from runtime.domain.errors import SettingsError, UnstorableRow, WorkspaceError
from runtime.domain.model.comments import ReplyState
from runtime.domain.model.items import Change, Item
from runtime.domain.model.mirror import Entry
from runtime.state.store import database, directory
from runtime.state.store.database import InProcessDatabase, open_on_disk
from runtime.state.store.integrity import find_corruption
from runtime.state.store.rows import TABLE_NAMES
from runtime.state.store.store import open_store
from runtime.testing.harness import virtual

pytestmark = pytest.mark.anyio


async def test_rows_are_visible_immediately_and_persist(tmp_path):
    text = "quote ' nul \0 emoji 🤖"
    async with open_on_disk(tmp_path / "state.db") as disk, open_store(disk) as store:
        for number in range(2000):  # more groups than are cached
            store.reply_states.put(f"main/{number}", ReplyState(exchanges=number))
            assert store.reply_states.get(f"main/{number // 2}").exchanges == number // 2
        store.open_values("mine").update(kept=text, dropped=1)
        await store.flush()
        del store.open_values("mine")["dropped"]
        store.reply_states.delete("main/7")
    async with open_on_disk(tmp_path / "state.db") as disk, open_store(disk) as store:
        assert dict(store.open_values("mine")) == {"kept": text}
        assert store.reply_states.get("main/7") is None and store.reply_states.get("main/1999").exchanges == 1999


async def test_a_crash_keeps_exactly_what_was_flushed():
    disk = InProcessDatabase()
    with anyio.CancelScope() as crash:
        async with open_store(disk) as store:
            store.open_values("a")["one"] = store.open_values("b")["one"] = 1
            await store.flush()
            store.open_values("a")["two"] = store.open_values("b")["two"] = 2
            crash.cancel()
            await anyio.sleep_forever()
    async with open_store(disk) as store:
        assert dict(store.open_values("a")) == dict(store.open_values("b")) == {"one": 1}


async def test_a_value_that_is_not_json_serializable_fails_in_its_owner():
    async with open_store(InProcessDatabase()) as store:
        with pytest.raises(TypeError):
            store.open_values("mine")["bad"] = object()
        store.open_values("mine")["good"] = 1
        await store.flush()
        assert dict(store.open_values("mine")) == {"good": 1}


ITEM = Item(id="1", identifier="1", title="Title", state="Todo", state_type="unstarted")
UNSTORABLE = {
    "a lone surrogate": ("main/1", replace(ITEM, author="\udcff")),
    "a value of the wrong type": ("main/1", replace(ITEM, id=1)),
    "an object": ("main/1", replace(ITEM, title=object())),
    "NaN": ("main/1", replace(ITEM, updated_at=float("nan"))),
    "raw bytes that are not JSON": ("main/1", replace(ITEM, raw=msgspec.Raw(b"{\xff"))),
    "deep nesting": ("main/1", replace(ITEM, raw=msgspec.Raw(b"[" * 2500 + b"]" * 2500))),
    "a surrogate in the key": ("main/\udcff", ITEM),
    "NUL in the key": ("main/\0", ITEM),
}


@pytest.mark.parametrize(("key", "item"), UNSTORABLE.values(), ids=UNSTORABLE)
async def test_an_unstorable_row_fails_only_its_writer(tmp_path, key, item):
    valid_entry = Entry(tracker="main", item=ITEM)
    async with open_on_disk(tmp_path / "state.db") as disk, open_store(disk) as store:
        store.items.put("main/1", valid_entry)
        with pytest.raises(UnstorableRow, match="table items"):
            store.items.put(key, Entry(tracker="main", item=item))
        store.open_values("other")["writer"] = 1
        await store.flush()
    assert find_corruption(tmp_path / "state.db") is None
    async with open_on_disk(tmp_path / "state.db") as disk, open_store(disk) as store:
        assert (store.items.get("main/1").item.title, dict(store.open_values("other"))) == ("Title", {"writer": 1})


@virtual
async def test_an_unstorable_item_or_write_does_not_stop_the_fleet(harness):
    invalid_item = harness.board.create("From a broken adapter", labels=("agent/ready", "\udcff")).id
    board = (await harness.start()).fleet.boards["main"]
    valid_item = harness.offer()
    with pytest.raises(UnstorableRow):
        board.update("IMP", valid_item, Change(add_labels=("\udcff",)))
    await harness.until(lambda: harness.said(valid_item, "Done"))
    assert (list(board.problems), harness.said(invalid_item)) == ([f"item {invalid_item}"], [])

    # A feed may show a comment without its item, which the poller then fetches by id.
    await board.fetch([invalid_item, valid_item])
    assert (list(board.problems), board.mirror.item(invalid_item)) == ([f"item {invalid_item}"], None)


def dump_rows(path):
    with closing(sqlite3.connect(path)) as connection:
        return [connection.execute(f"SELECT * FROM {table}").fetchall() for table in TABLE_NAMES.values()]


async def test_a_changed_byte_is_detected_or_changes_no_row(tmp_path):
    path = tmp_path / "state.db"
    async with open_on_disk(path) as disk, open_store(disk) as store:
        for number in range(20):
            store.items.put(f"main/{number}", Entry(tracker="main", item=replace(ITEM, id=str(number))))
            store.reply_states.put(f"main/{number}", ReplyState(exchanges=number))
            store.open_values("mine")[str(number)] = "überall"
    original, expected, generator = path.read_bytes(), dump_rows(path), random.Random(1)
    offsets = [offset for offset, byte in enumerate(original) if byte and offset >= 100]  # past the file's header
    detected_count = 0
    for offset in generator.sample(offsets, 200):
        changed = bytearray(original)
        changed[offset] ^= 1 << generator.randrange(8)
        path.write_bytes(changed)
        if find_corruption(path):
            detected_count += 1
        else:
            assert dump_rows(path) == expected, offset
    assert detected_count > 100


@pytest.mark.parametrize("document", [b'{"exchanges":1', b'{"exchanges":"1"}', b'{"exchanges":\xff}'])
def test_a_corrupt_row_of_schema_1_quarantines_the_database(tmp_path, document):
    with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as connection:
        database.apply_migrations(connection, database.list_migrations()[:1])
        connection.execute("""INSERT INTO talk VALUES ('main/1', '', '{"exchanges":1}')""")
        assert find_corruption(tmp_path / "state.db") is None
        connection.execute("UPDATE talk SET doc = CAST(? AS TEXT)", (document,))
    assert not directory.prepare_database(tmp_path).exists()
    assert len(list(tmp_path.glob("corrupt-*-state.db"))) == 1


@pytest.mark.parametrize("content", [b"\xff\xfe1\0", b"\0" * 12, b"0123\xe956789ab"])
def test_a_corrupt_instance_id_or_token_is_replaced(tmp_path, content):
    for name in ("instance", access.TOKEN_FILE):
        (tmp_path / name).write_bytes(content)
    assert directory.read_instance_id(tmp_path) == ""
    with directory.lock_directory(tmp_path) as instance:
        assert instance.isalnum() and instance == directory.read_instance_id(tmp_path)
        assert access.load_or_create_token(tmp_path) == (tmp_path / access.TOKEN_FILE).read_text()
    assert [path.read_bytes() for path in tmp_path.glob("corrupt-*-instance")] == [content]


def test_an_added_table_is_not_corruption_but_a_changed_schema_version_is(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as connection:
        database.apply_migrations(connection, database.list_migrations())
        connection.executescript("CREATE TABLE _backup_sequence (id); CREATE INDEX mine ON runs (id)")
        assert find_corruption(tmp_path / "state.db") is None
        for version in range(len(database.list_migrations())):
            connection.execute(f"PRAGMA user_version = {version}")
            assert find_corruption(tmp_path / "state.db") == f"its tables are not those of schema {version}"


@virtual
async def test_an_unstorable_session_fails_the_attempt_without_a_crash(harness, monkeypatch):
    original = Run.remember
    monkeypatch.setattr(Run, "remember", lambda run, session: original(run, replace(session, usd=float("nan"))))
    await harness.start()
    item = harness.offer()
    await harness.until(lambda: harness.board.item(item).has("needs feedback"), within=7200)
    assert harness.said(item, "cannot be stored")


@virtual
async def test_a_failure_that_names_a_file_that_is_not_utf8_is_stored(harness, monkeypatch):
    async def raise_workspace_error(*_, **__):
        raise WorkspaceError(os.fsdecode(b"conflict markers in caf\xe9.txt"))

    monkeypatch.setattr("runtime.testing.scripted._Workspace.commit", raise_workspace_error)
    await harness.start(repo=True)
    item = harness.offer()
    await harness.until(lambda: harness.said(item, "caf\\udce9.txt"), within=7200)


def test_migrations_run_once_each_and_a_failed_one_changes_nothing():
    migrations = database.list_migrations()
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        database.apply_migrations(connection, migrations)
        connection.execute("INSERT INTO kv (grp, id, doc) VALUES ('a', 'b', '1')")
        with pytest.raises(sqlite3.OperationalError):
            database.apply_migrations(connection, [*migrations, "DELETE FROM kv; SELECT * FROM missing"])
        database.apply_migrations(connection, [*migrations, "CREATE TABLE later (x)"])
        assert connection.execute("SELECT count(*) FROM kv").fetchone() == (1,)
        assert connection.execute("PRAGMA user_version").fetchone() == (len(migrations) + 1,)
        with pytest.raises(SettingsError, match="newer Boardmate"):
            database.apply_migrations(connection, migrations)


def test_a_state_directory_has_one_lock_holder_and_one_instance_id(tmp_path):
    with (
        directory.lock_directory(tmp_path) as first,
        pytest.raises(SettingsError, match="another fleet"),
        directory.lock_directory(tmp_path),
    ):
        pass
    with directory.lock_directory(tmp_path) as second:
        assert first == second == directory.read_instance_id(tmp_path)


class SlowDatabase(InProcessDatabase):
    group_commit_delay = 0.02


@virtual
async def test_concurrent_flushes_share_commits_and_a_single_flush_is_not_delayed(harness):
    async def save_values(name, start_delay):
        await anyio.sleep(start_delay)
        for number in range(10):
            store.open_values(name)["number"] = number
            await store.flush()
            assert disk.reader.execute("SELECT doc FROM kv WHERE grp = ?", [name]).fetchall() == [(str(number),)]

    async with open_store(disk := SlowDatabase()) as store:
        started_at = anyio.current_time()
        await save_values("alone", 0)
        assert (store.commit_count, anyio.current_time()) == (10, started_at)
        async with anyio.create_task_group() as tasks:
            for index in range(16):
                tasks.start_soon(save_values, f"task {index}", index // 4 / 1000)
        assert store.commit_count <= 10 + 15
