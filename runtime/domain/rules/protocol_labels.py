"""Detects the protocol labels that an item has lost, and those that were replaced on the tracker."""

from collections.abc import Mapping, Sequence

from runtime.domain.model.items import Item
from runtime.domain.model.labels import Labels


def list_lost_labels(old: Item, new: Item, labels: Labels) -> list[str]:
    """Return the labels that decide the state of `old` and that `new` lacks, unless it was closed or claimed."""
    deciding = [labels.claimed, labels.needs_input, labels.review, labels.hold, labels.tracking, labels.ci_blocker]
    if not new.has(labels.claimed):
        deciding.append(labels.ready)
    return [label for label in deciding if old.has(label) and not new.has(label)] if old.open and new.open else []


def list_replaced_labels(before: Mapping[str, Sequence[str]], after: Mapping[str, Sequence[str]]) -> list[str]:
    """Both arguments give the ids of the labels with each name. Returns the names that have lost an id."""
    return [name for name, ids in after.items() if not set(before.get(name, ())) <= set(ids)]
