"""Applies a `Change` to an item in memory, and compares the two."""

from msgspec.structs import replace

from runtime.domain.model.items import Change, Item, normalize_name


def apply_change(item: Item, change: Change, written: Item | None = None) -> Item:
    """Return `item` with `change` applied. `change.state` is ignored: only the tracker knows its type.

    If the state type changes, the new state's name is taken from `written`, the tracker's response.
    """
    removed = set(map(normalize_name, change.remove_labels))
    labels = (*item.labels, *(label for label in change.add_labels if not item.has(label)))
    state_type = change.state_type or item.state_type
    if state_type == "started" and not item.open:
        state_type = item.state_type
    return replace(
        item,
        labels=tuple(label for label in labels if normalize_name(label) not in removed),
        title=item.title if change.title is None else change.title,
        body=item.body if change.body is None else change.body,
        assignees=item.assignees if change.assignees is None else change.assignees,
        delegate="" if change.remove_delegate else item.delegate,
        state_type=state_type,
        state=written.state if written and written.state_type == state_type != item.state_type else item.state,
    )


def remove_overridden(change: Change, before: Item, after: Item, ready: str) -> Change:
    """Return `change` without the parts that a person overrode by turning `before` into `after`.

    Adding the `ready` label overrides its state type.
    """
    changed_labels = set(map(normalize_name, before.labels)) ^ set(map(normalize_name, after.labels))
    is_moved = before.state_type != after.state_type or (after.has(ready) and not before.has(ready))
    return replace(
        change,
        add_labels=tuple(label for label in change.add_labels if normalize_name(label) not in changed_labels),
        remove_labels=tuple(label for label in change.remove_labels if normalize_name(label) not in changed_labels),
        assignees=change.assignees if before.assignees == after.assignees else None,
        state_type=None if is_moved else change.state_type,
    )


def is_applied(item: Item | None, change: Change) -> bool:
    """Return True if `change` would not alter `item`. A state's name is not compared: a tracker may respell it."""
    return item is not None and apply_change(item, change) == item


def has_only_removals_left(item: Item, change: Change) -> bool:
    """Return True if `item` shows all of `change` except its last part, the removal of labels."""
    first = replace(change, remove_labels=())
    return first != Change() and change.state is None and apply_change(item, first) == item
