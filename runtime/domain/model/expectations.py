"""What the operator saw when they requested a write. The write is not sent if that has changed."""

from msgspec import Struct


class SameQuestion(Struct, frozen=True, tag="SameQuestion"):
    key: str
    """The question's write key."""
    answer_ids: tuple[str, ...] | None = None
    """For an answer: the replies that the question already had. None for a comment, which may follow any reply."""


class SameHold(Struct, frozen=True, tag="SameHold"):
    lifted_at: float
    """`Entry.hold_lifted_at` of the write's item."""
    hold_key: str
    """`JobClaim.hold_key` of the job on that item."""
    reason_keys: tuple[str, ...] | None
    """The write keys of the last posted reason for a hold, and of the queued ones. None if the thread was unread."""


class SameText(Struct, frozen=True, tag="SameText"):
    revision: str
    """The revision of the fields that the write replaces."""


Expectation = SameQuestion | SameHold | SameText
