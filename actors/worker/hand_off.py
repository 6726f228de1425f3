"""Passes a delivered item to another agent or to a person, or completes it."""

from msgspec.structs import replace

from actors.worker.handle import JobHandle
from actors.worker.parking import keeps_assignees
from runtime.api import Change, Delivered, Guard, Receipt, WriteResult, normalize_name
from runtime.domain.model.preconditions import ItemOpen
from runtime.domain.rules.lifecycle import EventKind, LifecycleEvent


def build_hand_off(handle: JobHandle, delivered: Delivered) -> Change:
    labels, item = handle.board.labels, handle.board.get_projected_item(handle.item_id) or handle.item
    owned = tuple(label for label in labels.owned if item.has(label))
    if delivered.hand_to:
        routing = tuple(label for label in handle.agent.labels if label != delivered.hand_to)
        assignees = () if item.assignees and not (item.is_pull or keeps_assignees(handle)) else None
        change = Change(
            add_labels=(delivered.hand_to, labels.ready), assignees=assignees, remove_labels=owned + routing
        )
    elif delivered.review:
        return Change(add_labels=(labels.review,))
    elif delivered.unresolved:
        change = Change(remove_labels=owned)
    else:
        return Change(state_type="completed", remove_labels=owned)
    active = handle.board.settings.active_states
    if active and normalize_name(item.state) not in map(normalize_name, active):
        change = replace(change, state=active[0])  # the claim moved it to a state from which no agent takes items
    return change


def queue_hand_off(handle: JobHandle, delivered: Delivered, guard: Guard) -> Receipt:
    key, batch = handle.get_write_key("review" if delivered.review else "complete"), handle.get_write_key("summary")
    change = build_hand_off(handle, delivered)
    return handle.board.update(handle.prefix, handle.item_id, change, key, guard=guard, batch=batch)


async def await_hand_off(handle: JobHandle, delivered: Delivered, hand_off: Receipt) -> LifecycleEvent:
    if not (result := await hand_off.wait()).sent:
        return get_unsent_event(result)
    if delivered.hand_to:
        return LifecycleEvent(EventKind.COMPLETED, f"it was handed on as `{delivered.hand_to}`")
    if delivered.review:
        url = handle.delivery.pull_url
        _notify_reviewer(handle, "review", "has work for you to review", url)
        branch = handle.build_workspace_spec().branch
        return LifecycleEvent(EventKind.PUBLISHED, url or f"the branch {branch} is pushed")
    if delivered.unresolved:
        _notify_reviewer(handle, "unresolved", "has left this open for you", handle.delivery.pull_url)
        return LifecycleEvent(EventKind.COMPLETED, "it is not resolved, and is left open for a person")
    if delivered.pull:
        return LifecycleEvent(EventKind.COMPLETED, "its pull request was merged")
    reason = "the operator accepted it" if handle.delivery.acceptance else "there is nothing to review"
    return LifecycleEvent(EventKind.COMPLETED, reason)


def _notify_reviewer(handle: JobHandle, purpose: str, event: str, text: str) -> None:
    identity = handle.board.get_identity(handle.prefix)
    may_assign = identity.two_account and not (handle.delivery.is_offered_pull or keeps_assignees(handle))
    if may_assign and (identity.reviewer,) != handle.item.assignees:
        handle.update_item(Change(assignees=(identity.reviewer,)), ItemOpen())
    if not identity.two_account and handle.services.settings.nudge.urls:  # a tracker notifies nobody of their own posts
        handle.add_nudge(handle.get_write_key(purpose), event, text)


def get_unsent_event(result: WriteResult) -> LifecycleEvent:
    if result.status == "failed":
        return LifecycleEvent(
            EventKind.HOLD_REQUIRED, f"the tracker refused to take the finished work: {result.reason}"
        )
    return LifecycleEvent(EventKind.POSTPONED, result.reason)
