"""The description of a pull request that the fleet opened: a fixed header, and then the agent's text."""

import re

from msgspec import Struct

from runtime.domain.text.formatting import truncate_to_line

MAX_UPDATES = 20
"""The maximum number of links to later rounds. The oldest are dropped."""
_HEADER = re.compile(
    r"(?P<link>(?:For|Part of) .*)\n*(?:\*\*Assumptions\*\*\n\n(?P<assumptions>(?:- .*(?:\n|\Z))+))?\n*"
)
_UPDATE_LINK = re.compile(r"\[update \d+\]\(<(.*?)>\)")


class PullDescription(Struct, frozen=True, kw_only=True):
    text: str
    assumptions: tuple[str, ...] = ()
    update_urls: tuple[str, ...] = ()
    """The summaries of the rounds that changed the branch after `text` was written."""


def format_description(description: PullDescription, reference: str, *, is_resolved: bool) -> str:
    """`reference` names the item. The agent's text is last, where an unclosed code block hides nothing."""
    link = f"For {reference}." if is_resolved else f"Part of {reference}, which stays open."
    if urls := tuple(dict.fromkeys(description.update_urls))[-MAX_UPDATES:]:
        updates = ", ".join(f"[update {number}](<{url}>)" for number, url in enumerate(urls, 1))
        link += f" Changed since this description: {updates}."
    choices = dict.fromkeys(truncate_to_line(choice, 1000) for choice in description.assumptions)
    listed = "\n".join(f"- {choice}" for choice in choices)
    return "\n\n".join(filter(None, [link, f"**Assumptions**\n\n{listed}" if listed else "", description.text]))


def parse_description(text: str) -> PullDescription:
    """Reverse `format_description`."""
    if (header := _HEADER.match(text)) is None:
        return PullDescription(text=text)
    return PullDescription(
        text=text[header.end() :],
        assumptions=tuple(line.removeprefix("- ") for line in (header["assumptions"] or "").splitlines()),
        update_urls=tuple(_UPDATE_LINK.findall(header["link"])),
    )
