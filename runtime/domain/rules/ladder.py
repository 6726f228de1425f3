"""The decision ladder: whether an agent proceeds or asks, and how an answer selects an option."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from runtime.domain.model.items import normalize_name
from runtime.domain.model.settings import LadderAction, LadderSettings, Stage

_OPTION = re.compile(r"(?:[/@][\w.:-]+[\s,:]+)?(?:option\s*)?[#(]?([0-9]{1,3})[.)]?", re.IGNORECASE)


class LadderRow(NamedTuple):
    number: int
    behaviour: LadderAction


def filter_floor_categories(categories: Sequence[str], settings: LadderSettings) -> tuple[str, ...]:
    """Return the categories of `settings.floor` that are in `categories`."""
    named = {normalize_name(name).replace("_", "-").replace(" ", "-") for name in categories}
    return tuple(name for name in settings.floor if normalize_name(name) in named)


def select_row(
    *, reversible: bool, confident: bool, floor: Sequence[str], stage: Stage, settings: LadderSettings
) -> LadderRow:
    if filter_floor_categories(floor, settings):
        return LadderRow(0, "stop-and-ask")
    if reversible and confident:
        return LadderRow(1, "proceed-silently")
    if not reversible and not confident:
        return LadderRow(2, "stop-and-ask")
    if reversible:
        return LadderRow(3, settings.intake if stage == "intake" else settings.execution)
    return LadderRow(4, "proceed-with-trail")


def find_rival_option(answer: str, options: Sequence[str]) -> str | None:
    """Return an option that contains the bare number `answer`, if that number selects an option that does not."""
    if not answer.isdecimal():
        return None
    number = re.compile(rf"(?<![\w.,]){answer}(?![.,]?\d)")
    return None if number.search(expand_option_number(answer, options)) else next(filter(number.search, options), None)


def expand_option_number(answer: str, options: Sequence[str]) -> str:
    """Return the option whose number is `answer`, unless that number is itself an option; else `answer`."""
    match = _OPTION.fullmatch(answer.strip())
    if match and 1 <= int(match[1]) <= len(options) and match[1] not in options and answer.strip() not in options:
        return options[int(match[1]) - 1]
    return answer
