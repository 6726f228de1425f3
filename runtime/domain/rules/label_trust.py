"""Whose offer or removal of a hold an item's history shows, on a tracker where untrusted accounts can set labels."""

from collections.abc import Collection, Iterable, Sequence

from runtime.domain.model.items import Event, Item, normalize_name
from runtime.domain.model.labels import Labels
from runtime.domain.model.mirror import Note
from runtime.domain.rules.identity import Trust


def list_events(events: Iterable[Event], kind: str, value: str) -> list[Event]:
    """Return the `events` of `kind` for the label or account `value`, oldest first."""
    matches = (event for event in events if event.kind == kind and normalize_name(event.value) == normalize_name(value))
    return sorted(matches, key=lambda event: event.position)


def find_labeller(item: Item, events: Iterable[Event], label: str) -> str:
    """Return who last applied `label`. With no event, the item was created with it."""
    applied = list_events(events, "labelled", label)
    return applied[-1].actor if applied else item.author


def find_assigner(item: Item, events: Iterable[Event], account: str, trust: Trust) -> str:
    """Return who last assigned `account`. A fleet only restores an assignment, so its events do not count."""
    actors = [event.actor for event in list_events(events, "assigned", account)]
    people = [actor for actor in actors if normalize_name(actor) not in trust.machines]
    return (people or actors or [item.author])[-1]


def list_offerers(item: Item, events: Sequence[Event], labels: Labels, trust: Trust) -> list[str]:
    """Return who set each label, assignee and delegate that would make an agent take `item`."""
    accounts = [account for account in item.assignees if normalize_name(account) in trust.machines]
    accounts += [item.delegate] if trust.is_listed(item.delegate) else []
    return [
        *(find_labeller(item, events, label) for label in (labels.ready, labels.claimed) if item.has(label)),
        *(find_assigner(item, events, account, trust) for account in accounts),
    ]


def list_unsettled_lifts(events: Sequence[Event], notes: Iterable[Note], labels: Labels) -> list[Event]:
    """Return the removals of the hold label that no fleet has acted on: no claim, question or summary follows them."""
    records = ((note.position, note.record) for note in notes if note.source == "agent" and note.record)
    positions = (position for position, record in records if record.claim or record.question or record.delivered)
    settled_at = max(positions, default=float("-inf"))
    return [event for event in list_events(events, "unlabelled", labels.hold) if event.position > settled_at]


def list_ignored_lifts(
    events: Sequence[Event], notes: Iterable[Note], labels: Labels, untrusted: Collection[str]
) -> list[Event]:
    """Return the removals of the hold label by `untrusted` accounts that leave the item held, oldest first.

    A later removal or offer by anyone else ends the hold.
    """
    lifts = list_unsettled_lifts(events, notes, labels)
    deciding = (*lifts, *list_events(events, "labelled", labels.ready))
    positions = (event.position for event in deciding if normalize_name(event.actor) not in untrusted)
    ended_at = max(positions, default=float("-inf"))
    return [event for event in lifts if event.position > ended_at]


def is_removal_missing(events: Sequence[Event], label: str) -> bool:
    """Return True if the last event for `label` is not its removal."""
    matches = (*list_events(events, "labelled", label), *list_events(events, "unlabelled", label))
    return not matches or sorted(matches, key=lambda event: event.position)[-1].kind == "labelled"
