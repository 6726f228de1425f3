"""Describes a write for logs and for the operator."""

from runtime.domain.model.items import Change
from runtime.domain.model.writes import (
    AddChild,
    Call,
    CancelMerge,
    Create,
    DeleteComment,
    EditComment,
    EditPull,
    Link,
    MergePull,
    OpenPull,
    Post,
    RemoveBlocker,
    ReplyToThread,
    ResolveThread,
    SubmitReview,
    Update,
    UpdateBranch,
    Write,
)


def describe_write(write: Write) -> str:
    """Return a verb phrase that can follow "would" or "could not"."""
    match write.operation:
        case Post():
            return f"comment on {write.ordering_key}"
        case EditComment():
            return f"edit a comment on {write.ordering_key}"
        case DeleteComment():
            return f"delete a comment on {write.ordering_key}"
        case Update(change=change):
            return f"update {write.ordering_key} ({', '.join(_describe_change(change))})"
        case Create(draft=draft):
            return f"create “{draft.title}”"
        case Link(relation=relation, other=other):
            return f"record that {write.ordering_key} {relation} {other}"
        case RemoveBlocker(blocker_id=blocker_id):
            return f"remove the blocker {blocker_id} from {write.ordering_key}"
        case AddChild(child=child_id):
            return f"make {child_id} a sub-item of {write.ordering_key}"
        case Call():
            return f"make a tool's change to {write.ordering_key}"
        case OpenPull(branch=branch):
            return f"open a pull request from {branch}"
        case EditPull():
            return f"edit pull request {write.ordering_key}"
        case SubmitReview():
            return f"review pull request {write.ordering_key}"
        case ReplyToThread():
            return f"reply in a thread of pull request {write.ordering_key}"
        case ResolveThread():
            return f"resolve a thread of pull request {write.ordering_key}"
        case UpdateBranch():
            return f"update the branch of pull request {write.ordering_key}"
        case MergePull():
            return f"merge pull request {write.ordering_key}"
        case CancelMerge():
            return f"cancel the merge of pull request {write.ordering_key}"


def _describe_change(change: Change) -> list[str]:
    parts = [f"add {label}" for label in change.add_labels]
    parts += [f"edit the {name}" for name in ("title", "body") if getattr(change, name) is not None]
    if change.assignees is not None:
        parts.append(f"assign {' and '.join(change.assignees) or 'nobody'}")
    if change.remove_delegate:
        parts.append("remove the delegate")
    if state := change.state or change.state_type:
        parts.append(f"move to {state}")
    return parts + [f"remove {label}" for label in change.remove_labels]
