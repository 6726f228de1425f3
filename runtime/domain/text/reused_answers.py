"""The section of a claim comment that lists the answers which `ask` took from memory."""

from collections.abc import Sequence
from itertools import takewhile

from runtime.domain.text.formatting import truncate_to_line

MAX_REUSED_ANSWERS = 20
_HEADING = "**Earlier answers that I reused.** Tell me here if one does not apply.\n\n"


def format_reused_answer(question: str, answer: str, who: str, link: str, file_name: str) -> str:
    """Return one line. A record is people's text, so its parts are code spans, in which a mention notifies nobody."""
    source = link if link.startswith(("https://", "http://")) and link.split() == [link] and len(link) <= 500 else ""
    author = f" by {_format_code_span(who, 100)}" if who else ""
    origin = source or _format_code_span(link or file_name, 200)
    return f"- {_format_code_span(question, 300)} was answered {_format_code_span(answer, 300)}{author} in {origin}"


def format_section(lines: Sequence[str]) -> str:
    return _HEADING + "\n".join(lines) if lines else ""


def parse_section(claim_text: str) -> tuple[str, ...]:
    """Return the lines that `format_section` put in `claim_text`."""
    return tuple(takewhile(lambda line: line.startswith("- "), claim_text.partition(_HEADING)[2].splitlines()))


def _format_code_span(text: str, max_bytes: int) -> str:
    return f"`{truncate_to_line(text, max_bytes).replace('`', "'")}`"
