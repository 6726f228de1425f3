"""Extracts quick actions as GitLab does. It shares no code with the adapter's guard."""

import re

from markdown_it import MarkdownIt

COMMANDS = (
    *("approve", "assign", "assign_reviewer", "close", "confidential", "draft", "label", "lock", "merge", "move"),
    *("open", "ready", "rebase", "reopen", "request_review", "title", "unapprove", "unassign", "unlabel"),
)
SUBSTITUTIONS = {"shrug": "¯\\＿(ツ)＿/¯", "tableflip": "(╯°□°)╯︵ ┻━┻"}
_QUOTE_FENCE = re.compile(r"(>{3,})[ \t]*")


def _parse_multiline_quote(state, start_line, end_line, silent):
    """Skip a `>>>` quote. It ends at the next such line, also one inside a code fence."""

    def get_marker(line):
        text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]
        match = None if state.is_code_block(line) else _QUOTE_FENCE.fullmatch(text)
        return match[1] if match else ""

    if not (marker := get_marker(start_line)):
        return False
    if not silent:
        line = start_line + 1
        while line < end_line and (state.isEmpty(line) or state.sCount[line] >= state.blkIndent):
            line += 1
            if get_marker(line - 1).startswith(marker):
                break
        state.line = line
    return True


MARKDOWN = MarkdownIt("commonmark").enable("table")
MARKDOWN.block.ruler.before(
    "blockquote", "multiline_quote", _parse_multiline_quote, {"alt": ["paragraph", "reference", "blockquote", "list"]}
)


def extract_commands(text, names=COMMANDS, substitutions=SUBSTITUTIONS):
    """Return the text that GitLab stores for `text`, and the commands that it runs, as `(name, argument)`."""
    text = text.replace("\r", "")
    if not re.search("^/", text, re.MULTILINE):
        return text.rstrip(" \t\n\v\f\0"), []
    pattern = re.compile(
        r"`[\s\S]+?`|^<[^>]+?>\n[\s\S]+?\n</[^>]+?>$"
        rf"|^/(?P<name>{'|'.join(map(re.escape, (*names, *substitutions)))})(?: (?P<argument>.*))?(?P<end>\s*\n|$)",
        re.MULTILINE | re.IGNORECASE,
    )
    commands = []

    def run_command(match):
        if not match["name"]:
            return match[0]
        name, argument = match["name"].lower(), match["argument"] or ""
        commands.append((name, argument))
        return f"{argument}{substitutions[name]}{match['end']}" if name in substitutions else ""

    lines = re.findall(r".*\n|.+", text)
    for token in MARKDOWN.parse(text.removeprefix("\ufeff")):
        if token.type == "paragraph_open" and token.level == 0:
            start, end = token.map
            end += lines[end : end + 1] == ["\n"]
            lines[start:end] = [pattern.sub(run_command, "".join(lines[start:end])), *[""] * (end - start - 1)]
    return "".join(lines).rstrip(" \t\n\v\f\0"), commands
