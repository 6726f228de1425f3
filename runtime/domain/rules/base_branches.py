"""The base branch that an item names: in the tracker's own field, or in a line of its description."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from runtime.domain.text.formatting import normalize_newlines, normalize_spaces, parse_blocks, truncate_to_line

_LABEL = r"[\s*_]*(?:base|target)[ _-]?branch[\s*_]*"
_LINE = re.compile(rf"{_LABEL}[:：=](?:[*_]+(?=\s))?(?P<value>.*)", re.IGNORECASE)
_HEADING = re.compile(rf"{_LABEL}:?[\s*_]*", re.IGNORECASE)
_QUOTED = re.compile(r"""(?:\*\*)?[`"'“‘](?P<name>[^`"'”’]+)[`"'”’].*""")
_LINK = re.compile(r"\[(?P<name>[^\]]+)\]\(.*")
_REMARK = re.compile(r"\s+[(\-–—].*")
_NAME = re.compile(r"[`\"']?\w[\w./+-]{0,200}[`\"']?")
_PREFIX = re.compile(r"\A(?:refs/heads/|(?:refs/remotes/)?origin/)")
_PLACEHOLDERS = ("", "_no response_", "n/a", "none", "default", "-")
"""What an issue form or its author leaves in a field that does not apply."""


class _Line(NamedTuple):
    text: str
    kind: Literal["text", "heading", "code"]


def list_named_branches(field: str | None, description: str) -> list[str]:
    """Return the distinct names in `field` and `description`. They need not be valid, and need not exist."""
    names = [field or "", *(_parse_value(value) for value in _iterate_values(description))]
    return list(dict.fromkeys(_PREFIX.sub("", name) for name in names if name))


def describe_refusal(names: list[str], fleet_prefix: str) -> str | None:
    """Return why `names` select no base branch, whichever branches exist."""
    if len(names) > 1:
        listed = " and ".join(map(_format_name, names[:5]))
        return f"the item names more than one base branch: {listed}. Leave one of them."
    if names and names[0].startswith(fleet_prefix):
        return describe_fleet_branch(names[0], "the item names")
    return None


def describe_fleet_branch(name: str, subject: str) -> str:
    """`subject` starts the sentence, and ends in its verb."""
    return (
        f"{subject} {_format_name(name)} as its base branch. An agent's branch cannot be one, because "
        "set-up runs the base branch's code. Name another, or wait until that branch is merged."
    )


def describe_missing_branch(name: str) -> str:
    return (
        f"the item names {_format_name(name)} as its base branch, and the repository has no branch of that name. "
        "Create the branch, or correct the name on the item."
    )


def _format_name(name: str) -> str:
    return f"`{truncate_to_line(name, 200).replace('`', chr(39))}`"


def _iterate_values(description: str) -> Iterator[str]:
    """Yield the text after each label, and the line under each label that stands alone."""
    if "branch" not in description.lower():
        return
    for line, following in pairwise([*_iterate_lines(description), _Line("", "heading")]):
        if line.kind == "code":
            continue
        if not _HEADING.fullmatch(line.text[:100]):
            if match := _LINE.match(line.text[:500]):
                yield match["value"]
        # Outside a heading, the label may be a template's empty field, with unrelated text under it.
        elif following.kind != "heading" and (line.kind == "heading" or _NAME.fullmatch(following.text.strip())):
            yield following.text


def _iterate_lines(description: str) -> Iterator[_Line]:
    """Yield the lines outside quotes. Of a fenced code block, only the first is yielded."""
    quote_depth, tokens = 0, parse_blocks(normalize_spaces(normalize_newlines(description))) or []
    for index, token in enumerate(tokens):
        quote_depth += token.nesting if token.tag == "blockquote" else 0
        if token.type == "fence" and not quote_depth:
            yield _Line(token.content.partition("\n")[0], "code")
        elif token.type == "inline" and not quote_depth:
            is_heading = tokens[index - 1].type == "heading_open"
            yield from (_Line(text, "heading" if is_heading else "text") for text in token.content.split("\n"))


def _parse_value(value: str) -> str:
    value = value[:500].strip()
    if link := _LINK.fullmatch(value):
        value = link["name"]
    if quoted := _QUOTED.fullmatch(value):
        return quoted["name"].strip()
    value = _REMARK.sub("", value).rstrip(".,;\\ ").strip("*")
    return "" if value.lower() in _PLACEHOLDERS else value
