"""The rows of the results ledger, which outlasts `keep`. docs/report.md defines the figures."""

from typing import Literal

from msgspec import Struct

from runtime.domain.model.accounts import ItemAccount
from runtime.domain.model.runs import RunKind

FinalOutcome = Literal["merged", "completed", "abandoned"]
ItemOutcome = Literal["merged", "completed", "abandoned", "waiting", "working"]
ItemOrder = Literal["recent", "cost", "waiting", "time-to-pull", "review-rounds"]


class ItemResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An item's outcome and its totals over all time."""

    key: str
    generation: int = 0
    """How many earlier items had `key`, as after a tracker was restored."""
    identity: str = ""
    """The item's `Entry.uid`."""
    kind: RunKind
    """`reply` until the item is claimed. `scheduled` is one agent's scheduled runs of one UTC day."""
    name: str = ""
    title: str = ""
    url: str = ""
    agent: str
    model: str = ""
    repository: str = ""
    outcome: ItemOutcome
    epoch: int = 0
    claim_key: str = ""
    """With `epoch`, of the last claim: the write key of its comment."""
    is_released: bool = False
    """That claim has ended, although the mirror may not show it yet."""
    started_at: float
    """The time of the first claim or charge."""
    claimed_at: float = 0
    changed_at: float
    """When `outcome` last changed. For a `kind` other than `work`, the time of the first charge."""
    charged_at: float = 0
    usd: float = 0
    tokens: int = 0
    run_count: int = 0
    unpriced_run_count: int = 0
    counted: dict[int, ItemAccount] = {}
    """The part of the item's budget account that the totals include, by `Usage.period`."""
    pull_key: str = ""
    pull_url: str = ""
    merged_count: int = 0
    seconds_to_pull: float | None = None
    waited_seconds: float = 0
    """Without the wait that began at `waiting_since`."""
    waiting_since: float | None = None
    review_rounds: int | None = None
    """None until the work is in review."""

    @property
    def group(self) -> str:
        """The group of the item's charges and endings."""
        return f"{self.key} {self.generation}"

    @property
    def has_ended(self) -> bool:
        return self.outcome not in ("waiting", "working")


class Charge(Struct, frozen=True, array_like=True):
    """What one agent spent on one item with one model, within one quarter of an hour."""

    at: float
    agent: str
    model: str
    repository: str
    usd: float = 0
    tokens: int = 0
    run_count: int = 0
    unpriced_run_count: int = 0


class Ending(Struct, frozen=True, array_like=True):
    """The outcome of one pull request, or of one claim that ended without any."""

    at: float
    agent: str
    model: str
    repository: str
    outcome: FinalOutcome
