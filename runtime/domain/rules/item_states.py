"""Classifies open work items by their labels, for the item counts."""

from collections.abc import Iterable

from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.labels import Labels

ITEM_STATES = ("held", "parked", "review", "claimed", "ready", "other")


def classify_item(item: Item, labels: Labels) -> str | None:
    """Return the first of `ITEM_STATES` that applies, or None unless `item` is an open work item."""
    return classify_labels(item.labels, labels) if item.open and not item.is_pull else None


def classify_labels(item_labels: Iterable[str], labels: Labels) -> str | None:
    present = set(map(normalize_name, item_labels))
    if normalize_name(labels.tracking) in present:
        return None
    names = (labels.hold, labels.needs_input, labels.review, labels.claimed, labels.ready)
    return next(
        (state for state, name in zip(ITEM_STATES, names, strict=False) if normalize_name(name) in present), "other"
    )
