"""The writes in the outbox, and their results."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct, field

from runtime.domain.model.expectations import Expectation
from runtime.domain.model.items import Change, Draft, Outline, Relation
from runtime.domain.model.mirror import build_item_key
from runtime.domain.model.preconditions import Guard
from runtime.domain.model.pulls import Pull, PullChange, PullReview


class EditComment(Struct, frozen=True, tag="Revise"):
    comment: str
    """The key of the write that posted the comment."""
    body: str


class AtomicUpdate(Struct, frozen=True, rename={"expected": "seen"}):
    """The updates that an `Atomic` tracker applies together with a post, if the item still matches `expected`."""

    expected: Outline
    change: Change
    edits: tuple[EditComment, ...] = ()


class Post(Struct, frozen=True, tag="Post", omit_defaults=True):
    body: str
    atomic_update: AtomicUpdate | None = field(name="rider", default=None)


class DeleteComment(Struct, frozen=True, tag="Withdraw"):
    comment: str


class Update(Struct, frozen=True, tag="Update", omit_defaults=True):
    change: Change
    is_first_offer: bool = False
    """It is not sent if the item has ever had the ready label, which a person may have removed since."""


class Create(Struct, frozen=True, tag="Create"):
    draft: Draft


class Link(Struct, frozen=True, tag="Link"):
    relation: Relation
    other: str


class RemoveBlocker(Struct, frozen=True, tag="RemoveBlocker"):
    blocker_id: str


class AddChild(Struct, frozen=True, tag="AddChild"):
    """The write's `ordering_key` is the parent's id."""

    child: str


class OpenPull(Struct, frozen=True, tag="OpenPull", omit_defaults=True):
    branch: str
    base: str
    title: str
    body: str
    is_draft: bool = False
    repository_id: str = ""


class EditPull(Struct, frozen=True, tag="EditPull", omit_defaults=True):
    change: PullChange
    expected_title: str | None = None
    expected_body: str | None = None
    """These two are digests. The title or body is left as it is if someone has changed it since."""


class SubmitReview(Struct, frozen=True, tag="SubmitReview"):
    review: PullReview
    """Its body carries the write's key."""


class ReplyToThread(Struct, frozen=True, tag="ReplyToThread"):
    thread: str
    body: str
    """It carries the write's key."""
    has_fallback: bool = False
    """If the forge refuses it, `body` is posted as a comment in the pull request's conversation."""


class ResolveThread(Struct, frozen=True, tag="ResolveThread"):
    thread: str


class UpdateBranch(Struct, frozen=True, tag="UpdateBranch"):
    expected_head: str


class MergePull(Struct, frozen=True, tag="MergePull"):
    expected_head: str


class CancelMerge(Struct, frozen=True, tag="CancelMerge"):
    pass


class Call(Struct, frozen=True, tag="Call"):
    """A tool's change to the write's item, in the adapter's own format: see `Calls`."""

    request: str


ReviewOperation = SubmitReview | ReplyToThread | ResolveThread
MergeOperation = UpdateBranch | MergePull | CancelMerge
PullOperation = EditPull | ReviewOperation | MergeOperation
"""The write's `ordering_key` is the pull request's id."""
Operation = (
    Post
    | EditComment
    | DeleteComment
    | Update
    | Create
    | Link
    | RemoveBlocker
    | AddChild
    | OpenPull
    | PullOperation
    | Call
)


def get_related_id(operation: Operation) -> str | None:
    """Return the id of the second item that `operation` concerns, if there is one."""
    match operation:
        case Link(other=item_id) | AddChild(child=item_id):
            return item_id
    return None


class Urgency(IntEnum):
    LEASE = 0
    PEOPLE = 1
    HOUSEKEEPING = 2


class Write(Struct, frozen=True, kw_only=True, omit_defaults=True):
    key: str
    tracker: str
    ordering_key: str = field(name="lane")
    """Writes with the same value are sent in order. It is the item's id, where there is an item."""
    operation: Operation
    prefix: str = ""
    """The agent whose credential sends it."""
    urgency: Urgency = Urgency.PEOPLE
    guard: Guard | None = None
    batch: str = ""
    """If one write of a batch is not sent, the later ones are not either."""
    merge: str = ""
    """It replaces a queued write that has the same `ordering_key` and `merge`."""
    operator: bool = False
    """A person requested it, so no hold stops it."""
    expected: Expectation | None = None
    """For the operator's write. It is checked against a fresh read."""
    record_key: str = ""
    """For a write to an issue of the fleet's own: the key of the record that the issue must still carry."""
    sequence: int = 0
    queued_at: float = 0

    @property
    def item_key(self) -> str:
        """The key of the work item that the write concerns."""
        return self.guard.key if self.guard else build_item_key(self.tracker, self.ordering_key)


class WriteResult(Struct, frozen=True):
    status: Literal["sent", "dropped", "failed"]
    reason: str = ""
    item_id: str = ""
    """The id of the item that a `Create` made."""
    pull: Pull | None = None
    answer: str = ""
    """The response to a `Call`."""
    is_atomic: bool = False
    is_stale: bool = False
    """It failed because `Write.expected` no longer holds."""

    @property
    def sent(self) -> bool:
        return self.status == "sent"


class FailedWrite(Struct, frozen=True):
    """A write that can never succeed, kept for the operator."""

    write: Write
    reason: str
    at: float
    is_stale: bool = False
    """Its item was replaced by another, or `Write.expected` no longer holds, so it cannot be retried."""
