"""Round trips between Markdown and each of Jira's formats, checked with the mention and signature parsers."""

import json
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from adapters.trackers.jira import provider
from adapters.trackers.jira.from_wiki import parse_wiki
from adapters.trackers.jira.mcp_html import parse_html, to_html
from adapters.trackers.jira.to_adf import to_adf
from adapters.trackers.jira.to_markdown import to_markdown
from adapters.trackers.jira.to_wiki import MAX_MARKUP, to_wiki
from runtime.domain.model.records import Record
from runtime.domain.text import signature
from runtime.domain.text.mentions import find_mentions
from tests.support.fakes.jira import adf
from tests.support.fakes.jira.adf import make_document, make_node
from tests.support.fakes.jira.state import BOT, REVIEWER

BREAK = make_node("hardBreak")
MENTION = make_node("mention", id=BOT, text="@Board Mate")
FRAGMENTS = [
    *("\n", "\n\n", " ", "    ", "> ", "- ", "1. ", "# ", "---", "```", "~~~", "`", "*", "**", "_", "~~", "\\", "|"),
    *("|a|b|\n|-|-|\n", "[", "](http://a.b)", "![", "<", "<blockquote>", "</code>", "<!--", "&lt;", "&#10;", "&#47;"),
    *("word", "/imp", f"@{BOT}", "— 🤖 /other", "https://a.b/c_d"),
    *("{code}", "{noformat}", "{quote}", "{{", "}}", "[~rita]", "@rita", "!a.png!", "h1. ", "bq. ", "-"),
]


def render_markdown(document):
    return to_markdown(json.dumps(document).encode())


def round_trip(text):
    document = to_adf(text)
    assert adf.is_valid(document)
    return render_markdown(document)


def round_trip_wiki(text):
    markup = to_wiki(to_adf(text), {"rita"})
    assert len(markup) <= MAX_MARKUP
    return render_markdown(parse_wiki(markup))


def round_trip_html(text):
    return render_markdown(parse_html(to_html(to_adf(text))))


ROUND_TRIPS = (round_trip, round_trip_wiki, round_trip_html)


def assert_signature_survives(text, round_trip):
    signed = signature.sign_post(text, "auto_imp-2", Record(key="k"), hidden=False, max_length=provider.traits.max_body)
    read = signature.parse_post(round_trip(signed))
    assert (read.handle, read.record) == ("auto_imp-2", Record(key="k"))
    return read.text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# Plan\n\n**Bold**, *slanted*, ~~gone~~, `a_b` and snake_case at https://example.org/a_b.",
        "State: idle\nEstimated Cycle Interval: 14400s",
        "1. Postgres\n2. SQLite\n   on disk\n\n> Quoted\n> twice",
        "````py\n```\n/imp\n````",
        f"@{REVIEWER}, or @{BOT}: which?",
        "| a | b |\n| --- | --- |\n| `x` | y |",
    ],
)
def test_ordinary_text_round_trips(text):
    assert [convert(text) for convert in ROUND_TRIPS] == [text] * 3


@pytest.mark.parametrize(
    "text",
    [
        "> one\n> > two\n> # three",
        "1. one\n   > two\n2. three",
        "- # one\n- - two\n\n  | three |\n  |-|",
        "List<one> <div>two</div> ![three](http://a.b/c.png)",
        "> " * 40 + "one two three",
        "one two three " + "**a** b " * 1900,
    ],
    ids=range(6),
)
def test_unsupported_nesting_loses_no_text(text):
    for convert in ROUND_TRIPS:
        result = assert_signature_survives(text, convert)
        assert all(word in result for word in ("one", "two", "three"))


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join))
@example("</code>\n|a|b|\n|-|-|\n~~~")
def test_any_text_makes_a_valid_document_and_keeps_its_signature(text):
    for convert in ROUND_TRIPS:
        assert_signature_survives(text, convert)


@pytest.mark.parametrize(
    "text", ["> {}", "- > {}", "> - a\n>   {}", "`{}`", "```\n{}\n```", "- a\n\n      {}", "<code>{}</code>"]
)
def test_an_agents_quoted_or_fenced_mention_stays_inactive(text):
    message = f"/imp @{BOT}"
    for result in (convert(text.format(message)) for convert in ROUND_TRIPS):
        assert message in result and find_mentions(result) == find_mentions("")


def test_mentions_and_urls_become_nodes():
    mention, _, link, period = to_adf(f"@{REVIEWER} https://a.b/pull/1.")["content"][0]["content"]
    assert mention == {"type": "mention", "attrs": {"id": REVIEWER}}
    assert (link["marks"][0]["attrs"], period["text"]) == ({"href": "https://a.b/pull/1"}, ".")


def make_table(*content):
    return make_node("table", make_node("tableRow", make_node("tableCell", *content)))


@pytest.mark.parametrize(
    "block",
    [
        make_node("paragraph", "ask", MENTION, "please /auto_imp"),
        make_node("paragraph", "first", BREAK, MENTION, BREAK, "/auto_imp"),
        make_node("paragraph", "<blockquote> `", MENTION, " /auto_imp `"),
        make_node("panel", make_node("paragraph", MENTION, " /auto_imp"), panelType="info"),
        make_node("taskList", make_node("taskItem", MENTION, " /auto_imp", state="TODO", localId="a"), localId="b"),
        make_node("somethingNew", MENTION, " /auto_imp"),
        make_table(make_node("paragraph", MENTION, BREAK, "/auto_imp")),
    ],
)
def test_a_persons_mention_is_detected(block):
    found = find_mentions(render_markdown(make_document(block)))
    assert (found.at, found.slash) == ({BOT}, {"auto_imp"})


@pytest.mark.parametrize(
    "block",
    [
        make_node("blockquote", make_node("paragraph", "a", BREAK, BREAK, MENTION, " /imp")),
        make_node(
            "blockquote", make_node("bulletList", make_node("listItem", make_node("paragraph", "a\n\n/imp ", MENTION)))
        ),
        make_node("codeBlock", "```\n/imp\r````\n/imp", language="a`\n/imp"),
        make_node("paragraph", "a ", {"type": "text", "text": "` /imp `", "marks": [{"type": "code"}]}),
        make_node("expand", make_node("blockquote", make_node("paragraph", MENTION, " /imp")), title="Old"),
        make_table(make_node("blockquote", make_node("paragraph", MENTION)), make_node("codeBlock", "a\n/imp")),
        make_node("paragraph", make_node("date", timestamp="never"), " /imp"),
    ],
)
def test_a_persons_quoted_or_fenced_mention_is_ignored(block):
    text = render_markdown(make_document(block))
    assert "/imp" in text and find_mentions(text) == find_mentions("")


def test_a_quoted_signature_is_ignored():
    signed = signature.sign_post("Mine.", "imp", Record(key="k"), hidden=False, max_length=1000)
    assert not signature.parse_post(
        render_markdown(make_document(make_node("blockquote", *to_adf(signed)["content"])))
    ).handle


def test_nodes_without_a_markdown_form_become_text():
    line = make_node(
        "paragraph", make_node("emoji", shortName=":robot:", text="🤖"), " ", make_node("inlineCard", url="http://a.b")
    )
    picture = make_node("mediaSingle", make_node("media", id="1", type="file", alt="a.png"))
    assert render_markdown(make_document(line, picture)) == "🤖 http://a.b\n\n(attachment: a.png)"
    assert (render_markdown(None), render_markdown("Already *Markdown*")) == ("", "Already *Markdown*")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@Rita, not @Override or `@rita`", "[~Rita], not @Override or {{@rita}}"),
        ("{code} [~rita] !a.png! a|b (x) :)", r"\{code\} \[\~rita\] \!a.png! a\|b \(x) :\)"),
        ("h1. C:\\dir &amp;lt; a_b - c -d-", r"h1&#46; C:&#92;dir &#38;lt; a_b - c \-d\-"),
        ('`{"a":[1]}`', r'{{\{"a":\[1\]\}}}'),
        ("a**b**c *d*", "a{*}b{*}c _d_"),
        ("[x](~admin) [y](https://a.b/c) https://a.b", r"x (\~admin) [y|https://a.b/c] [https://a.b]"),
        ("```python\n{noformat}\n```", "{code:python}\n{noformat}\n{code}"),
        ("```java\n{code}\n```", "{noformat:title=java}\n{code}\n{noformat}"),
        ("```\n{code}\n{noformat}\n```", "{{\\{code\\}}}\n{{\\{noformat\\}}}"),
        ("1. a\n   - b\n2. c", "# a\n#* b\n# c"),
    ],
)
def test_only_formatting_becomes_wiki_markup(text, expected):
    assert to_wiki(to_adf(text), {"rita"}) == expected


@given(st.text("ab \\&#;{}[]|!*_-+^~?:().@D1h", min_size=1, max_size=20).map(str.strip).filter(bool), st.booleans())
def test_any_text_and_code_span_round_trip_through_wiki_markup(text, is_code):
    marks = [{"type": "code"}] if is_code else []
    document = make_document(make_node("paragraph", {"type": "text", "text": text, "marks": marks}))
    assert render_markdown(parse_wiki(to_wiki(document, ()))) == render_markdown(document)


def test_a_post_whose_escapes_exceed_the_limit_becomes_a_code_block():
    assert "\\|" * 1000 in assert_signature_survives("\\\\|" * 5000, round_trip_wiki)


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("h2. Steps\r\n # One\r\n # *Two* and {{{}a_b{}}}", "## Steps\n\n1. One\n2. **Two** and `a_b`"),
        (
            "See [the log|https://a.b/c_d], !shot.png|thumbnail!",
            "See [the log](<https://a.b/c_d>), (attachment: shot.png)",
        ),
        ("Run {code:language=sh|title=x}make -j{code} twice", "Run\n\n```sh\nmake -j\n```\n\ntwice"),
        ("{panel:title=Note|bgColor=red}{color:red}Stop{color}{panel}", "Note\n\nStop"),
        ("||a||b||\n|[x|https://a.b]|y|", "| a | b |\n| --- | --- |\n| [x](<https://a.b>) | y |"),
        ("It returns {} for --all, well-known or -v", "It returns {} for --all, well-known or -v"),
    ],
)
def test_a_persons_wiki_markup_becomes_markdown(markup, expected):
    assert render_markdown(parse_wiki(markup)) == expected


@pytest.mark.parametrize(
    ("markup", "is_active"),
    [
        *(
            (markup, True)
            for markup in ("ask%s", "* %s", "{quote}a{quote} %s", "bq. a\n%s", "{panel}%s{panel}", "|%s|")
        ),
        *(
            (markup, False)
            for markup in ("{quote}a\n\n%s{quote}", "bq. %s", "{{%s}}", "a {code}\n%s", "* {noformat}%s{noformat}")
        ),
    ],
)
def test_a_mention_in_wiki_markup_counts_outside_quotes_and_code(markup, is_active):
    found = find_mentions(render_markdown(parse_wiki(markup % "[~Board.Mate] /auto_imp")))
    assert (found.at, found.slash) == (({"board.mate"}, {"auto_imp"}) if is_active else (set(), set()))


@pytest.mark.parametrize("unit", ["{{a", "[a", "!a.", "*a ", "{panel:", "|[", "{code:"])
def test_unclosed_wiki_markup_is_parsed_in_linear_time(unit):
    started_at = time.process_time()
    assert parse_wiki(unit * (MAX_MARKUP // len(unit)))["content"]
    assert time.process_time() - started_at < 2


def test_rovos_html_becomes_markdown():
    html = (
        f'<div data-type="panel-info">\n<p><span data-type="mention" data-user-id="{BOT}">@Board Mate</span> see '
        '<a href="https://a.b" data-card-appearance="inline"></a> <span data-type="status">NOW</span></p>\n</div>\n'
        '<figure><div data-type="media" data-id="1" data-alt="a.png"></div></figure>'
        '<ul data-type="task-list">\n<li data-type="task-item"><input type="checkbox">a &lt; <b>b</b></li></ul>'
    )
    expected = f"@{BOT} see https://a.b NOW\n\n(attachment: a.png)\n\n- a < **b**"
    assert render_markdown(parse_html(html)).replace("\\<", "<") == expected
