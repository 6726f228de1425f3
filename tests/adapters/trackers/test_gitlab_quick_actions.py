"""No posted text runs as a GitLab quick action, and the guard changes neither its rendering nor what is read back."""

import random

import pytest

from adapters.trackers.gitlab.quick_actions import escape_quick_actions, unescape_quick_actions
from runtime.domain.model.records import Record
from runtime.domain.text.mentions import find_mentions
from runtime.domain.text.signature import parse_post, sign_post
from tests.support.fakes.gitlab.quick_actions import COMMANDS, MARKDOWN, extract_commands

LINES = (
    *("/close", "/MERGE", "/label ~a", "/shrug so", "/future x", "/cl\rose", "&#47;close", "&#047;close", "/usr/bin"),
    *("```", "```", "````", "~~~", "```sh", "``` `", "~~~ ~", "`", "``\r`", "", "", "", "text", "a|b", "-|-", "==="),
    *("<div>", "</div>", "<pre>", "</pre>", "<!--", "-->", "<!-- c -->", "<b>", "<?", ">>>", "[a]: b", "[^a]: b", "$$"),
)
PREFIXES = (*[""] * 14, " ", "  ", "   ", "    ", "\t", "\r", "> ", "- ", "1. ", ": ", "\ufeff")


def generate_text(generator):
    lines = [generator.choice(PREFIXES) + generator.choice(LINES) for _ in range(generator.randint(1, 12))]
    return generator.choice(("\n", "\n", "\r\n")).join(lines)


@pytest.mark.parametrize(
    "text",
    [
        "/close",
        "Done.\n/MeRgE\nBye.",
        "Done.\r\n\r\n/approve\r\n",
        "a\n\r/close",
        "/shrug it works",
        "<!-- note -->\n\n/label ~bug",
        "- item\n\n/close",
        "> quote\n\n/close",
        "```\ncode\n```\n/close",
        "<div>\n```\n\n/close\n```",
        "- a\n  ```\n/close\n  ```",
        ">>>\n```\n>>>\n/close\n```",
    ],
)
def test_a_command_is_disabled_and_renders_the_same(text):
    escaped = escape_quick_actions(text)
    assert extract_commands(text)[1]
    assert extract_commands(escaped) == (escaped.replace("\r", "").rstrip(), [])
    assert MARKDOWN.render(escaped) == MARKDOWN.render(text)
    assert unescape_quick_actions(escaped) == text


@pytest.mark.parametrize(
    "text",
    [
        "```\n/close\n&#47;close\n```",
        "````md\n```\n/close\n```\n````\n~~~\n/merge\n~~~",
        "<details>\n<summary>Log</summary>\n\n```\n/close\n```\n\n</details>",
        "1. Run:\n   ```\n   /close\n   ```\n\n```pycon\n>>> 1\n/close\n```",
        "/usr/bin/env is a path, and /close is inside a line.\n\n    /close\n\n> /close\n- /close",
    ],
)
def test_code_and_paths_are_unchanged(text):
    assert escape_quick_actions(text) == unescape_quick_actions(text) == text


def test_an_indented_first_line_is_safe_on_a_server_that_strips_text():
    assert extract_commands(escape_quick_actions("\n  /close").strip())[1] == []


def test_a_handle_that_is_a_command_reaches_its_agent():
    post = sign_post("/merge please look", "close", Record(key="k"), hidden=True, max_length=1000)
    stored, commands = extract_commands(escape_quick_actions(post))
    assert (unescape_quick_actions(stored), commands) == (post, [])
    assert find_mentions(parse_post(unescape_quick_actions(stored)).text).slash == {"merge"}


def test_generated_texts_run_nothing_and_round_trip():
    generator, names, unsafe_count = random.Random(1), (*COMMANDS, "future"), 0
    for _ in range(2000):
        text = generate_text(generator)
        escaped = escape_quick_actions(text)
        unsafe_count += bool(extract_commands(text, names)[1])
        assert extract_commands(escaped, names)[1] == [], text
        assert unescape_quick_actions(escaped) == text
    assert unsafe_count > 300
