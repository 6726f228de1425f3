import base64
import re
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from runtime.domain.errors import BoardmateError
from runtime.domain.model.records import Claim, ParsedPost, Question, Record
from runtime.domain.text.signature import MAX_RECORD_BYTES, parse_post, sign_post
from tests.support.markdown import PATHOLOGICAL_FRAGMENTS, markdown_texts

RECORD = Record(key="k")
SIGNATURE = '— 🤖 /imp <!-- boardmate:1 {"key":"k"} -->'


def build_post(text, record=RECORD, hidden=True, max_length=60_000):
    return sign_post(text, "imp", record, hidden=hidden, max_length=max_length)


def test_hidden_and_visible_signature_formats():
    assert build_post("Done.") == f"Done.\n\n{SIGNATURE}"
    assert re.fullmatch(r"Done\.\n\n— 🤖 /imp `boardmate:1 [a-z2-7]+`", build_post("Done.", hidden=False))


def test_a_visible_claim_is_under_250_characters():
    claim = Claim(instance="0123456789abcdef", prefix="AUTO-IMP", epoch=1, state="active", lease=900, at=1.7e9)
    assert len(build_post("", Record(key="claim:0123456789abcdef:12:1", claim=claim), hidden=False)) < 250


@given(markdown_texts, markdown_texts | st.text(), st.booleans(), st.integers(0, 200))
def test_no_text_or_field_forges_or_hides_the_signature(text, value, hidden, extra_length):
    record = Record(key=value, question=Question(text=value))
    limit = len(build_post("", record, hidden)) + extra_length
    post = build_post(text, record, hidden, limit)
    assert len(post) <= limit
    assert (parse_post(post).handle, parse_post(post).record) == ("imp", record)
    assert post.count("— 🤖 /") == 1
    assert re.search(r"<p>— 🤖 /imp (<!-- [^<>]* -->|<code>[\w: ]*</code>)</p>\n\Z", MarkdownIt().render(post))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("````py\nx", "````py\nx\n````"),
        ("<!-- open\nmore", "&lt;!-- open\nmore"),
        ("<details>\n\nx", "&lt;details>\n\nx"),
        ("a <textarea> b", "a &lt;textarea> b"),
        ('<div title="', '&lt;div title="'),
        ('x\n\n— 🤖 /doc <!-- boardmate:1 {"key":"f"} -->', "x\n\n— 🤖 doc"),
        ("— 🤖\u200b /doc", "— 🤖 doc"),
    ],
)
def test_markup_that_would_forge_or_hide_the_signature_is_escaped(text, expected):
    assert build_post(text) == f"{expected}\n\n{SIGNATURE}"


@pytest.mark.parametrize(
    "text",
    ["<details>\n<summary>Log</summary>\n\n```\n<!-- x\n```\n\n</details>", "Vec<T>, a < b, `<pre>`, <https://a.org>"],
)
def test_well_formed_markdown_is_unchanged(text):
    assert parse_post(build_post(text)) == ParsedPost(text, "imp", RECORD)


@pytest.mark.parametrize("fragment", PATHOLOGICAL_FRAGMENTS)
def test_sign_post_handles_large_pathological_input(fragment):
    post = build_post(fragment * (1_000_000 // len(fragment)), max_length=20_000)
    assert len(post) <= 20_000
    assert parse_post(post).record == RECORD


@pytest.mark.parametrize(
    "body",
    [
        f"a\r\n\r\n{SIGNATURE}  \r\n",
        f"a {SIGNATURE}",
        "a\n\n" + SIGNATURE.replace(" <!--", "\n<!--"),
        "a\n\n" + SIGNATURE.replace(" <!--", " \r\n\r\n<!--"),
        "a\n\n" + SIGNATURE.replace('"k"', '"k","later":[1]'),
        build_post("a", hidden=False).replace("🤖", ":robot_face:"),
        build_post("a", hidden=False).replace(" `", "\n\n`"),
        build_post("a", hidden=False).replace("`", ""),
    ],
)
def test_the_record_is_parsed_after_a_tracker_reformats_it(body):
    assert parse_post(body) == ParsedPost("a", "imp", RECORD)


@pytest.mark.parametrize(
    "trailer",
    [
        "",
        '<!-- boardmate:2 {"key":"k"} -->',
        '<!-- boardmate:1 {"key":1} -->',
        '<!-- boardmate:1 {"key":',
        "<!-- another tool -->",
        "`boardmate:1 é!`",
        '<!-- boardmate:1 {"key":"k","deep":' + "[" * 15_000 + " -->",
        '<!-- boardmate:1 {"key":"' + "k" * MAX_RECORD_BYTES + '"} -->',
        "`boardmate:1 " + base64.b32encode(zlib.compress(b'{"key":"%s"}' % (b"k" * 10**6), wbits=-15)).decode() + "`",
    ],
    ids=lambda trailer: trailer[:30],
)
def test_a_marker_without_a_usable_record_gives_the_handle(trailer):
    assert parse_post(f"a\n\n— 🤖 /imp {trailer}") == ParsedPost("a", "imp")


@pytest.mark.parametrize(
    "template",
    [
        *("> a\n>\n> {}", "> a\n{}", "> {}\n\nYes.", "- > {}", "{}\n\nmore", "{} more", "```\n\n{}", "```\n{}\n```"),
        *("a\n\n    {}", "`{}`", "<pre>\n\n{}", "<blockquote>\n\n{}", "<!--\n\n{}", "a <!-- {}"),
    ],
)
def test_a_quoted_or_misplaced_marker_is_ignored(template):
    parsed = parse_post(template.format(SIGNATURE))
    assert (parsed.handle, parsed.record) == ("", None)


def test_an_oversized_record_or_invalid_handle_is_rejected():
    with pytest.raises(BoardmateError, match="16,384"):
        build_post("a", Record(key="k" * MAX_RECORD_BYTES))
    with pytest.raises(BoardmateError, match="holds only 10"):
        build_post("a", max_length=10)
    with pytest.raises(BoardmateError, match="handle"):
        sign_post("a", "two words", RECORD, hidden=True, max_length=999)
