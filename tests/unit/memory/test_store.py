import os
import shutil
import threading

import anyio
import pytest
import trio
import trio.testing
from msgspec.structs import replace

from runtime.domain.errors import BoardmateError
from runtime.state.memory import Decision, Memory, get_file_name, render_decision
from tests.support.file_events import drop_events, fail_watches

pytestmark = pytest.mark.anyio

QUESTION, OPTIONS = "Which database should the service use?", ("Postgres", "SQLite")
DATABASE = Decision(repo="app", question=QUESTION, options=OPTIONS, answer="Postgres, as we run it already.")
NAME = get_file_name(DATABASE)


@pytest.fixture(params=[True, False], ids=["watched", "unwatched"])
async def memory(request, tmp_path):
    async with Memory(tmp_path / "decisions", watch=request.param) as memory:
        yield memory


async def run_all_lookups(memory, repo="app"):
    exact = await memory.find_exact(repo, QUESTION, OPTIONS)
    return [*filter(None, [exact]), *await memory.find_similar(repo, QUESTION), *await memory.search(repo, QUESTION)]


async def wait_until_found(memory, question):
    with anyio.fail_after(30):
        while not await memory.find_exact("app", question, OPTIONS):
            await anyio.sleep(0.01)


async def test_the_first_write_creates_the_directory(memory):
    assert (await run_all_lookups(memory), await memory.get_preferences()) == ([], "")
    assert not memory.path.exists()
    assert await memory.write(DATABASE) == NAME
    assert await run_all_lookups(memory) == [replace(DATABASE, name=NAME)] * 3
    await memory.write(replace(DATABASE, answer="SQLite"))
    assert os.listdir(memory.path) == [NAME]
    async with Memory(memory.path) as restarted:
        assert (await restarted.find_exact("app", QUESTION, OPTIONS)).answer == "SQLite"
    (memory.path / NAME).unlink()
    assert await run_all_lookups(memory) == []


async def test_find_exact_ignores_case_spacing_and_option_order(memory):
    await memory.write(DATABASE)
    assert await memory.find_exact("App", " which  database should\nthe service use ", ["sqlite.", "POSTGRES"])
    assert not await memory.find_exact("app", QUESTION, ["Postgres"])
    assert not await memory.find_exact("app", "Which database should the service not use?", OPTIONS)
    await memory.write(replace(DATABASE, options=("C", "Go")))
    assert not await memory.find_exact("app", QUESTION, ["C++", "Go"])


async def test_a_record_applies_to_its_repo_or_to_all(memory):
    await memory.write(DATABASE)
    assert await run_all_lookups(memory, "web") == await run_all_lookups(memory, "") == []
    await memory.write(replace(DATABASE, repo="", answer="Any"))
    assert (await memory.find_exact("web", QUESTION, OPTIONS)).answer == "Any"
    assert (await memory.find_exact("app", QUESTION, OPTIONS)).answer == DATABASE.answer


async def test_an_approval_of_a_floor_action_is_never_returned(memory):
    approval = replace(DATABASE, repo="", floor=("secrets-or-spend",))
    await memory.write(approval)
    (memory.path / "damaged.md").write_text(render_decision(approval).replace("## Answer", ""))
    (memory.path / "wide.md").write_text(render_decision(approval), encoding="utf-16")
    await memory.include_files("app", {"repo_files.md": render_decision(approval).encode()})
    assert await run_all_lookups(memory) == []


@pytest.mark.parametrize(
    ("question", "is_similar"),
    [
        (QUESTION, True),
        ("What databases do we use for the services?", True),
        ("Which database should the billing service use?", True),
        ("Which database should we use?", True),
        ("Which colour should the button use?", False),
        ("Which port should the service use?", False),
        ("Should the nightly job back up the database?", False),
        ("Which should we use?", False),
    ],
)
async def test_find_similar_matches_only_similar_questions(memory, question, is_similar):
    await memory.write(DATABASE)
    assert bool(await memory.find_similar("app", question)) == is_similar


async def test_search_returns_only_relevant_records(memory):
    await memory.write(DATABASE)
    colour = await memory.write(Decision(question="Which colour should the button use?", answer="Green, as it is calm"))
    japanese = await memory.write(Decision(question="どのデータベースを使いますか", answer="MySQL"))
    padding = " ".join(f"word{n}" for n in range(100_000))
    for text, names in [
        ("postgres", [NAME]),
        ("colours", [colour]),
        ("データベース", [japanese]),
        (f"The service loses its database connection. {padding}", [NAME]),
        (f"Keep the build green. {padding}", []),
        ("which should the", []),
        ('"postgres" AND (NEAR* -x: ^{', [NAME]),
        ('postgres" OR \0 \ud800 *', [NAME]),
    ]:
        assert [found.name for found in await memory.search("app", text)] == names


@pytest.mark.parametrize(
    ("recorded_word", "query", "is_match"),
    [
        ("validate", "validation", True),
        ("retried", "retrying", True),
        ("agreed", "agreed", True),  # its stem has a shorter stem
        ("C++", "c++", True),
        ("C++", "C#", False),
        ("C#", "C", False),
        ("données", "DONNÉES", True),
        ("má", "mà", False),
        ("очередь", "Очередь", True),
        ("日志应该保留多久", "保留", True),
        ("ใช้ฐานข้อมูลอะไร", "ข้อมูล", True),
        ("ユーザー・データ", "ー・", True),
        ("NEAR", "NEAR", True),
    ],
)
async def test_search_matches_word_forms(memory, recorded_word, query, is_match):
    await memory.write(Decision(question=f"{recorded_word}?", answer="Yes"))
    assert bool(await memory.search("app", query)) == is_match


@pytest.mark.parametrize(
    "noise", ['"', "*", "NEAR(", "NOT", "-", "title:", "{scope}:", "^", "\0", "\ud800", "x" * 100_000], ids=range(11)
)
async def test_query_syntax_in_text_is_plain_text(memory, noise):
    await memory.write(DATABASE)
    await memory.write(Decision(repo="web", question=f"Which {noise[:200]} database?", answer=f"{noise} Postgres"))
    text = f"database {noise} service {noise}"
    assert [found.name for found in await memory.search("app", text)] == [NAME]
    assert [found.name for found in await memory.find_similar("app", f"database service {noise}")] == [NAME]


async def test_a_title_match_outranks_a_body_match_even_in_a_long_document(memory):
    for index in range(10):
        await memory.write(Decision(question=f"Which owner for team{index}?", answer="Ann"))
    mention = await memory.write(Decision(question="Which queue?", answer="Not Kafka"))
    (memory.path / "adr.md").write_text("# Kafka\n\n" + " ".join(f"word{index}" for index in range(2000)))
    assert [found.name for found in await memory.search("app", "kafka")] == ["adr.md", mention]


async def test_other_markdown_is_searched_and_invalid_files_are_skipped(memory):
    await memory.write(DATABASE)
    adr = "# ADR 7: Event sourcing\n\n## Decision\n\nOrders go through Kafka."
    (memory.path / "0007.md").write_text(adr)
    (memory.path / "huge.md").write_text("kafka " * 100_000)
    (memory.path / "binary.md").write_bytes(bytes(range(256)))
    (memory.path / "directory.md").mkdir()
    (memory.path / "dangling.md").symlink_to("nowhere")
    os.mkfifo(memory.path / "pipe.md")
    assert await memory.search("app", "kafka") == [
        Decision(question="ADR 7: Event sourcing", answer=adr, name="0007.md")
    ]
    assert not await memory.find_exact("app", "ADR 7: Event sourcing", ())
    assert not await memory.find_similar("app", "ADR 7: Event sourcing")
    assert len(await run_all_lookups(memory)) == 3


async def test_a_hit_is_never_stale(memory):
    file = memory.path / await memory.write(DATABASE)
    for answer in ("A", "B", "C"):
        file.write_text(render_decision(replace(DATABASE, answer=answer)))
        assert {found.answer for found in await run_all_lookups(memory)} == {answer}
    file.unlink()
    assert await run_all_lookups(memory) == []


async def test_edits_are_detected_after_the_directory_is_replaced(memory):
    for _ in range(3):
        memory.path.mkdir()
        file = memory.path / "mine.md"
        file.write_text(render_decision(DATABASE))
        for question in (QUESTION, "Which queue?", "Which cache?", "Which shell?"):
            file.write_text(render_decision(replace(DATABASE, question=question)))
            await wait_until_found(memory, question)
            await anyio.sleep(0.02)
        assert await run_all_lookups(memory) == []
        shutil.rmtree(memory.path)


async def test_edits_are_seen_when_the_watch_cannot_start(tmp_path, monkeypatch):
    fail_watches(monkeypatch)
    async with Memory(tmp_path) as memory:
        for question in ("One?", "Two?", "Six?"):
            (tmp_path / NAME).write_text(render_decision(replace(DATABASE, question=question)))
            assert await memory.find_exact("app", question, OPTIONS)
            await anyio.wait_all_tasks_blocked()


async def test_the_periodic_scan_finds_an_edit_whose_event_was_lost(tmp_path, monkeypatch):
    drop_events(monkeypatch)
    monkeypatch.setattr("runtime.state.memory.directory.SCAN_INTERVAL", 0)
    async with Memory(tmp_path) as memory:
        for question in ("One?", "Two?", "Six?"):
            (tmp_path / NAME).write_text(render_decision(replace(DATABASE, question=question)))
            assert await memory.find_exact("app", question, OPTIONS)
            await anyio.wait_all_tasks_blocked()


async def test_a_repos_records_apply_to_it_unless_the_fleet_has_the_same_file(memory):
    repo_files = {
        NAME: render_decision(replace(DATABASE, repo="", answer="Theirs")).encode(),
        "preferences.md": b"database",
    }
    await memory.include_files("app", repo_files)
    assert [found.answer for found in await run_all_lookups(memory)] == ["Theirs"] * 3
    assert await run_all_lookups(memory, "web") == []
    await memory.write(DATABASE)
    await memory.include_files("app", repo_files)
    assert [found.answer for found in await run_all_lookups(memory)] == [DATABASE.answer] * 3
    (memory.path / NAME).unlink()
    assert [found.answer for found in await run_all_lookups(memory)] == ["Theirs"] * 3
    await memory.include_files("app", {"other.md": render_decision(replace(DATABASE, repo="web")).encode()})
    assert await run_all_lookups(memory) == await run_all_lookups(memory, "web") == []


async def test_preferences_are_deduplicated_and_bounded(memory):
    await memory.add_preference("Use tabs.")
    file = memory.path / "preferences.md"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"* No emoji")
    for text in ("use  TABS", "No emoji!", "Small\n# commits"):
        await memory.add_preference(text)
    assert await memory.get_preferences() == "# Preferences\n\n- Use tabs.\n* No emoji\n- Small # commits"
    assert await memory.search("app", "tabs") == []
    file.write_text("".join(f"- Rule {n}\n" for n in range(50_000)))
    bounded = await memory.get_preferences()
    assert len(bounded) <= 8000 and bounded.startswith("- Rule 0\n") and bounded.endswith("- Rule 49999")


async def test_invalid_input_is_refused_and_a_long_answer_is_shortened(memory):
    await memory.write(replace(DATABASE, answer="long " * 200_000))
    assert (await memory.find_exact("app", QUESTION, OPTIONS)).answer.endswith("[shortened]")
    for call in (
        memory.write(replace(DATABASE, answer=" ")),
        memory.write(replace(DATABASE, question="why " * 50_000)),
        memory.add_preference("x" * 1001),
    ):
        with pytest.raises(BoardmateError):
            await call
    assert os.listdir(memory.path) == [NAME]


async def test_many_records_with_a_lookup_cancelled_midway(tmp_path):
    for n in range(3200):
        (tmp_path / f"{n}.md").write_text(render_decision(replace(DATABASE, question=f"Which database for team{n}?")))
    async with Memory(tmp_path) as memory:
        with anyio.move_on_after(0.02):
            await memory.search("app", "database")
        assert [found.name for found in await memory.find_similar("app", "What database for team77?")] == ["77.md"]
        assert len(await memory.search("app", "database")) == 5
        assert all([await memory.find_exact("app", f"Which database for team{n}?", OPTIONS) for n in range(3200)])


async def test_an_error_in_the_with_block_is_not_wrapped(tmp_path):
    with pytest.raises(KeyError):
        async with Memory(tmp_path) as memory:
            await memory.write(DATABASE)
            raise KeyError


def test_it_runs_on_a_virtual_clock_without_threads(tmp_path, monkeypatch):
    async def main():
        async with Memory(tmp_path, watch=False) as memory:
            await memory.write(DATABASE)
            await anyio.sleep(86400)
            return await run_all_lookups(memory)

    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    assert len(trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))) == 3
