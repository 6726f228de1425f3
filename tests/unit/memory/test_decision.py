import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from runtime.state.memory import Decision, get_file_name, parse_decision, render_decision

DECISION = Decision(
    repo="app",
    question="Which database?",
    options=("Postgres", "SQLite"),
    answer="Postgres",
    who="ann",
    link="http://x/1",
)
PIECES = ["## Answer", "## Options", "# T", "- **Floor:** x", "Repository: b", "> q", "1. a", "```", "<!--", "---", "é"]
texts = st.lists(st.sampled_from([*PIECES, "", "  indented"]), min_size=1).map("\n".join).map(str.strip).filter(bool)


@given(texts, st.lists(texts, max_size=11), texts)
def test_no_text_breaks_the_structure(question, options, answer):
    decision = replace(DECISION, question=question, options=tuple(options), answer=answer)
    assert parse_decision(render_decision(decision)) == decision
    headings = [
        t.tag for t in MarkdownIt().parse(render_decision(decision)) if t.type == "heading_open" and t.level == 0
    ]
    assert headings == ["h1", "h2", "h2"][: 2 + bool(options)]


@given(st.text().filter(str.strip), st.text().filter(str.strip), st.text())
def test_any_words_round_trip(question, answer, who):
    parsed = parse_decision(render_decision(Decision(question=question, answer=answer, who=who, floor=("a", "b"))))
    assert (parsed.question.split(), parsed.answer.split(), parsed.who.split()) == (
        question.split(),
        answer.split(),
        who.split(),
    )
    assert (parsed.repo, parsed.floor) == ("", ("a", "b"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.replace("\n\n", "\n").rstrip(),
        lambda text: text.replace("> ", "").replace("**", ""),
        lambda text: text.replace(":**", "**:").replace("- ", "* "),
        lambda text: re.sub(r"(?m)^\d\.", "-", text).replace("## Answer", "### ANSWER:"),
        lambda text: "---\ntags: [db]\n---\n" + text,
    ],
)
def test_a_reformatted_file_parses_to_the_same_record(save):
    assert parse_decision(save(render_decision(DECISION))) == DECISION


def test_a_persons_additions_are_kept():
    parsed = parse_decision(render_decision(DECISION) + "\n## Why\n\nWe run it already.\nFloor: spend\n")
    assert (parsed.answer, parsed.floor) == ("Postgres\n\n## Why\n\nWe run it already.", ("spend",))


def test_the_file_name_follows_repo_question_and_options():
    name = get_file_name(DECISION)
    assert re.fullmatch(r"which-database-[0-9a-f]{10}\.md", name)
    assert name == get_file_name(
        replace(DECISION, question=" which  DATABASE", options=("sqlite.", "postgres"), answer="x")
    )
    assert name != get_file_name(replace(DECISION, repo="web"))
    assert name != get_file_name(replace(DECISION, options=("Postgres",)))


@given(st.text(max_size=300))
def test_the_file_name_is_always_a_short_ascii_slug(question):
    assert re.fullmatch(r"[a-z0-9][a-z0-9-]{0,72}\.md", get_file_name(replace(DECISION, question=question)))
