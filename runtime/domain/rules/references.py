"""References between the repositories of a forge. It links `#12` and `acme/site#12`, but never `site#12`."""

import re

from msgspec.structs import replace

from runtime.domain.model.mirror import Note, build_item_key, split_key
from runtime.domain.model.records import Record
from runtime.domain.model.repositories import PullNumbering, build_item_id, get_repository_id, split_item_id

_NUMBER = re.compile("[0-9]{1,18}")


def format_number(item_id: str, numbering: PullNumbering | None) -> str:
    """Return the item's reference within its repository, such as `#12` or `!12`."""
    number = split_item_id(item_id)[0]
    if numbering and number.startswith(numbering.id_prefix):
        return numbering.sigil + number.removeprefix(numbering.id_prefix)
    return f"#{number}"


def split_reference(reference: str, numbering: PullNumbering | None) -> tuple[str, str]:
    """Return the repository's name, which may be empty, and the id within it. `site!12` gives `site` and `MR12`."""
    prefix, sigil = (numbering.id_prefix, numbering.sigil) if numbering and numbering.sigil in reference else ("", "#")
    name, _, number = reference.rpartition(sigil)
    return name.strip(), prefix + number.strip()


def parse_number(text: str, numbering: PullNumbering | None) -> str | None:
    """Return `text`, such as `12` or `MR12`, as an id has it, or None if it is no item's number."""
    prefix = numbering.id_prefix if numbering and text.startswith(numbering.id_prefix) else ""
    return f"{prefix}{int(digits)}" if _NUMBER.fullmatch(digits := text.removeprefix(prefix)) else None


def qualify_id(recorded_id: str, owner_id: str) -> str:
    """Return the id of the number in `recorded_id` in the repository of the item `owner_id`.

    An item and its pull request are in one repository, but their records have the ids of the fleet that wrote them.
    A fleet for that repository alone writes a bare number.
    """
    return recorded_id and build_item_id(split_item_id(recorded_id)[0], get_repository_id(owner_id))


def qualify_pull_ids(note: Note, item_id: str) -> Note:
    """Return `note`, a comment on the item `item_id`, with `qualify_id` applied to its record's pull requests."""
    if (record := note.record) is None:
        return note
    claim = record.claim and replace(record.claim, pull=qualify_id(record.claim.pull, item_id))
    delivered = record.delivered and replace(record.delivered, pull=qualify_id(record.delivered.pull, item_id))
    return replace(note, record=replace(record, claim=claim, delivered=delivered))


def qualify_item_key(record: Record, tracker: str, pull_id: str) -> Record:
    """Return `record`, that of the pull request `pull_id` on `tracker`, with `qualify_id` applied to its item."""
    item_tracker, item_id = split_key(record.item_key or "")
    if item_tracker != tracker or not (get_repository_id(pull_id) and split_item_id(item_id)[0].isdecimal()):
        return record
    return replace(record, item_key=build_item_key(tracker, qualify_id(item_id, pull_id)))
