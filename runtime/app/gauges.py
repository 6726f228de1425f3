"""The gauges, computed at each scrape from state that is in memory. A scrape never scans the board."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime import plugins
from runtime.agent.context import get_actor_kind
from runtime.control.fleet import Fleet
from runtime.control.repository_labels import get_repository_label
from runtime.domain.model.jobs import Phase
from runtime.domain.model.labels import PRIORITIES
from runtime.domain.model.runs import RunKind
from runtime.domain.rules.item_states import ITEM_STATES
from runtime.domain.rules.lifecycle import FINAL_PHASES, PERSON_PHASES
from runtime.telemetry.metrics import build_gauge
from runtime.tracker.board import UNREACHABLE, Board
from runtime.tracker.scopes import find_named_repository

_OUTCOMES = ("finished", "asked", "holdwanted", "failed", "postponed", "stopped")
_BUDGETS = {"usd": "daily_usd", "tokens": "daily_tokens", "runs": "daily_runs", "seconds": "daily_time"}


class Gauges(Collector):
    """Collect only on the fleet's event loop."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._started_at = fleet, fleet.now()
        self._initialize_counters()

    def _initialize_counters(self) -> None:
        """A counter that first appears at 1 shows no increase, so the first failure would raise no alert."""
        fleet, metrics = self._fleet, self._fleet.metrics
        for prefix in fleet.settings.agents:
            for metric in (metrics.usd, metrics.tokens, metrics.cycles):
                metric.labels(prefix)
            for kind in get_args(RunKind):
                for outcome in _OUTCOMES:
                    metrics.runs.labels(prefix, kind, outcome)
        for actor in plugins.list_kinds("actors"):
            metrics.restarts.labels(actor)
        for board in fleet.boards:
            for outcome in ("sent", "dropped", "failed"):
                metrics.writes.labels(board.name, outcome)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._collect_fleet()
        yield from self._collect_jobs()
        yield from self._collect_trackers()
        yield from self._collect_actors()

    def _collect_fleet(self) -> Iterator[GaugeMetricFamily]:
        fleet, store, settings = self._fleet, self._fleet.store, self._fleet.settings
        serving = fleet.ready.is_set() and not fleet.stop.is_set() and not store.get_storage_error()
        serving &= not any(board.credential_errors for board in fleet.boards)
        paused = not fleet.stop.is_set() and bool(fleet.get_halt_reason())
        yield build_gauge("ready", "1 while the fleet is in sync and can write its state directory.", "", {(): serving})
        yield build_gauge("paused", "1 while the operator has paused the fleet.", "", {(): paused})
        yield build_gauge("nudges_waiting", "Nudges that have not been delivered.", "", {(): len(list(store.nudges))})
        today = fleet.budgets.get_daily_spend()
        spent = {(name,): getattr(today, name) for name in _BUDGETS}
        limits = {(name,): getattr(settings.limits, key) for name, key in _BUDGETS.items()}
        yield build_gauge("daily_spent", "What the whole fleet has spent today, in UTC.", "budget", spent)
        yield build_gauge("daily_limit", "What the whole fleet may spend in a day.", "budget", limits)
        stopped = {(name,): fleet.breaker.get_executor_pause(name) is not None for name in fleet.executors}
        yield build_gauge(
            "executor_paused", "1 while it is paused: items failed alike, or its quota is spent.", "executor", stopped
        )
        counts = Counter(announcement.priority for announcement in fleet.boards.list_announcements())
        yield build_gauge("announcements", "Open announcements.", "priority", {(p,): counts[p] for p in PRIORITIES})

    def _collect_jobs(self) -> Iterator[GaugeMetricFamily]:
        fleet, agents, now = self._fleet, self._fleet.settings.agents, self._fleet.now()
        jobs: Counter[tuple[str, ...]] = Counter(
            {(prefix, phase): 0 for prefix in agents for phase in get_args(Phase) if phase not in FINAL_PHASES}
        )
        waits: dict[tuple[str, ...], float] = {(phase,): 0 for phase in sorted(PERSON_PHASES)}
        for job in fleet.jobs:
            if job.phase not in FINAL_PHASES:
                jobs[job.prefix, job.phase] += 1
            if job.phase in PERSON_PHASES:
                waits[job.phase,] = max(waits[job.phase,], now - job.since)
        yield build_gauge("jobs", "Items that an agent has, by their phase.", "agent phase", jobs)
        yield build_gauge(
            "longest_wait_seconds", "The longest wait for a person that is still going on.", "phase", waits
        )
        yield build_gauge("runs_active", "Agent runs in progress.", "", {(): len(fleet.runs)})
        owned = {(prefix,): fleet.leadership.is_owner(prefix) for prefix in agents}
        yield build_gauge(
            "agent_active", "1 while this instance owns the prefix, and is not its standby.", "agent", owned
        )
        blocked = {(prefix,): bool(fleet.boards.get_agent_blocker_reason(prefix)) for prefix in agents}
        yield build_gauge("agent_blocked", "1 while a CI-Blocker suspends all the agent's work.", "agent", blocked)
        yield build_gauge(
            "repository_blocked",
            "1 for each repository of an organisation that a CI-Blocker or a pause stops.",
            "tracker repository",
            dict.fromkeys(self._list_blocked_repositories(), 1),
        )

    def _list_blocked_repositories(self) -> list[tuple[str, str]]:
        boards = self._fleet.boards
        names = (each.condition.repo for each in boards.list_announcements() if each.priority == "CI-Blocker")
        locations = [find_named_repository(boards, name) for name in names]
        locations += (boards.locate_repo(repo) for repo, _ in self._fleet.list_paused_repos())
        return [
            (each.board.name, get_repository_label(self._fleet, each.repository.full_name))
            for each in locations
            if each and each.repository
        ]

    def _collect_trackers(self) -> Iterator[GaugeMetricFamily]:
        fleet, now = self._fleet, self._fleet.now()

        def build_per_tracker(name: str, description: str, value: Callable[[Board], float]) -> GaugeMetricFamily:
            return build_gauge(name, description, "tracker", {(board.name,): value(board) for board in fleet.boards})

        items = {
            (board.name, state): board.mirror.count_by_state[state] for board in fleet.boards for state in ITEM_STATES
        }
        yield build_gauge("items", "Open work items on the board, whoever has them.", "tracker state", items)
        yield build_per_tracker(
            "tracker_up", "0 while the tracker cannot be read.", lambda b: UNREACHABLE not in b.problems
        )
        yield build_per_tracker("tracker_problems", "Things that an operator should fix.", lambda b: len(b.problems))
        yield build_per_tracker(
            "poll_lag_seconds", "Since the last good poll began.", lambda b: now - (b.polled_at or self._started_at)
        )
        yield build_per_tracker("poll_interval_seconds", "The pause between polls.", lambda b: b.settings.poll_interval)
        yield build_per_tracker("outbox_depth", "Writes that wait to be sent.", lambda b: len(b.writes))
        yield build_per_tracker(
            "outbox_age_seconds",
            "How long the oldest write has waited.",
            lambda b: now - min((write.queued_at for write in b.writes), default=now),
        )
        yield build_per_tracker(
            "outbox_failed", "Writes that the tracker refused.", lambda b: len(fleet.store.failed.get_group(b.name))
        )

    def _collect_actors(self) -> Iterator[GaugeMetricFamily]:
        depths: Counter[tuple[str, ...]] = Counter()
        for ref in self._fleet.root.walk_tree() if self._fleet.root else ():
            depths[get_actor_kind(ref),] += len(ref.mailbox)
        yield build_gauge("mailbox_depth", "Messages that wait for the actors of a kind.", "kind", depths)
