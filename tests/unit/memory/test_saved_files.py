"""Records and preferences as editors save them: the same result as a clean file, or a refusal by name."""

import pytest

from runtime.domain.errors import BoardmateError
from runtime.state.memory import Decision, Memory, get_file_name, render_decision

pytestmark = pytest.mark.anyio

DECISION = Decision(repo="app", question="What's the timeout?", options=("5 µs", "1 s"), answer="5 µs", who="ann")
NAME, TEXT = get_file_name(DECISION), render_decision(DECISION)
ENCODINGS = ["cp1252", "utf-16", "utf-16-le", "utf-16-be"]
REFUSED = [
    *((TEXT.encode(encoding), "save the file as UTF-8") for encoding in ENCODINGS),
    (TEXT.replace("> 5 µs", "").encode(), "text under `## Answer`"),
    (f"{TEXT}<<<<<<< HEAD\n> a\n=======\n> b\n>>>>>>> main\n".encode(), "conflict markers"),
    pytest.param(TEXT.encode() + b"x" * 140_000, "larger than 128 KB", id="oversized"),
]


@pytest.fixture(params=[True, False], ids=["watched", "unwatched"])
async def memory(request, tmp_path):
    async with Memory(tmp_path, watch=request.param) as memory:
        yield memory


async def find_answer(memory):
    found = await memory.find_exact("app", DECISION.question, DECISION.options)
    return found and found.answer


@pytest.mark.parametrize(("content", "cause"), REFUSED)
async def test_a_record_is_refused_by_name_and_kept_until_it_is_repaired(memory, content, cause):
    await memory.write(DECISION)
    (path := memory.path / NAME).write_bytes(content)
    assert (await find_answer(memory), await memory.search("app", "timeout")) == (None, [])
    (problem,) = memory.list_problems()
    assert problem.startswith(f"{path} is not used: ")
    assert cause in problem
    with pytest.raises(BoardmateError, match=cause):
        await memory.write(DECISION)
    assert path.read_bytes() == content
    path.write_text(TEXT)
    assert (memory.list_problems(), await find_answer(memory)) == ([], "5 µs")


@pytest.mark.parametrize(("content", "cause"), REFUSED)
async def test_a_repositorys_record_is_refused_by_name_and_not_replaced(memory, content, cause):
    await memory.include_files("app", {NAME: TEXT.encode()})
    assert await find_answer(memory) == "5 µs"
    await memory.include_files("app", {NAME: content})
    assert await find_answer(memory) is None
    (problem,) = memory.list_problems()
    assert problem.startswith(f"{NAME} in the decisions of the repository app is not used: ")
    with pytest.raises(BoardmateError, match=cause):
        await memory.write(DECISION)
    await memory.include_files("app", {})
    assert memory.list_problems() == []


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_preferences_are_refused_by_name_and_not_appended_to(memory, encoding):
    content = "- Wait 5 µs.\n".encode(encoding)
    (path := memory.path / "preferences.md").write_bytes(content)
    with pytest.raises(BoardmateError, match=r"preferences\.md was left as it is: line 1"):
        await memory.add_preference("Use tabs.")
    assert (await memory.get_preferences(), path.read_bytes()) == ("", content)
    (problem,) = memory.list_problems()
    assert problem.startswith(f"{path} is not used: line 1")
    path.unlink()
    assert memory.list_problems() == []


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace(" ", "\xa0"),
        TEXT.replace("'", "’").replace("app", "“app”"),
        TEXT.replace("# What", "\u200b# What").replace("Answer", "Answer\u200b").replace("app", "app\u200b"),
    ],
)
async def test_typographic_characters_give_the_same_record(memory, text):
    (memory.path / NAME).write_bytes(text.encode())
    found = await memory.find_exact("app", DECISION.question, DECISION.options)
    assert (found.repo, found.who, found.answer.split()) == ("app", "ann", ["5", "µs"])


@pytest.mark.parametrize(("line_end", "appended"), [("\r\n", b"- Use tabs.\r\n"), ("\r", b"- Use tabs.\n")])
async def test_preferences_take_any_line_end(memory, line_end, appended):
    content = f"\ufeff-\xa0Don’t guess.{line_end}- Be brief.{line_end}".encode()
    (path := memory.path / "preferences.md").write_bytes(content)
    await memory.add_preference("Don't guess")
    await memory.add_preference("Use tabs.")
    assert path.read_bytes() == content + appended
    assert (await memory.get_preferences()).split("\n")[1:] == ["- Be brief.", "- Use tabs."]


@pytest.mark.parametrize(("name", "expected"), [("Preferences.md", "preferences.md"), ("a.md.txt", "a.md")])
async def test_a_name_with_the_wrong_case_or_suffix_is_reported(memory, name, expected):
    (memory.path / name).write_text(TEXT)
    if (memory.path / expected).exists():
        pytest.skip("the file system ignores letter case")
    (problem,) = await memory.check_files()
    assert problem.endswith(f"rename it to {expected}.")
    (memory.path / name).rename(memory.path / expected)
    assert memory.list_problems() == []
