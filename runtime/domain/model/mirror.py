"""Items and comments as the mirror stores them: text cleaned, records parsed and authors classified."""

from typing import Literal

from msgspec import Struct, field

from runtime.domain.model.items import Anchor, Event, Item, Verdict
from runtime.domain.model.labels import Priority
from runtime.domain.model.records import Condition, Record

Source = Literal["person", "agent", "bot", "outsider"]
REVIEW_REQUEST_ID_PREFIX = "review-request-"
"""Starts the id of the note that represents a review request."""
DESCRIPTION_ID = "description"
"""The id under which an item's description is routed and answered like a comment."""


def build_item_key(tracker: str, item_id: str) -> str:
    """Return the key that identifies an item across the fleet's trackers."""
    return f"{tracker}/{item_id}"


def split_key(key: str) -> tuple[str, str]:
    tracker, _, item_id = key.partition("/")
    return tracker, item_id


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    tracker: str
    item: Item
    uid: str = ""
    """`item.uid`, or the one derived when the item was first seen. Empty if unknown."""
    record: Record | None = None
    has_lost_record: bool = False
    """The fleet created it, and a person has since removed the record from its description."""
    retained_labels: tuple[str, ...] = ()
    """Those of `item.labels` that it lacks on the tracker: renamed or deleted ones, and see `is_hold_retained`."""
    is_hold_retained: bool = False
    """The hold label is in `retained_labels` because no trusted account is known to have removed it."""
    hold_lift_count: int = 0
    hold_lifted_at: float = 0
    """When the mirror learned of the last of the hold label's removals. It distinguishes a hold from the next."""
    untrusted_actors: tuple[str, ...] = ()
    """The untrusted accounts that offered it or removed its hold, normalized, as of the last read of its history."""
    is_history_stale: bool = False
    """The poller must read its history again to find who changed its labels."""
    whole: bool = False
    """True if the mirror has all of the item's comments."""
    events: tuple[Event, ...] | None = None
    """None until they are read, and again once the assignees or delegate change or, if that matters, it is offered."""
    own_revisions: tuple[str, ...] = ()
    """Consecutive revisions of the title and description that differ only by the fleet's own edits."""
    search_text: str = ""
    """The result of `build_search_text`, which the store indexes."""


class Note(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A comment. An outsider's has no text."""

    id: str
    author: str
    source: Source
    text: str = ""
    position: float
    created_at: float = 0
    updated_at: float = 0
    local_time: float | None = None
    """Its time by the local clock, which `NoteWriter` sets: see `runtime.domain.rules.timeline`."""
    url: str = ""
    handle: str = ""
    record: Record | None = None
    review: bool = False
    """It belongs to a pull request's review, which is read separately from its conversation."""
    verdict: Verdict | None = None
    anchor: Anchor | None = None
    addressees: tuple[str, ...] = ()
    """For a person's comment: the agents' handles and accounts that it mentions, and the people that it speaks to."""
    recipient: str = ""
    """`Comment.recipient`, normalized."""
    gone: bool = False
    """It was deleted. The row stays, so that a delayed page of the feed does not restore it."""


class InboxEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A trusted comment that has not been routed yet."""

    id: str
    """The comment's id, with a suffix for an edit."""
    key: str
    note: str
    slash_mentions: tuple[str, ...] = field(name="slash", default=())
    at_mentions: tuple[str, ...] = field(name="at", default=())
    is_edit: bool = field(name="edit", default=False)
    """An edit counts only for those whom it newly addresses."""
    only_prefix: str = field(name="only", default="")
    """If set, the comment is routed again, to this agent alone."""
    is_unverified: bool = False
    """It is a description whose author the poller has yet to check, so it must not be routed."""


class Cursor(Struct, frozen=True):
    since: float
    """When the first sync began. Older comments trigger nothing."""
    position: str | None = None
    is_synced: bool = field(name="synced", default=False)


class LastCycle(Struct, frozen=True):
    """A prefix's highest-numbered status issue. It outlives the issue, so that no number is used again."""

    cycle: int
    item_id: str
    previous_cycle: int = field(name="before", default=0)
    """The highest number seen below `cycle`, or 0."""
    recent: dict[str, int] = {}
    """The numbers of the latest status issues, open or closed, by id. Two that share one were made in a race."""

    @property
    def has_gap(self) -> bool:
        """True if numbers below `cycle` were skipped, as another tool does when it crashes."""
        return 0 < self.previous_cycle < self.cycle - 1


class Announcement(Struct, frozen=True, kw_only=True):
    tracker: str
    item: Item
    prefix: str
    message: str
    priority: Priority
    condition: Condition
    write_key: str = ""
    """The key of the write that created it, if a fleet did."""

    @property
    def key(self) -> str:
        return build_item_key(self.tracker, self.item.id)
