import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.domain.text.formatting import format_code_block
from runtime.domain.text.mentions import Mentions, find_mentions
from tests.support.markdown import PATHOLOGICAL_FRAGMENTS, markdown_texts


@pytest.mark.parametrize("sigil", "/@")
@pytest.mark.parametrize(
    "template",
    [
        *("{}", "{}, go", "({})", "**{}**", "_{}_", "{}.", "{}: go", "{}?", "{}'s turn", "{}...go", "# {}", "- {}"),
        *("> a\n\n{}", "a\r\n{}", "`a` {}", "[{}](/a)", "a|b\n-|-\nc|{}", "<code>a</code> {}", "a<br>{}", "\ufeff{}"),
    ],
)
def test_mention_is_found(template, sigil):
    mentions = find_mentions(template.format(f"{sigil}Imp"))
    assert (mentions.slash, mentions.at) == (({"imp"}, set()) if sigil == "/" else (set(), {"imp"}))


@pytest.mark.parametrize("sigil", "/@")
@pytest.mark.parametrize(
    "template",
    [
        *("{}-2", "src{}", "{}/x", "{}.py", "a{}.org", "{}s", "{}_x", ".{}", "~{}", "**src**{}", "`src`{}", "\\{}"),
        *("> {}", "> a\n{}", "- > {}", "`{}`", "```\n{}", "    {}", "<!-- {} -->", "a <!-- {} -->", "<div>\n{}"),
        *("a <code>{}</code>", "<blockquote>\n\n{}\n\n</blockquote>", "[a]({})", "![{}](a)", "[a]: {}", "~~{}~~"),
        *("https://a.org/?q=({})", "<https://a.org/,{}>", 'a <a href="{}">b</a>'),
    ],
)
def test_mention_is_ignored(template, sigil):
    mentions = find_mentions(template.format(f"{sigil}imp"))
    assert "imp" not in mentions.slash | mentions.at


def test_account_names():
    assert find_mentions("@a.b, @c_d @e-f. @557058:f5-81: @g\\_h").at == {"a.b", "c_d", "e-f", "557058:f5-81", "g_h"}


@given(markdown_texts)
def test_quotes_and_code_blocks_contain_no_mentions(text):
    assert find_mentions(format_code_block(text)) == Mentions()
    assert find_mentions("".join(f"> {line}\n" for line in text.splitlines())) == Mentions()


@given(st.lists(st.sampled_from(["/a", "@b", "c", " ", "\n", ".", "-", "(", ")", ":", "# ", "1. ", "!"])).map("".join))
def test_the_fast_path_for_plain_text_agrees_with_the_parser(text):
    assert find_mentions(text) == find_mentions(f"{text}\n\n`code`")


def test_a_long_paragraph_keeps_its_code_span_and_its_last_mention():
    assert find_mentions("`" + "x /doc " * 2000 + "` " + "*word* /a " * 50_000 + "/imp").slash == {"a", "imp"}


@pytest.mark.parametrize("fragment", PATHOLOGICAL_FRAGMENTS)
def test_find_mentions_handles_large_pathological_input(fragment):
    assert "doc" not in find_mentions("> /doc\n\n" + fragment * (100_000 // len(fragment)) + " /imp").slash
