"""What can be seen from outside a fleet: on the board, on the wire, and in its agents. `by` is empty for a person."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runtime.domain.model.items import Comment, Item
from runtime.domain.model.pulls import Pull
from runtime.domain.model.records import Record, Spend
from runtime.domain.model.settings import AgentSettings, Settings


@dataclass(eq=False)
class AgentRun:
    """One run, as its agent knows it."""

    by: str
    """The fleet's instance."""
    settings: Settings
    agent: AgentSettings
    item: str
    is_work_run: bool
    """It has the tools of a claimed item. Otherwise it replies, or runs by the clock."""
    skew: float
    comment_tags: dict[str, None] = field(default_factory=dict)
    """The tags of the comments that it was told to act on."""
    is_working: bool = False
    """Its agent is in a turn, and has not begun to end it."""


class Posted(NamedTuple):
    """A new comment or review."""

    by: str
    comment: Comment
    text: str
    handle: str
    record: Record | None


class Recorded(NamedTuple):
    """A comment or an item was written or rewritten with this record."""

    by: str
    item: str
    record: Record
    skew: float


class Changed(NamedTuple):
    """`before` is None for a new item."""

    by: str
    before: Item | None
    after: Item
    record: Record | None


class Fetched(NamedTuple):
    """A reply reached a fleet, with these items as they were at `read_at`."""

    by: str
    items: Sequence[Item]
    read_at: float


class Prompted(NamedTuple):
    run: AgentRun
    text: str
    first: bool


class Proposed(NamedTuple):
    """An agent is about to propose a plan. `blockers` has each step's, and names a step by its title."""

    run: AgentRun
    blockers: Mapping[str, Sequence[str]]


class Spent(NamedTuple):
    run: AgentRun
    spend: Spend


class Crashed(NamedTuple):
    by: str


class Intervened(NamedTuple):
    """A person or CI did something that shows in neither a comment nor the item's labels."""

    item: str
    how: Literal["asked for more", "withdrew"]


class ReviewsRead(NamedTuple):
    """A fleet read the reviews of `pull`."""

    by: str
    pull: Pull


class MergeRequested(NamedTuple):
    """The forge accepted a fleet's request to merge `pull`, at once or through its queue."""

    by: str
    pull: Pull


Event = (
    Posted
    | Recorded
    | Changed
    | Fetched
    | Prompted
    | Proposed
    | Spent
    | Crashed
    | Intervened
    | ReviewsRead
    | MergeRequested
)
