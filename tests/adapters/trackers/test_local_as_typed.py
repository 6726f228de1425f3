"""BoardFixture files as editors save them and people type them: the same item as a clean file, or a problem by name."""

import unicodedata

import pytest

from adapters.trackers.local import document, fields
from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Change, Item, normalize_name
from tests.adapters.trackers.test_local import BoardFixture

pytestmark = pytest.mark.anyio

KEYS = 'status: "In Progress"\nlabels: ["agent/ready", "needs feedback"]\nassignee: "ann"\npriority: "high"\n'
TEXT = "# Fix the retry\n\nDescription.\n\n## Comments\n\n### Ann Lee\nYes.\n"
CLEAN = f"---\n{KEYS}---\n{TEXT}"


def replace_quotes(text, opening, closing):
    parts = text.split('"')
    return "".join(f"{opening}{part}{closing}" if index % 2 else part for index, part in enumerate(parts))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "\xa0\r\n"),
        CLEAN.replace("# ", "#\u3000"),
        CLEAN.replace("needs feedback", "needs  feedback"),
        CLEAN.replace('"needs feedback"', "needs\u202ffeedback\u200b"),
        CLEAN.replace('["agent/ready", "needs feedback"]', "“agent/ready”, “needs feedback”"),
        CLEAN.replace(' ["agent/ready", "needs feedback"]', '\n  - “agent/ready"\n  - ‘needs feedback’'),
        *(replace_quotes(CLEAN, *pair) for pair in ("“”", "‘’", "„“", "«»", "””")),
    ],
)
def test_typographic_characters_give_the_same_item(text):
    parsed = document.parse_document(text)
    assert (parsed.title, parsed.body) == ("Fix the retry", "Description.")
    assert [(span.author, span.body) for span in parsed.comment_spans] == [("Ann Lee", "Yes.")]
    assert list(map(normalize_name, parsed.front_matter.get_entries("labels"))) == ["agent/ready", "needs feedback"]
    assert (fields.read_state(parsed.front_matter), fields.read_priority(parsed.front_matter)) == ("In Progress", 2)
    assert fields.read_assignees(parsed.front_matter) == ("ann",)
    change = Change(add_labels=("agent/claimed",), remove_labels=("agent/ready", "needs feedback"), state="Done")
    edited = document.parse_document(document.apply_change(parsed, change, "BOARD-1"))
    assert (edited.front_matter.get_entries("labels"), fields.read_state(edited.front_matter)) == (
        ["agent/claimed"],
        "Done",
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{KEYS}---\n{TEXT}", "`status:` outside its front matter"),
        (f"{KEYS}\n{TEXT}", "outside its front matter"),
        (f"---\n{KEYS}{TEXT}", "no `---` line"),
        *((CLEAN.replace("---", line), "outside its front matter") for line in ("—", "–-", "--", "----", "\u200b---")),
        (f"```markdown\n{CLEAN}```\n", "outside its front matter"),
        (f"<!-- template -->\n{CLEAN}", "outside its front matter"),
        (f"# Title\n\n---\n{KEYS}---\n", "`labels:` outside its front matter"),
        (f"---\n{CLEAN}", "outside its front matter"),
        ("---\nstatus: Todo\n---\nLabels: agent/ready\n# Title\n", "`labels:` outside its front matter"),
        (CLEAN.replace("labels", "lables"), "'lables'"),
        *(
            (f"---\nlabels: {labels}\n---\n# Title\n", "in `labels`; write a list")
            for labels in ("“bug, needs feedback”", '"bug, agent/ready"', "a; agent/ready", "[a，b]", "[agent/ready”]")
        ),
        (f"{CLEAN}5 µs".encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
    ],
)
async def test_an_ambiguous_file_is_reported_by_name_and_not_written(tmp_path, content, cause):
    board = BoardFixture(tmp_path)
    path = board.write_item(1, content)
    original = path.read_bytes()
    item = Item(id="BOARD-1", identifier="BOARD-1", title="Title", state="Todo", state_type="unstarted")
    async with board.connect() as client:
        assert (await board.read_feed(client)).items == []
        assert board.problems["BOARD-1.md"].startswith("BOARD-1.md ")
        assert cause in board.problems["BOARD-1.md"]
        with pytest.raises(Unavailable):
            await client.update(item, Change(add_labels=("agent/claimed",)))
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    "text",
    [
        "# Title\n\nStatus: broken since Monday\n",
        "# Title\n\n```yaml\nlabels: [app]\n```\n",
        "# Title\n\nThe manifest has\nlabels: none\n",
        "---\nlabels: [don’t merge, users’, 'a; b']\ntables: 3\ntitle: “Save” is broken\n---\nlabels: none\n",
    ],
)
def test_prose_that_resembles_front_matter_stays_in_the_description(text):
    assert text.rstrip().endswith(document.parse_document(text).body)
    assert document.parse_document(text).body


@pytest.mark.parametrize("name", ["BOARD-1.md.txt", "BOARD-1.markdown"])
async def test_an_extension_that_an_editor_chose_is_reported(tmp_path, name):
    board = BoardFixture(tmp_path)
    (tmp_path / name).write_text(CLEAN)
    async with board.connect() as client:
        await board.read_feed(client)
    assert board.problems == {name: f"{name} is ignored: an item is named like BOARD-7.md."}


def test_names_compare_without_regard_to_spaces_or_composition():
    assert normalize_name("Needs\xa0Feedback") == normalize_name("needs feedback")
    assert normalize_name(unicodedata.normalize("NFD", "à revoir")) == normalize_name("à revoir")
