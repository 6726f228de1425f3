"""The label and the assignee that mark an item as waiting for an answer."""

from actors.worker.handle import JobHandle
from runtime.api import Change, normalize_name
from runtime.domain.model.preconditions import ItemOpen


def keeps_assignees(handle: JobHandle) -> bool:
    """Return True if a person is responsible for the item and has delegated it. The fleet never unassigns them."""
    return handle.claim.is_delegated and bool(handle.item.assignees)


def add_question_marks(handle: JobHandle) -> None:
    handle.update_item(Change(add_labels=(handle.board.labels.needs_input,)), ItemOpen())
    if (identity := handle.board.get_identity(handle.prefix)).two_account and not keeps_assignees(handle):
        handle.update_item(Change(assignees=(identity.reviewer,)), ItemOpen())


def remove_question_marks(handle: JobHandle) -> None:
    handle.update_item(Change(assignees=find_old_assignees(handle), remove_labels=(handle.board.labels.needs_input,)))


def find_old_assignees(handle: JobHandle) -> tuple[str, ...] | None:
    """Return the assignees from before the item was parked, or None if a person has changed them since."""
    item, question = handle.board.get_projected_item(handle.item_id), handle.claim.question
    identity = handle.board.get_identity(handle.prefix)
    if not (item and question and identity.two_account) or question.assignees == item.assignees:
        return None
    if handle.claim.is_delegated and question.assignees:  # the fleet has not changed them
        return None
    is_with_reviewer = list(map(normalize_name, item.assignees)) == [normalize_name(identity.reviewer)]
    return question.assignees if is_with_reviewer else None
