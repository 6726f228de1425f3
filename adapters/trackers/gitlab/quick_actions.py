"""Keeps posted text from running as a quick action, such as `/close` or `/merge`.

GitLab deletes every carriage return, and then executes each source line of a top-level paragraph that starts with `/`
and a command's name. The guard knows no names: it writes such a `/` as `&#47;`, which Markdown renders as `/`. A
`&#47;` that the text already has there gains a leading zero, so `unescape_quick_actions` restores any text exactly.

Code fences, where an entity would show, are left unchanged if every Markdown parser must read them as fences.
"""

import re
from collections.abc import Callable, Sequence

_SLASH = re.compile(r"(?P<indent>\s*+)(?P<slash>/|&#0*47;)(?![^\s/]*+/)")
"""A first word with a second `/` is a path, and cannot be a command's name."""
_FENCE = re.compile(r"(?P<indent> {0,3})(?P<marker>`{3,}+|~{3,}+)(?P<info>.*)")
_HTML_START = re.compile(r" {0,3}<")
_RAW_HTML_START = re.compile(r" {0,3}<(?!!--.*-->)(?:[!?]|script|pre|style|textarea)", re.IGNORECASE)
"""Starts an HTML block that a blank line does not end."""


def escape_quick_actions(text: str) -> str:
    """Return `text` in a form that renders the same and contains no quick action. Apply it to all posted Markdown."""
    return _replace_slashes(text, lambda slash: "&#47;" if slash == "/" else slash.replace("#", "#0"))


def unescape_quick_actions(text: str) -> str:
    """Reverse `escape_quick_actions`. Apply it to all Markdown that is read."""
    if "47;" not in text:
        return text
    return _replace_slashes(text, lambda slash: "/" if slash == "&#47;" else slash.replace("#0", "#"))


def _replace_slashes(text: str, convert_slash: Callable[[str], str]) -> str:
    lines = text.split("\n")
    fenced_indexes = _find_fenced_lines(text.replace("\r", "").split("\n"))
    # Indentation disables a command, except on the first line, where a server that strips the text removes it.
    first_index = next((index for index, line in enumerate(lines) if line.strip()), 0)
    for index, line in enumerate(lines):
        match = None if index in fenced_indexes else _SLASH.match(line)
        if match and (index == first_index or not match["indent"].strip("\r")):
            lines[index] = match["indent"] + convert_slash(match["slash"]) + line[match.end() :]
    return "\n".join(lines)


def _find_fenced_lines(lines: Sequence[str]) -> set[int]:
    """Return the indexes of the `lines` that are certainly fenced code. The scan ends at the first ambiguous line."""
    indexes: set[int] = set()
    index, may_be_html = 0, False
    while index < len(lines):
        line = lines[index]
        if opener := _FENCE.match(line):
            end_index = None if may_be_html else _find_fence_end(lines, index, opener)
            if end_index is None:
                break
            indexes.update(range(index + 1, end_index))
            index = end_index
        elif ">>>" in line or line.startswith("\ufeff") or _RAW_HTML_START.match(line):
            break  # `>>>` opens a quote whose closing `>>>` also ends a fence inside it
        else:
            may_be_html = bool(line.strip(" \t")) and (may_be_html or bool(_HTML_START.match(line)))
        index += 1
    return indexes


def _find_fence_end(lines: Sequence[str], start_index: int, opener: re.Match[str]) -> int | None:
    """Return the index of the line that closes `opener`, or None if there is none or parsers may disagree.

    An indented fence may belong to a list item, which any line with less indentation would end.
    """
    if re.search(r"[`~\0]", opener["info"]):
        return None
    for index in range(start_index + 1, len(lines)):
        line = lines[index]
        if line.strip(" \t") and not line.startswith(opener["indent"]):
            return None
        closer = _FENCE.match(line)
        if closer and closer["marker"].startswith(opener["marker"]) and not closer["info"].strip(" \t"):
            return index
    return None
