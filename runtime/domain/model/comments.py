"""The rows of `CommentLedger`."""

from msgspec import Struct


class PendingComment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A comment that is pending for one agent, until a run that read it succeeds."""

    id: str
    key: str
    """The key of the item whose run receives it."""
    on: str
    """The key of the item that has the comment: `key`, or that item's pull request."""
    note: str
    prefix: str
    addressed: bool = False
    person: bool = False
    shown: bool = False
    """The job's last run handled it, and that run's summary is posted with the next one."""


class ReplyState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The counters and flags that limit the fleet's comments on one item. `CommentLedger` describes the rows."""

    exchanges: int = 0
    """Runs that agents triggered since a person last commented."""
    muted: bool = False
    hold_noticed: bool = False
    reply_failures: int = 0
    given_up: bool = False
