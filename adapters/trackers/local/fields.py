"""Reads and changes an item's fields in the front matter."""

import re
from functools import lru_cache

from adapters.trackers.local.front_matter import (
    FrontMatter,
    MalformedFile,
    add_entry,
    format_flow_list,
    format_scalar,
    parse_front_matter,
    remove_entries,
    set_value,
)
from runtime.api import Change, Rejected, StateType, normalize_name

STATES: dict[str, StateType] = {
    "Todo": "unstarted",
    "In Progress": "started",
    "In Review": "started",
    "Done": "completed",
    "Cancelled": "canceled",
    "Backlog": "backlog",
    "Triage": "triage",
}
_SPELLINGS = {name.lower().replace(" ", ""): name for name in STATES} | {
    "": "Todo",
    "open": "Todo",
    "doing": "In Progress",
    "closed": "Done",
    "completed": "Done",
    "canceled": "Cancelled",
}
PRIORITIES = {"": None, "none": None, "critical": 1, "urgent": 1, "high": 2, "medium": 3, "normal": 3, "low": 4}


@lru_cache(maxsize=64)
def find_state(name: str) -> str | None:
    return _SPELLINGS.get(re.sub(r"[\s_-]", "", name.lower()))


def read_state(front_matter: FrontMatter) -> str:
    if name := find_state(", ".join(front_matter.get_entries("status"))):
        return name
    raise MalformedFile(f"has the status {front_matter.get_text('status')!r:.60}; use one of {', '.join(STATES)}")


def read_priority(front_matter: FrontMatter) -> int | None:
    text = normalize_name(", ".join(front_matter.get_entries("priority")))
    if text in PRIORITIES:
        return PRIORITIES[text]
    if number := re.fullmatch(r"p?0*([1-9]\d{0,8})(?:\.0)?", text):
        return int(number[1])
    raise MalformedFile(
        f"has the priority {text!r:.60}; use critical, high, medium, low or a number from 1, the highest"
    )


def read_assignees(front_matter: FrontMatter) -> tuple[str, ...]:
    return tuple(name.removeprefix("@") for name in front_matter.get_entries("assignee"))


def parse_reference(text: str, prefix: str) -> int | None:
    """Return the number of the item that `text` names, or None."""
    match = re.fullmatch(rf"#?(?:{re.escape(prefix)})?(\d{{1,9}})(?:\.md)?", text, re.I)
    return int(match[1]) if match else None


def read_blockers(front_matter: FrontMatter, prefix: str) -> list[int]:
    numbers = []
    for text in front_matter.get_entries("blocked_by"):
        if (number := parse_reference(text, prefix)) is None:
            raise MalformedFile(f"is blocked by {text!r:.60}; use an id such as {prefix}7, with commas between several")
        numbers.append(number)
    return list(dict.fromkeys(numbers))


def apply_change(source: str, change: Change, eol: str) -> str:
    """Return the front matter `source` with `change` applied. Values that already match are not rewritten."""
    for label in filter(None, map(str.strip, change.add_labels)):
        if normalize_name(label) not in map(normalize_name, parse_front_matter(source).get_entries("labels")):
            source = add_entry(source, "labels", label, eol)
    if change.assignees is not None and change.assignees != read_assignees(parse_front_matter(source)):
        names = list(change.assignees)
        value = format_scalar(names[0]) if len(names) == 1 else format_flow_list(names)
        source = set_value(source, "assignee", value, eol)
    new_state = old_state = read_state(parse_front_matter(source))
    if change.state is not None:
        if (named_state := find_state(change.state)) is None:
            raise Rejected(f"There is no state named {change.state!r}; use one of {', '.join(STATES)}.")
        new_state = named_state
    elif change.state_type not in (None, STATES[old_state]):
        new_state = next(name for name in STATES if STATES[name] == change.state_type)
    if new_state != old_state:
        source = set_value(source, "status", new_state, eol)
    removed_labels = set(map(normalize_name, change.remove_labels))
    return remove_entries(source, "labels", lambda label: normalize_name(label) in removed_labels, eol)
