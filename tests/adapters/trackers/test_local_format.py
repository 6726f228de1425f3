import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from adapters.trackers.local import comments, document, fields, front_matter
from adapters.trackers.local.front_matter import MalformedFile
from runtime.domain.model.items import Change, Draft, normalize_name

STRUCTURE = [
    *(
        "---",
        "# Title",
        "## Comments",
        "\\## Comments",
        "### Ann",
        "```",
        "~~~",
        "===",
        "",
        "  indented",
        "status: Done",
    ),
    *("<!-- comment 1 (3:00000000) -->", "<!-- deleted comment 2 -->", "\\<!-- deleted comment 2 -->"),
    "<!-- end of comment 1, 2027-01-02T03:04:05.000Z -->",
]
lines = st.lists(st.sampled_from(STRUCTURE) | st.text(max_size=8), max_size=6)
texts = st.builds(str.join, st.sampled_from(["\n", "\r\n", "\r"]), lines)
labels = st.sampled_from(["a", "B", "c d", "é🤖"]) | st.text(min_size=1, max_size=6).map(str.strip).filter(bool)
LISTS = [
    "",
    "labels:\n",
    "labels:  # kept\n",
    "labels: a, b  # kept\n",
    "labels: 'a'\n",
    "labels: [a,b ,]\n",
    "labels: [\n  a,  # kept\n  b  # kept\n  ]\n",
    "labels:\n- a  # kept\n-\n- b\n",
    "labels:\n    # kept\n    -   a\n    -   'b'\n",
    "labels: |\n  a\n",
    "labels:\xa0[“a”,\xa0‘c\xa0d’]\n",
    "labels:\xa0“a”,\xa0b\n",
    "labels:\n\xa0\xa0-\xa0“a”\n\xa0\xa0-\xa0b\u200b\n",
]
FILES = [
    "Just text",
    "# T",
    "#",
    "T\n==\n\nText\n",
    "---\n---",
    "\ufeff---\nx: é\n---\n# T\n\n```\nText\n",
    "\ufeffText",
]
eols = st.sampled_from(["\n", "\r\n", "\r"])


@given(st.sampled_from(LISTS), eols, st.lists(st.tuples(st.booleans(), labels), max_size=5))
def test_label_edits_act_like_a_set_and_keep_the_rest(labels_source, eol, edits):
    head, tail = "---\nnote: 'é🤖'   # first\n", "# last\nother: {x: [1]}\n"
    parsed = document.parse_document(f"{head}{labels_source}{tail}---\n# T\n".replace("\n", eol))
    expected = set(map(normalize_name, parsed.front_matter.get_entries("labels")))
    for is_addition, label in edits:
        change = Change(add_labels=(label,)) if is_addition else Change(remove_labels=(label,))
        parsed = document.parse_document(document.apply_change(parsed, change, "B-1"))
        expected = expected | {normalize_name(label)} if is_addition else expected - {normalize_name(label)}
        assert sorted(map(normalize_name, parsed.front_matter.get_entries("labels"))) == sorted(expected)
    assert parsed.text.startswith(head.replace("\n", eol)) and tail.replace("\n", eol) in parsed.text
    assert parsed.text.count("# kept") == labels_source.count("# kept")
    assert not set(parsed.text.replace(eol, "")) & set("\r\n")
    assert yaml.safe_load(parsed.text[slice(*parsed.front_matter_span)].replace(eol, "\n").replace("\xa0", " "))[
        "other"
    ] == {"x": [1]}


@given(st.sampled_from(FILES), eols, texts, texts, st.lists(texts, max_size=3), texts)
def test_no_text_is_parsed_as_structure(file, eol, title, body, comment_bodies, edited):
    parsed = document.parse_document(file.replace("\n", eol))
    for text in comment_bodies:
        parsed = document.parse_document(document.add_comment(parsed, text, 1))
    parsed = document.parse_document(
        document.apply_change(parsed, Change(title=title, body=body, state="In Progress"), "B-1")
    )
    if comment_bodies:
        parsed = document.parse_document(document.replace_comment(parsed, parsed.comment_spans[0].id, edited, 2))
        comment_bodies[0] = edited
    assert parsed.title in (" ".join(title.split()), "B-1")
    assert (parsed.body, fields.read_state(parsed.front_matter)) == (comments.normalize_text(body), "In Progress")
    assert [span.body for span in parsed.comment_spans] == list(map(comments.normalize_text, comment_bodies))


@given(
    texts,
    texts,
    st.lists(labels, unique_by=normalize_name),
    st.lists(st.sampled_from(["ann", "no", "a, b"]), unique=True),
)
def test_a_new_item_round_trips(title, body, names, assignees):
    parsed = document.parse_document(
        document.format_new_item(Draft(title=title, body=body, labels=tuple(names), assignees=tuple(assignees)))
    )
    assert (parsed.title, parsed.body, parsed.comment_spans) == (
        " ".join(title.split()),
        comments.normalize_text(body),
        (),
    )
    assert (parsed.front_matter.get_entries("labels"), list(fields.read_assignees(parsed.front_matter))) == (
        names,
        assignees,
    )


@given(eols, st.lists(st.sampled_from(["fleet", "plain", "headed", "edit", "delete"]), max_size=10))
def test_comments_keep_their_ids_whoever_writes(eol, steps):
    parsed, expected = document.parse_document(f"# T{eol}{eol}## Comments{eol}"), {}
    for count, step in enumerate(steps):
        fleet_comments = [span for span in parsed.comment_spans if span.author == comments.ACCOUNT]
        if step == "headed" or (step == "plain" and all(span.created_at for span in parsed.comment_spans)):
            parsed = document.parse_document(parsed.text + eol + f"### Ann{eol}" * (step == "headed") + f"Text {count}")
            expected[f"p{parsed.highest_comment_number}"] = f"Text {count}"
        elif step == "fleet":
            parsed = document.parse_document(document.add_comment(document.seal_comments(parsed, 1), "Ours", 1))
            expected[str(parsed.highest_comment_number)] = "Ours"
        elif fleet_comments:
            sealed, expected[fleet_comments[-1].id] = (
                document.seal_comments(parsed, 1),
                "Edited" if step == "edit" else None,
            )
            parsed = document.parse_document(
                document.replace_comment(sealed, fleet_comments[-1].id, expected[fleet_comments[-1].id], 2)
            )
        assert [(span.id, span.body) for span in parsed.comment_spans] == [pair for pair in expected.items() if pair[1]]


@given(texts)
def test_any_text_is_parsed_or_rejected_as_malformed(text):
    try:
        parsed = document.parse_document(text)
    except MalformedFile as error:
        assert str(error).startswith("has ")
    else:
        sealed = document.seal_comments(parsed, 1)
        assert [(span.id, span.body) for span in sealed.comment_spans] == [
            (span.id, span.body) for span in parsed.comment_spans
        ]


def test_a_reply_typed_above_the_end_mark_is_the_persons():
    question_text = document.add_comment(document.parse_document("# T\n"), "Which?", 1)
    parsed = document.seal_comments(
        document.parse_document(question_text.replace("Which?\n", "Which?\nThe second.\n")), 2
    )
    parsed = document.parse_document(document.replace_comment(parsed, parsed.comment_spans[0].id, "Answered", 3))
    assert [(span.author, span.body) for span in parsed.comment_spans] == [
        ("boardmate", "Answered"),
        ("person", "The second."),
    ]


@pytest.mark.parametrize("typed", ["\n2\n\n", "\n\n2\n\n", "\n2\n", "\n\n2\n"])
def test_a_reply_typed_above_the_marker_is_the_persons(typed):
    question = "Which?\n\n— 🤖 /imp"
    question_text = document.add_comment(document.parse_document("# T\n"), question, 1)
    parsed = document.parse_document(question_text.replace("Which?\n\n", f"Which?{typed}"))
    assert [(span.author, span.body) for span in parsed.comment_spans] == [("boardmate", question), ("person", "2")]


def test_headings_name_the_author_except_in_code():
    text = "# T\n```\n## Comments\n```\n## Comments\n### Ann Lee, 2027-01-02\n```\n# note\n```\n## @bob\n2\n"
    parsed = document.parse_document(text)
    assert parsed.body == "```\n## Comments\n```"
    assert [(span.author, span.body) for span in parsed.comment_spans] == [
        ("Ann Lee", "```\n# note\n```"),
        ("bob", "2"),
    ]


@pytest.mark.parametrize(
    ("source", "assignees", "blockers", "priority"),
    [
        ("assignee: @ann\nblocked_by: #7\npriority: High\n", ("ann",), [7], 2),
        ("Assignees: [@ann, bob]\nblocked-by: [#7, board-8]\npriority: 1\n", ("ann", "bob"), [7, 8], 1),
        ("assignee: a@b.c\nblocked_by: 7, 8 # 9 is done\npriority: P3\n", ("a@b.c",), [7, 8], 3),
        ("assignee: ~\nblocked_by:\n  - #7\npriority:\n", (), [7], None),
    ],
)
def test_informally_typed_values_are_parsed(source, assignees, blockers, priority):
    parsed = front_matter.parse_front_matter(source)
    assert (fields.read_assignees(parsed), fields.read_blockers(parsed, "BOARD-")) == (assignees, blockers)
    assert fields.read_priority(parsed) == priority
    changed = front_matter.parse_front_matter(
        front_matter.add_entry(fields.apply_change(source, Change(assignees=()), "\n"), "blocked_by", "BOARD-1", "\n")
    )
    assert (fields.read_assignees(changed), fields.read_blockers(changed, "BOARD-")) == ((), [*blockers, 1])


@pytest.mark.parametrize("author", ["ted", "eve", "xavier"])
def test_a_lowercase_author_is_parsed_in_full(author):
    (span,) = document.parse_document(f"# T\n## Comments\n### {author}\nYes.\n").comment_spans
    assert (span.author, span.body) == (author, "Yes.")
