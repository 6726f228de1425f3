"""One fleet instance as the operator's side sees it: its services, plus the store and the actor tree."""

from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from random import Random
from socket import socket
from typing import Any

import anyio

from runtime.agent.prompts import Prompts
from runtime.agent.services import DigestBuilder, ExecutorBinding, Mode, Services
from runtime.control.access import format_address
from runtime.domain.model.settings import ExecutorSettings, Settings
from runtime.domain.ports.tools import Tool
from runtime.kernel import Bus, Ref
from runtime.state.action_log import ActionLog
from runtime.state.budget_ledger import BudgetLedger
from runtime.state.circuit_breaker import CircuitBreaker
from runtime.state.comment_ledger import CommentLedger
from runtime.state.history import History
from runtime.state.job_repository import JobRepository
from runtime.state.leadership import Leadership
from runtime.state.memory import Memory
from runtime.state.nudge_queue import NudgeQueue
from runtime.state.reservations import Reservations
from runtime.state.store.store import Store
from runtime.telemetry.metrics import Metrics
from runtime.tracker.boards import Boards
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.result_recorder import ResultRecorder


class Fleet(Services):
    """No actor gets this object. The control API reads `store`, and writes only through the owners."""

    executors: dict[str, ExecutorBinding]
    packs: dict[str, Sequence[Tool]]
    root: Ref | None = None
    """The root of the actor tree, once the fleet runs."""
    listener: socket | None = None
    """The web server's socket, bound at start-up."""
    tools_listener: socket | None = None
    """Serves only the tools. It is the one port of the fleet that a restricted network reaches."""
    operator_token = ""
    """The control API's credential. While it is empty, the API refuses every request."""
    bind_executor: Callable[[ExecutorSettings], Coroutine[Any, Any, ExecutorBinding]]
    """Creates an executor, and checks its sandbox and its program."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        memory: Memory,
        mode: Mode,
        *,
        instance: str,
        now: Callable[[], float],
        random: Random,
        transcripts: Path | None,
        process_ids: Sequence[str] = (),
        serve_http: Callable[[], Coroutine[Any, Any, None]] | None = None,
        build_digest: DigestBuilder | None = None,
    ) -> None:
        self.store, bus, metrics = store, Bus(), Metrics()
        self.action_log = ActionLog(store, now)
        dependencies = TrackerDependencies(
            settings=settings,
            store=store,
            jobs=JobRepository(store),
            comments=CommentLedger(store),
            budgets=BudgetLedger(store, instance, now),
            nudges=NudgeQueue(store, bus, lambda: self.settings.secrets),
            bus=bus,
            metrics=metrics,
            instance=instance,
            now=now,
            generate_key=lambda: f"{random.getrandbits(56):014x}",
            dry_run=mode.dry_run,
            process_ids=process_ids,
            observe_item=lambda key: self.results.observe_item(key),
        )
        boards = Boards(dependencies)
        super().__init__(
            jobs=dependencies.jobs,
            comments=dependencies.comments,
            budgets=dependencies.budgets,
            breaker=CircuitBreaker(store, bus, now),
            leadership=Leadership(bus),
            history=History(store),
            nudges=dependencies.nudges,
            reservations=Reservations(),
            memory=memory,
            storage=store,
            boards=boards,
            results=ResultRecorder(boards),
            bus=bus,
            metrics=metrics,
            prompts=Prompts(),
            executors={},
            packs={},
            instance=instance,
            mode=mode,
            now=now,
            random=random,
            transcripts=transcripts,
            runs={},
            problems={},
            unchecked_repos=set(),
            ready=anyio.Event(),
            stop=anyio.Event(),
            generate_key=dependencies.generate_key,
            get_tools_url=self._get_tools_url,
            list_actors=lambda: list(self.root.walk_tree()) if self.root else [],
            serve_http=serve_http,
            build_digest=build_digest,
        )

    def _get_tools_url(self, executor: ExecutorSettings) -> str | None:
        listener = self.tools_listener if executor.is_network_restricted else self.listener
        return f"{format_address(listener)}/mcp" if listener else None
