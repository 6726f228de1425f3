"""What an actor or a run may use: the state owners, the boards and the executors, and the queries that span them."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, MutableMapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Protocol

import anyio
import structlog

from runtime.agent.prompts import Prompts
from runtime.agent.push_access import check_push_access, needs_push_access
from runtime.domain.model.decisions import Decision
from runtime.domain.model.jobs import Job
from runtime.domain.model.messages import RetryRequested
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.remotes import RemoteHealth
from runtime.domain.model.settings import AgentSettings, ExecutorSettings, RepoSettings, Settings
from runtime.domain.model.setup_cache import SetupWait
from runtime.domain.ports.executor import Executor, Launcher
from runtime.domain.ports.forge import Forge
from runtime.domain.ports.tools import Tool, ToolHost
from runtime.domain.ports.workspace import RemoteExecutor, WorkspaceSource, WorkspaceSpec
from runtime.domain.rules import budgets
from runtime.domain.text.formatting import mask_secrets, truncate_to_line
from runtime.kernel import Bus, Message, Ref
from runtime.state.budget_ledger import BudgetLedger
from runtime.state.circuit_breaker import CircuitBreaker
from runtime.state.comment_ledger import CommentLedger
from runtime.state.history import History
from runtime.state.job_repository import JobRepository
from runtime.state.leadership import Leadership
from runtime.state.memory import Memory
from runtime.state.nudge_queue import NudgeQueue
from runtime.state.reservations import Reservations
from runtime.telemetry.metrics import Metrics
from runtime.tracker.boards import Boards
from runtime.tracker.result_recorder import ResultRecorder
from runtime.tracker.tracking import Tracking

type DigestBuilder = Callable[[float, float, str], Awaitable[Nudge | None]]
"""Takes the start and the end of a period and the name of a time zone. Returns None if there is nothing to report."""
log = structlog.get_logger()


class Terminal(Protocol):
    async def ask(self, heading: str, question: str, options: Sequence[str], default: str) -> str: ...


class Storage(Protocol):
    """The part of the store that gives access to no table."""

    def get_storage_error(self) -> str | None: ...

    def open_values(self, namespace: str) -> MutableMapping[str, Any]: ...

    async def flush(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Mode:
    dry_run: bool = False
    once: bool = False
    """Stop when all remaining work waits for a person."""
    terminal: Terminal | None = None
    """Set when a person runs one item in the foreground. The fleet then keeps no status issue and watches nothing."""
    offline: bool = False
    """Opened for one operator action: only the store and the trackers are set up."""


@dataclass(frozen=True)
class ExecutorBinding:
    """An executor with its launcher and its source of workspaces."""

    settings: ExecutorSettings
    executor: Executor
    launcher: Launcher
    workspaces: WorkspaceSource
    tool_hint: str = ""
    pool: RemoteExecutor | None = None
    """The executor, if it runs agents on other hosts."""

    def reserve_host(self, spec: WorkspaceSpec, run: str = "") -> AbstractAsyncContextManager[bool]:
        """Every use of a workspace is inside one. See `RemoteExecutor.reserve_host`."""
        return self.pool.reserve_host(spec, run) if self.pool else nullcontext(False)


def get_pool_subject(executor: str) -> str:
    """Return the key in `Services.problems` that is set while runs wait for the hosts of `executor`."""
    return f"pool {executor}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Services:
    """Stored state changes only through its owners. The store's tables are not reachable from here."""

    jobs: JobRepository
    comments: CommentLedger
    budgets: BudgetLedger
    breaker: CircuitBreaker
    leadership: Leadership
    history: History
    nudges: NudgeQueue
    reservations: Reservations
    memory: Memory
    storage: Storage
    boards: Boards
    results: ResultRecorder
    bus: Bus
    metrics: Metrics
    prompts: Prompts
    executors: Mapping[str, ExecutorBinding]
    packs: Mapping[str, Sequence[Tool]]
    """The mounted tools, by tracker."""
    instance: str
    mode: Mode
    now: Callable[[], float]
    random: Random
    transcripts: Path | None
    runs: dict[str, ToolHost]
    """The runs in progress, by token."""
    problems: dict[str, str]
    """What the operator should know that concerns no single tracker, by subject."""
    unchecked_repos: set[str]
    """The names of the repositories that have not passed their start-up check yet."""
    pushable_remotes: set[tuple[str, int]] = field(default_factory=set)
    """Each repository's address, with the identity of a forge client whose credential was verified to push there."""
    setup_waits: dict[str, SetupWait] = field(default_factory=dict)
    """By the name of the workspace."""
    ready: anyio.Event
    stop: anyio.Event
    """Set it to stop the fleet."""
    generate_key: Callable[[], str]
    get_tools_url: Callable[[ExecutorSettings], str | None]
    list_actors: Callable[[], Sequence[Ref]]
    serve_http: Callable[[], Coroutine[Any, Any, None]] | None
    build_digest: DigestBuilder | None

    @property
    def settings(self) -> Settings:
        return self.boards.settings

    @property
    def tracking(self) -> Tracking:
        return Tracking(self.boards)

    def publish(self, message: Message) -> None:
        self.bus.publish(message)

    def is_standby_copy(self) -> bool:
        """Return True if this process owns no prefix, and another with the same instance id owns one."""
        prefixes = self.settings.agents
        return not any(map(self.leadership.is_owner, prefixes)) and any(map(self.boards.has_live_copy, prefixes))

    def log_decision(
        self, what: str, why: str, key: str = "", prefix: str = "", *, quiet: bool = False, at: float | None = None
    ) -> None:
        """Store a decision and its reason for `boardmate why`, and log it unless `quiet`. `at` defaults to now."""
        why = truncate_to_line(mask_secrets(why, self.settings.secrets), 500)
        self.history.add_decision(Decision(at=at or self.now(), key=key, prefix=prefix, what=what, why=why))
        if not quiet:
            subject = {"agent": prefix, "item": key and self.boards.get_reference(key)}
            log.info(f"{what}: {why}", **{name: value for name, value in subject.items() if value})

    def remove_orphaned_work(self) -> None:
        """Drop the jobs and comments of agents that left the fleet file. Their claims expire; their workspaces stay."""
        agents = self.settings.agents
        for job in self.jobs:
            if job.prefix not in agents or agents[job.prefix].tracker != job.tracker:
                log.warning(f"{job.prefix} no longer works on {job.tracker}, so {job.item_id} is left.")
                self.jobs.remove_job(job.key)
                self.results.observe_item(job.key)
        for pending in self.comments:
            if pending.prefix not in agents or pending.on.partition("/")[0] not in self.settings.trackers:
                self.comments.remove_pending(pending.key, pending.prefix, [pending.id])

    def select_executor(self, prefix: str) -> str:
        """Return the executor of the agent's next run: its own, or a `fallback` while that one's quota is spent."""
        return self.breaker.select_executor(self.settings.get_executor_chain(self.settings.agents[prefix].executor))

    def list_paused_repos(self) -> list[tuple[RepoSettings, RemoteHealth]]:
        """Return each paused remote once, although several repositories may have its `url`.

        A skipped repository is left out: it cannot be tested, and is reported as skipped.
        """
        boards, repos = self.boards, list[RepoSettings | None]()
        for name, prefix in {
            agent.repo: prefix for prefix, agent in self.settings.agents.items() if agent.repo
        }.items():
            table = self.settings.repos[name]
            if table.forge and boards[table.forge].repositories.is_organisation:
                ids, catalog = self.breaker.list_refusing_ids(table.forge), boards[table.forge].repositories
                repos += (boards.resolve_repo(table, each) for each in ids if not catalog.get_skip_reason(each))
            else:
                repos.append(boards.get_repo(prefix, None))
        unique = {repo.url: repo for repo in repos if repo}.values()
        return [(repo, health) for repo in unique if (health := self.breaker.get_remote_pause(repo))]

    def list_repo_jobs(self, repo: RepoSettings) -> list[Job]:
        return [job for job in self.jobs if (own := self.boards.get_repo(job.prefix, job.key)) and own.url == repo.url]

    def retry_pushes(self, repo: RepoSettings) -> None:
        """End the backoff of the finished work that waits for `repo`."""
        for job in self.list_repo_jobs(repo):
            if job.phase == "retrying" and job.attempt.outcome:
                self.publish(RetryRequested(job.key))

    def get_halt_reason(self) -> str | None:
        """Return why no agent may run, if the fleet is stopping or paused."""
        if self.stop.is_set():
            return "the fleet is stopping"
        return "the operator has paused the fleet" if self.breaker.is_fleet_paused() else None

    def find_exhausted_daily_budget(self, prefix: str, *, starting: bool) -> str | None:
        """Return the daily limit, the fleet's or its own, that stops the agent `prefix`, in words."""
        return budgets.find_exhausted_budget(
            self.budgets, self.settings, self.settings.agents[prefix], starting=starting
        )

    def get_git_authorizer(self, prefix: str) -> Callable[[], Awaitable[str]] | None:
        client = self._get_forge_client(prefix)
        return client.git_authorization if isinstance(client, Forge) else None

    async def ensure_push_access(
        self, agent: AgentSettings, repo: RepoSettings, workspaces: WorkspaceSource, *, is_sample: bool = False
    ) -> None:
        """Call `check_push_access` once for each repository and credential, and again while `repo` is paused."""
        client = self._get_forge_client(agent.prefix)
        is_verified = (repo.url, id(client)) in self.pushable_remotes and not self.breaker.get_remote_pause(repo)
        if needs_push_access(agent, repo) and not (is_verified or self.mode.dry_run):
            await check_push_access(workspaces, repo, client, is_sample=is_sample)
            if not is_sample:
                self.pushable_remotes.add((repo.url, id(client)))

    def _get_forge_client(self, prefix: str) -> object:
        forge = self.boards.get_forge(prefix)
        return forge.get_client(prefix) if forge else None
