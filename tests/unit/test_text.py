import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from runtime.domain.text.formatting import (
    clean_text,
    compute_problem_signature,
    format_code_block,
    mask_secrets,
    truncate_text,
    truncate_to_line,
)
from tests.support.markdown import PATHOLOGICAL_FRAGMENTS, markdown_texts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffa\r\nb\rc", "a\nb\nc"),
        ("a <!-- x --> b", "a  b"),
        ("a <!-- x\ny --> b", "a  b"),
        ("<!--\nx\n\ny\n-->\nb", "\nb"),
        ("a\n\n<!-- never closed\n\nx", "a\n\n"),
        ("a <!--> b", "a  b"),
        ("> a <!-- x -->", "> a "),
        ("` a <!-- x -->", "` a "),
        ("\\`<!-- x -->\\`", "\\`\\`"),
        ("`a\n\n<!-- x -->`", "`a\n\n`"),
        ("<div>\n`<!-- x -->`\n</div>", "<div>\n``\n</div>"),
        ('a <b title="`"> <!-- x --> `', 'a <b title="`">  `'),
        ("a|b|c\n-|-|-\n`|<!-- x -->|`", "a|b|c\n-|-|-\n`||`"),
        ("a\n\u200b```\n<!-- x -->\n\u200b```", "a\n```\n\n```"),
        ("a <!<!-- -->-- x --> b", "a  b"),
        ("[//]: # (x)\na", "a"),
        ("a\n\n[x]: <> 'y\nz'\nb", "a\n\nb"),
        ("> [//]: # (x)\n> a", "> \n> a"),
        ("[a]\n\n[a]: /one\n[a]: /two", "[a]\n\n[a]: /one\n"),
        ("`[a]` [a](/b)\n\n[a]: /one", "`[a]` [a](/b)\n\n"),
        ("a\u200b\u202e\u2066b\x00\x7f\ud800\U000e0041\xad", "ab"),
        ("a\u200db\ufe0f", "ab"),
        ("😀\ufe0f\ufe01\U000e0100\U000e0101", "😀\ufe0f"),
        ("🏴\U000e0068\U000e0069\U000e007f", "🏴"),
        ("a\u2028b", "a b"),
        ("\x1b[31mred\x1b[0m", "red"),
    ],
)
def test_clean_text_removes_hidden_content(text, expected):
    assert clean_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "plain\ttext\n\n",
        "`<!-- x -->` and `` ` <!-- y --> ``",
        "```html\n<!-- x -->\n[a]: b\n```",
        "- a\n\n  ~~~\n  <!-- x -->\n  ~~~",
        "    <!-- x -->",
        "a|b\n-|-\n`<!-- x -->`|c",
        "a \\<!-- x -->",
        "a <!-- is how a comment starts",
        "[text][A  b]\n\n[a b]: https://example.org",
        "a[^1]\n\n[^1]: note",
        "👩\u200d👩\u200d👧 🏳\ufe0f\u200d🌈 👩🏽\u200d⚕\ufe0f 1\ufe0f\u20e3 ❤\ufe0f",
        "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
        "می\u200cخواهم क्\u200dष 葛\U000e0100",
    ],
)
def test_clean_text_keeps_visible_content(text):
    assert clean_text(text) == text


@given(markdown_texts | st.text(st.characters()))
def test_clean_text_is_idempotent_and_leaves_no_html_comment(text):
    cleaned = clean_text(text)
    assert clean_text(cleaned) == cleaned
    assert "<!--" not in MarkdownIt().enable("table").render(cleaned)
    assert "\r" not in cleaned


@pytest.mark.parametrize("fragment", PATHOLOGICAL_FRAGMENTS)
def test_clean_text_handles_large_pathological_input(fragment):
    assert "secret" not in clean_text("<!-- secret -->\n\n" + fragment * (200_000 // len(fragment)))


def test_plain_text_does_not_load_the_parser():
    program = """
import sys
from runtime.domain.model.records import Record
from runtime.domain.text import mentions, signature
post = signature.sign_post("Done, /imp.", "doc", Record(key="k"), hidden=True, max_length=999)
assert mentions.find_mentions(signature.parse_post(post).text).slash == {"imp"}
print("markdown_it" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_truncate_text_keeps_both_ends_and_links_to_the_full_text():
    truncated = truncate_text("a" * 1000 + "z" * 1000, 148, "https://example.org/1")
    assert (
        truncated
        == "a" * 50 + "\n\n[… 1,925 characters left out; the whole text: https://example.org/1 ]\n\n" + "z" * 25
    )


@given(st.text(max_size=300), st.integers(0, 300), st.text(max_size=50))
def test_truncate_text_respects_the_limit(text, limit, pointer):
    truncated = truncate_text(text, limit, pointer)
    assert truncated == text if len(text) <= limit else len(truncated) <= limit


@pytest.mark.parametrize(("text", "size", "line"), [(" a\r\n\tb ", 9, "a b"), ("ééé", 6, "ééé"), ("éééé", 6, "é…")])
def test_truncate_to_line(text, size, line):
    assert truncate_to_line(text, size) == line


@given(st.text(st.characters()), st.integers(0, 40))
def test_truncate_to_line_respects_the_size(text, size):
    line = truncate_to_line(text, size)
    assert len(line.encode()) <= size
    assert len(line.splitlines()) <= 1


@given(markdown_texts)
def test_text_cannot_close_its_code_block(text):
    tokens = MarkdownIt().parse(clean_text(format_code_block(text) + "\n\nafter"))
    assert [token.type for token in tokens] == ["fence", "paragraph_open", "inline", "paragraph_close"]


@pytest.mark.parametrize(
    ("text", "secrets", "masked"),
    [
        ("a tok b tok", ["tok\n", ""], "a *** b ***"),
        ("token-long", ["token", "token-long"], "***"),
        ("abcdef", ["abcd", "cdef"], "***"),
        ('u:p%40%22s@host {"k": "p@\\"s"}', ['p@"s'], 'u:***@host {"k": "***"}'),
    ],
)
def test_mask_secrets(text, secrets, masked):
    assert mask_secrets(text, secrets) == masked


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("exit 1 after 3.5s", "Exit 137 after 120ms"),
        ("no file '/tmp/a/x.py', sorry", "no file 'src/other.rs', sorry"),
        ("bad object deadbeef", "bad object 3f2a91c"),
        ("run 123e4567-e89b-12d3-a456-426614174000 died", "run aaaaaaaa-bbbb-4ccc-addd-eeeeeeeeeeee died"),
        ("at 2025-01-02T03:04:05Z: down", "at Tue, 14 Oct 2025 9:00 PM: down"),
        ("request req_AbCdEf failed", "request req_01Xy failed"),
    ],
)
def test_the_same_problem_has_one_signature(first, second):
    assert compute_problem_signature("agent", first) == compute_problem_signature("agent", second)


def test_different_problems_have_different_signatures():
    problems = [("agent", "timed out"), ("verify", "timed out"), ("agent", "test_a failed"), ("agent", "test_b failed")]
    assert len({compute_problem_signature(*problem) for problem in problems}) == 4
