"""What the composition root gives to every board."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runtime.domain.model.settings import Settings
from runtime.kernel import Bus
from runtime.state.budget_ledger import BudgetLedger
from runtime.state.comment_ledger import CommentLedger
from runtime.state.job_repository import JobRepository
from runtime.state.nudge_queue import NudgeQueue
from runtime.state.store.store import Store
from runtime.telemetry.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class TrackerDependencies:
    settings: Settings
    store: Store
    jobs: JobRepository
    comments: CommentLedger
    budgets: BudgetLedger
    nudges: NudgeQueue
    bus: Bus
    metrics: Metrics
    instance: str
    now: Callable[[], float]
    generate_key: Callable[[], str]
    dry_run: bool
    process_ids: Sequence[str] = ()
    """The processes that have run in this state directory. The last is this one."""
    observe_item: Callable[[str], None] = lambda key: None
    """Called with an item's key when the mirror has stored what may change its result."""
