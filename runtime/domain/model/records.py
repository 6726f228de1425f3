"""The record that ends everything the fleet posts. Other fleets and later releases read it: only add fields."""

from typing import Literal

from msgspec import Struct, field

from runtime.domain.model.plans import Plan, PlanProgress, StepOrigin

ClaimState = Literal["active", "waiting", "released"]
MAX_ANSWERS = 100
"""The maximum number of comment ids in `Record.answers`."""


class Spend(Struct, frozen=True, kw_only=True, omit_defaults=True):
    usd: float = 0
    tokens: int = 0
    runs: int = 0
    seconds: float = 0

    def __add__(self, other: Spend) -> Spend:
        return Spend(
            usd=self.usd + other.usd,
            tokens=self.tokens + other.tokens,
            runs=self.runs + other.runs,
            seconds=self.seconds + other.seconds,
        )

    def __sub__(self, other: Spend) -> Spend:
        return self + Spend(usd=-other.usd, tokens=-other.tokens, runs=-other.runs, seconds=-other.seconds)


class Counters(Struct, frozen=True, array_like=True):
    """A `Spend` whose fields never decrease: a refunded run is counted, not subtracted."""

    usd: float = 0
    tokens: int = 0
    runs: int = 0
    seconds: float = 0
    refunded_runs: int = 0


class Usage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An item's budget account, as `instance` knew it when it wrote the record."""

    instance: str
    period: int = 0
    """How often a person has renewed the budget. A later period replaces an earlier one."""
    total: Counters = Counters()
    share: Counters | None = None
    """The part of `total` that `instance` spent. None means all of it."""
    is_hold: bool = False
    """The comment explains a hold, and lifting that hold ends `period`."""


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What `item_created_items` is checked against."""

    root: str
    """Identifies the item or scheduled run from which an item descends."""
    created_count: int = 0
    """How many items descended from `root` when the record was written."""


class CheckFailures(Struct, frozen=True, array_like=True):
    """The last failure of a pull request's checks that was counted as an attempt."""

    digest: str
    """Identifies the commit and the results."""
    signature: str
    repeat_count: int
    """How many consecutive failures on the top model tier had `signature`."""


class SharedLease(Struct, frozen=True):
    """See `runtime.domain.rules.shared_leases`."""

    issue_id: str
    """The status issue, in the item's repository, whose heartbeats renew the claim."""
    lease: float
    """Seconds, counted from the last renewal or edit."""


class Claim(Struct, frozen=True, kw_only=True, omit_defaults=True):
    instance: str
    prefix: str
    epoch: int
    state: ClaimState
    lease: float
    """Seconds, counted from the comment's last edit. With `shared`, the claim usually expires earlier."""
    shared: SharedLease | None = None
    at: float
    """When the holder wrote this, by its own clock. Only the holder compares it with other times."""
    attempts: int = 0
    check_failures: CheckFailures | None = None
    spend: Spend = Spend()
    """The item's total. `Record.usage` has it in the form that can be merged."""
    question: str = ""
    """The key of the comment that holds the open question."""
    pull: str = ""
    """The open pull request."""
    branch: str = ""
    """The item's branch, if the usual name belonged to another item."""
    base: str = ""
    """The base branch of that branch, if the item named one."""
    repository_id: str | None = None
    """The repository that has the work, if the item's tracker is not the forge. None until it is chosen."""
    plan: PlanProgress | None = None
    """The approved plan without its children's states, in case the progress comment is deleted."""
    is_delegated: bool = False
    """The item was delegated to the fleet under this claim, so it is released when the delegate is removed."""
    item_uid: str = ""
    """The item's uid, where no server assigns one, so that a rebuilt store and other fleets derive the same."""

    @property
    def renewal_lease(self) -> float:
        """The holder's `lease` setting: how long the claim lasts after a renewal."""
        return self.shared.lease if self.shared else self.lease


class Question(Struct, frozen=True, kw_only=True, omit_defaults=True):
    text: str
    options: tuple[str, ...] = ()
    floor: tuple[str, ...] = ()
    assignees: tuple[str, ...] = ()
    """The item's assignees before it was parked."""
    revision: str = ""
    """The revision of the title and description when it was parked. Empty if the item's author is not trusted."""
    host: str | None = None
    """The host that an approval allows. Only `request_host` sets it."""
    repository_ids: tuple[str, ...] | None = None
    """Set if the fleet asks for the item's repository: the id of each of `options`."""
    plan: Plan | None = None
    """What an approval creates. Only `propose_plan` sets it."""


class Delivered(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The work is published, so an instance that takes over the claim only completes the hand-off."""

    pull: str = ""
    review: bool = False
    hand_to: str = ""
    handled: tuple[str, ...] = ()
    """Digests of the latest failed checks and conflicts that the agent was given, so that none is repeated."""
    unresolved: bool = False
    """The item stays open for a person, also when its pull request is merged."""
    title: str = ""
    """A digest of the last title that the fleet gave the pull request. Any other title is a person's."""
    head: str = ""
    """A digest of the commit that was delivered."""
    requested: float | None = None
    """None until a review is requested. Then the time of the newest request for changes that was answered, or 0."""
    keeps_draft: bool = False
    """A person made the pull request a draft, so the end of a hand-off does not mark it ready."""
    at: float | None = None
    position: float | None = None
    """In a claim comment, these two give the time of the delivery, and the position of the last comment before it."""


class Handover(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the next instance of a prefix needs. Times are by the tracker's clock."""

    day: str
    spend: Spend = Spend()
    share: Spend = Spend()
    """The part of `spend` that the instance which wrote this has spent itself."""
    processed_until: float = field(name="heard")
    """Every older comment has been processed, except on the items in `pending_since`."""
    pending_since: dict[str, float] = field(name="owed", default_factory=dict)
    """The creation time of the oldest pending comment, by item id."""
    digest_at: float = 0
    """The end of the last daily digest's period, by the clock of the instance that sent it."""


class Renewal(Struct, frozen=True, array_like=True):
    """The last renewal of a claim that names the status issue."""

    item_id: str
    epoch: int
    age: float
    """How many seconds before `Status.at` the claim was renewed."""
    period: int = 0
    total: Counters = Counters()
    share: Counters | None = None
    """These three are the item's `Usage` at that time."""


class Status(Struct, frozen=True, kw_only=True, omit_defaults=True):
    instance: str
    process: str = ""
    """Distinguishes two processes that share `instance` because a state directory was copied."""
    lease: float
    at: float
    """When the owner last wrote this, by its own clock."""
    started: float
    """When the cycle began, by the same clock."""
    stopped: bool = False
    items: tuple[str, ...] = ()
    """The identifiers of the items that it has claimed."""
    handover: Handover | None = None
    clock_offset: float = 0
    """The tracker's time minus the owner's."""
    renewals: tuple[Renewal, ...] = ()


class Condition(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an announcement is about, and what ends it."""

    key: str
    repo: str = ""
    item: str = ""
    """The key of the item whose end closes it."""
    expires: float | None = None
    instance: str = ""
    """The instance that announced it, and therefore closes it."""


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    key: str
    """The write's idempotency key."""
    claim: Claim | None = None
    question: Question | None = None
    delivered: Delivered | None = None
    answers: tuple[str, ...] = ()
    """The comments that this one responds to, so that a standby does not respond again."""
    status: Status | None = None
    condition: Condition | None = None
    approved_host: str | None = None
    """A person has allowed this host for the item."""
    notice: bool = False
    """Fixed text from the runtime, which addresses no one whatever it quotes."""
    operator: bool = False
    """A person wrote it, through the command line or the dashboard, though a fleet's account may have posted it."""
    usage: Usage | None = None
    origin: Origin | None = None
    """On an item that an agent created, and on the claims of an item that has such relatives."""
    progress: PlanProgress | None = None
    """On the comment that shows an approved plan's progress."""
    step: StepOrigin | None = None
    """On an item that a plan created."""
    item_key: str | None = None
    """On a pull request: the item whose budget covers it."""
    text_digest: str | None = None
    """On a pull request: a digest of the description as the fleet wrote it, which a person's edit invalidates."""


class ParsedPost(Struct, frozen=True):
    """A posted text, split into the visible text, the handle in its marker, and its record."""

    text: str
    handle: str = ""
    record: Record | None = None
