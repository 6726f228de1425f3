"""The text rules of the fleet's own pull requests and commits."""

import pytest

from runtime.agent.prompts import Prompts
from runtime.domain.model.records import Record
from runtime.domain.ports.workspace import PullTemplate
from runtime.domain.rules.base_branches import list_named_branches
from runtime.domain.rules.pull_conventions import compute_text_digest, is_unedited
from runtime.domain.text.pull_description import PullDescription, format_description, parse_description
from runtime.domain.text.signature import sign_post
from runtime.execution.workspace.attribution import add_sign_off


@pytest.mark.parametrize(
    "description",
    [
        "Base branch: release/1.2",
        "It crashes.\r\nbase branch:release/1.2.\r\nThanks",
        "**Base branch:** `release/1.2`",
        "**Target branch**: **release/1.2**",
        "- Base-branch: origin/release/1.2 (a backport)",
        "base_branch = “release/1.2” please",
        "Base\xa0branch：\xa0refs/heads/release/1.2",
        "Base branch: [release/1.2](https://example.org/tree/release/1.2)",
        "### Base branch\n\nrelease/1.2\n\n### Notes\n\nNone",
        "Base branch:\r\nrelease/1.2\r\nThanks",
        "**Base branch**\n\n`release/1.2`",
        "Base branch:\n- release/1.2",
        "### Base branch\n\n```text\nrelease/1.2\n```\n\nSome notes",
        "Base branch: release/1.2\n\n> Base branch: old",
    ],
)
def test_a_description_names_its_base_branch(description):
    assert list_named_branches(None, description) == ["release/1.2"]


@pytest.mark.parametrize(
    "description",
    [
        "The base branch: what is it?",
        "> Base branch: old",
        "```\nBase branch: old\n```",
        "### Base branch\n\n_No response_\n\n### Notes\n\nold",
        "### Base branch\n\n### Notes\n\nold",
        "Base branch: N/A",
        "Base branch:\nVersion: 1.2",
        "**Base branch:**\n\n**Steps**\n\nold",
        "Base branch:\n\n## Steps",
        "Branch: old",
    ],
)
def test_other_text_names_no_base_branch(description):
    assert list_named_branches(None, description) == []


def test_the_trackers_field_and_the_description_both_count():
    assert list_named_branches("refs/heads/a_b_", "Base branch: a_b_") == ["a_b_"]
    assert list_named_branches("refs/tags/v1", "Base branch: dev") == ["refs/tags/v1", "dev"]


@pytest.mark.parametrize("is_resolved", [True, False])
@pytest.mark.parametrize("text", ["", "For you.\n\n- one\n- two", "- a list first"])
@pytest.mark.parametrize(("assumptions", "urls"), [((), ()), (("Cents", "UTC"), ("https://a/1#c(2)", "memory:3"))])
def test_a_description_is_read_back_as_it_was_written(is_resolved, text, assumptions, urls):
    description = PullDescription(text=text, assumptions=assumptions, update_urls=urls)
    assert parse_description(format_description(description, "#12", is_resolved=is_resolved)) == description


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("fix: totals", "fix: totals\n\nSigned-off-by: A <a>\n"),
        ("Title\n\nRefs: 1\n", "Title\n\nRefs: 1\nSigned-off-by: A <a>\n"),
        ("Title\n\nSigned-off-by: A <a>\nRefs: 1\n", "Title\n\nSigned-off-by: A <a>\nRefs: 1\n"),
    ],
)
def test_a_sign_off_joins_the_trailers_once(message, expected):
    assert add_sign_off(message, "A <a>") == expected


def test_the_prompt_quotes_the_template_or_names_it():
    def render_form(template):
        return Prompts().render_template("pull_form", template=template, is_open=False)

    assert "```\n## Why {{ x }}\n<!-- Be brief -->\n```" in render_form(
        PullTemplate("a.md", "## Why {{ x }}\n<!-- Be brief -->")
    )
    assert "each field's label" in render_form(PullTemplate("a.YML", "body: []"))
    assert "Read it in `a.md`" in render_form(PullTemplate("a.md", None))
    assert not render_form(None).strip()


@pytest.mark.parametrize("addition", ["A note.", "<!-- ticket: ABC-1 -->", "[spec]: https://example.org"])
@pytest.mark.parametrize("index", range(4))
def test_any_addition_to_a_description_is_an_edit(addition, index):
    text = "For #1.\n\nDone."
    body = sign_post(text, "imp", Record(key="k", text_digest=compute_text_digest(text)), hidden=True, max_length=999)
    assert is_unedited(body) and is_unedited(body.replace("\n", "\r\n"))
    paragraphs = body.split("\n\n")
    paragraphs.insert(index, addition)
    assert not is_unedited("\n\n".join(paragraphs))
