"""A notification to a person, outside the tracker."""

from msgspec import Struct, field


class Nudge(Struct, frozen=True, kw_only=True, omit_defaults=True):
    key: str
    title: str
    body: str
    is_required: bool = field(default=False, name="insist")
    """The person gets no other notification, so it is retried until it is delivered."""
    item: str = ""
    """For a question's nudge, the item: the nudge is dropped once that is no longer parked."""
    attempt_count: int = field(default=0, name="tries")
    due: float = 0
