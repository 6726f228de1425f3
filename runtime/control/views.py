"""The responses of the control API. Field names are public, and times are Unix times.

Any text may come from an issue, so display it only as plain text.
"""

from typing import Literal

from msgspec import Struct

from runtime.control.review_views import IgnoredAccount, ItemNeeds, ReviewDetail
from runtime.domain.model.labels import Priority
from runtime.domain.model.records import Spend

MAX_ROWS = 100
ItemState = Literal[
    "open",
    "offered",
    "queued",
    "working",
    "publishing",
    "retrying",
    "suspended",
    "parked",
    "planned",
    "review",
    "held",
    "elsewhere",
    "closed",
]
"""A claim's phase, or else what the labels say. `open` is not offered; `elsewhere` is claimed by another instance."""
Resolution = Literal["completed", "canceled", "merged"]
FleetStatus = Literal["running", "starting", "stopping", "stopped"]


class View(Struct, frozen=True, kw_only=True):
    pass


class ItemRow(View, frozen=True, kw_only=True):
    key: str
    """Identifies the item in any request."""
    name: str
    """The display name, such as `#12` or `BOARD-7`."""
    title: str
    url: str
    state: ItemState
    resolution: Resolution | None = None
    """How a closed item ended, if that is known."""
    read_error: str | None = None
    """Why the tracker cannot read it. The other fields are then from its last readable version."""
    tracker_state: str
    labels: tuple[str, ...]
    assignees: tuple[str, ...]
    agent: str
    """The prefix that has claimed it on this instance."""
    reason: str
    """Why it is in this state."""
    since: float
    pull_url: str
    version: str
    """For the `version` of an action. It changes with the item's claim, question, hold or state."""
    question_version: str
    hold_version: str
    """For the `question` and `hold` of an action. Empty if the item has no open question, or no hold."""
    queued_action: str
    """The operator's action that the tracker has yet to confirm: `answer`, `comment`, `hold`, `release` or `change`."""


class QuestionRow(View, frozen=True, kw_only=True):
    item: ItemRow
    text: str
    options: tuple[str, ...]
    answer: str | None = None
    """An answer that is queued or posted, and that the agent has not read yet."""
    is_plan: bool = False
    """`text` is a whole plan, which the first option approves."""


class AnnouncementRow(View, frozen=True, kw_only=True):
    key: str
    name: str
    prefix: str
    priority: Priority
    message: str
    repo: str
    url: str
    at: float


class FailedWriteRow(View, frozen=True, kw_only=True):
    write: str
    """The write's key."""
    tracker: str
    what: str
    reason: str
    at: float
    is_retryable: bool


class Problem(View, frozen=True, kw_only=True):
    subject: str
    message: str


class AttentionLists(View, frozen=True, kw_only=True):
    """What waits for a person. Each list has at most `MAX_ROWS`; `Overview.states` counts all the items."""

    questions: list[QuestionRow]
    holds: list[ItemRow]
    reviews: list[ItemRow]
    blockers: list[AnnouncementRow]
    failed_writes: list[FailedWriteRow]
    problems: list[Problem]
    details: dict[str, ItemNeeds] = {}
    """By item key, for those of `questions`, `holds` and `reviews` that have any."""
    ignored: list[IgnoredAccount] = []
    """Each is also among `problems`."""


class AgentRow(View, frozen=True, kw_only=True):
    prefix: str
    handle: str
    role: str
    tracker: str
    executor: str
    schedule: str
    duty: Literal["owner", "standby", "starting", "stopped"]
    cycle: int
    """0 before the first cycle."""
    concurrency: int
    running: list[ItemRow]
    other_runs: list[RunRow]
    """Its reply runs and scheduled runs in progress."""
    claimed: int
    spend: Spend
    """For the current day."""
    budget: Spend | None = None
    """Its own daily budget, if that differs from the fleet's."""
    obstacle: str
    """Why it can start nothing now."""


class TrackerRow(View, frozen=True, kw_only=True):
    name: str
    kind: str
    url: str
    editable: bool
    """Its items can be edited and moved from here."""
    polled_at: float | None
    waiting_writes: int


class DailySpend(View, frozen=True, kw_only=True):
    day: str
    """In UTC."""
    spend: Spend


class ActorRow(View, frozen=True, kw_only=True):
    name: str
    depth: int
    """0 for the root. The rows are in depth-first order."""
    mailbox: int
    restarts: int
    alive: bool


class SetupWaitRow(View, frozen=True, kw_only=True):
    agent: str
    item: str
    """The item's name. Empty for a scheduled run."""
    activity: str
    since: float


class SetupCacheSummary(View, frozen=True, kw_only=True):
    """The prepared results on this host. Sizes are in bytes."""

    result_count: int
    size: int
    max_size: int
    hit_count: int
    """The workspaces that started from these results without running `setup`."""
    waits: list[SetupWaitRow]
    """The runs that wait for `setup`, on any host."""


class Overview(View, frozen=True, kw_only=True):
    at: float
    fleet: FleetStatus
    paused: bool
    pause_version: str
    """For the `pause` of a `resume` request."""
    needs: AttentionLists
    agents: list[AgentRow]
    trackers: list[TrackerRow]
    states: dict[ItemState, int]
    announcements: list[AnnouncementRow]
    """The open ones that are not blockers."""
    today: Spend
    budget: Spend
    """For one day."""
    days: list[DailySpend]
    """Oldest first, ending today."""
    actors: list[ActorRow]
    keep_seconds: float
    """How long a closed item stays available."""
    unused_workspaces: int
    """The number of workspaces on this host that no job uses."""
    setup_cache: SetupCacheSummary


class RunRow(View, frozen=True, kw_only=True):
    id: str
    kind: str
    agent: str
    key: str
    name: str
    model: str
    at: float
    ended: float | None
    outcome: str
    """`running` while it runs, and `lost` if the fleet crashed during it."""
    detail: str
    spend: Spend


class CommentRow(View, frozen=True, kw_only=True):
    id: str
    author: str
    source: str
    """`person`, `agent`, `bot` or `outsider`. An outsider's has no text."""
    handle: str
    text: str
    at: float
    """By the fleet's clock, like the timeline. For a comment that the fleet edits in place, it is the last change."""
    url: str
    rulings: list[str]
    """The routing decision for each agent that received it."""


class TimelineEvent(View, frozen=True, kw_only=True):
    at: float
    agent: str
    what: str
    why: str
    run: str = ""
    """Set where a run began or ended."""


class AgentReason(View, frozen=True, kw_only=True):
    agent: str
    why: str


class Explanation(View, frozen=True, kw_only=True):
    summary: str
    agents: list[AgentReason]


class RefusedHost(View, frozen=True, kw_only=True):
    address: str
    """`HOST:PORT`, as the agent wrote it."""
    reason: str
    agent: str
    at: float


class BlockerRow(View, frozen=True, kw_only=True):
    id: str
    name: str
    status: Literal["open", "closed", "missing", "unreadable"]
    item: ItemRow | None
    """None if the fleet has not read it."""
    read_error: str | None
    is_removable: bool


class ItemDetail(View, frozen=True, kw_only=True):
    item: ItemRow
    body: str
    author: str
    editable: bool
    question: QuestionRow | None
    needs: ItemNeeds = ItemNeeds()
    review: ReviewDetail | None = None
    why: Explanation
    blocked_by: list[BlockerRow]
    refused_hosts: list[RefusedHost]
    spend: Spend
    budget: Spend | None
    """Like `spend`, it applies to the current claim."""
    comments: list[CommentRow]
    """The last `MAX_ROWS`, oldest first."""
    earlier_comments: int
    timeline: list[TimelineEvent]
    """Oldest first."""
    runs: list[RunRow]
    """Newest first."""


class ItemPage(View, frozen=True, kw_only=True):
    items: list[ItemRow]
    next: int | None
    """The offset of the next page."""


class TranscriptLine(View, frozen=True, kw_only=True):
    at: float
    kind: str
    text: str


class TranscriptPage(View, frozen=True, kw_only=True):
    lines: list[TranscriptLine]
    offset: int
    """The offset for the next request."""
    more: bool
    """True if the next page already has lines."""
    has_skipped_lines: bool = False
    """True if `last_lines` left out lines before these."""
    running: bool


class StatusIssue(View, frozen=True, kw_only=True):
    name: str
    title: str
    body: str
    url: str
    open: bool
    cycle: int
    notes: list[str]


class TrackingState(View, frozen=True, kw_only=True):
    prefix: str
    last: StatusIssue | None
    next_cycle: int


class AnnouncementReview(View, frozen=True, kw_only=True):
    others: list[AnnouncementRow]
    own: list[AnnouncementRow]
    closed: list[AnnouncementRow]


class ActionResult(View, frozen=True, kw_only=True):
    message: str
    queued: bool = False
    """True if the tracker has not confirmed the write yet. The outbox keeps retrying it."""
    key: str = ""
    """The key of the item that the action changed or created."""


class Element(Struct, omit_defaults=True):
    """A node of rendered Markdown."""

    tag: str
    children: list[Element | str]
    href: str = ""
    start: int = 1
