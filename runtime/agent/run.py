"""The state of one run of an agent, and the interface that its executor and its tools call."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import msgspec
import structlog
from msgspec.structs import replace

from runtime.agent.job_context import JobContext
from runtime.agent.job_messages import SessionChanged
from runtime.agent.progress import ProgressBuffer
from runtime.agent.prompt_builder import PromptBuilder
from runtime.agent.pull_context import PullContext
from runtime.agent.run_account import RunAccount
from runtime.agent.services import Services
from runtime.agent.traffic import RunTraffic
from runtime.domain.errors import BoardmateError, PublishRefused, RemoteUnavailable, WorkspaceError
from runtime.domain.model.items import Item
from runtime.domain.model.jobs import Job, JobAttempt
from runtime.domain.model.outcomes import Failed, Finished, Outcome, Postponed
from runtime.domain.model.preconditions import Guard
from runtime.domain.model.records import Spend
from runtime.domain.model.runs import RunKind, SavedSession
from runtime.domain.model.settings import AgentSettings
from runtime.domain.ports.gateway import NetworkAccess
from runtime.domain.ports.tools import Result, Tool
from runtime.domain.ports.workspace import Workspace
from runtime.domain.rules import escalation, host_requests
from runtime.domain.rules.hosts import HostPattern
from runtime.domain.text.formatting import mask_secrets, truncate_text
from runtime.domain.text.masking import mask_strings
from runtime.state import transcripts
from runtime.tracker.creation import CREATION_COUNTER

MAX_WRITES = 30
"""The maximum number of calls to writing tools in one run."""
MAX_REFUSALS = 4
"""The number of refusals by the publish gate at which a run fails."""
log = structlog.get_logger()


class Run:
    """The `ToolHost` and the executor's `Listener`. `agent` is a snapshot of the settings at the start of the run."""

    def __init__(
        self,
        services: Services,
        agent: AgentSettings,
        kind: RunKind,
        tools: Mapping[str, Tool],
        on_outcome: Callable[[Outcome], object],
        *,
        key: str = "",
        job_context: JobContext | None = None,
        work_id: str | None = None,
        pull: PullContext | None = None,
    ) -> None:
        attempt = job_context.job.attempt if job_context else JobAttempt()
        if attempt.outcome is None:  # finished work is verified where it was done
            agent = replace(agent, executor=services.select_executor(agent.prefix))
        self.services, self.agent, self.kind, self.tools, self.key = services, agent, kind, tools, key
        self.job_context = job_context
        self.pull = pull
        """The pull request that the run concerns. A job's is read once its workspace is ready."""
        self.id = services.generate_key()
        self.work_id = job_context.job.id if job_context else work_id or self.id
        """Shared by all attempts at one job or scheduled time, so that they do not repeat a tool's write."""
        self._on_outcome = on_outcome
        self.board, self.executor_binding = services.boards[agent.tracker], services.executors[agent.executor]
        models = self.executor_binding.settings.models
        self.model = models[escalation.get_model_tier(attempt.failed_count, models)] if models else None
        self.prompt_builder = PromptBuilder(services, agent, kind, key, job_context)
        path = services.transcripts and transcripts.get_path(services.transcripts, self.id)
        self.transcript = transcripts.Transcript(path, services.settings.secrets, services.now)
        self.progress = ProgressBuffer(services.settings.secrets)
        self.outcome: Outcome | None = None
        self.account = RunAccount(services, agent, key, self.work_id)
        self.traffic = RunTraffic(self)
        self.cancel_scope = anyio.CancelScope()
        """Cancelling it stops the agent."""
        self.wake_event = anyio.Event()
        self.last_activity_at = self.outcome_set_at = anyio.current_time()
        self.open_tool_call_count = 0
        self.floor: tuple[str, ...] = ()
        """The floor categories last passed to `decide`. They apply to the next question."""
        self.is_at_terminal = False
        """True while it waits for terminal input, which counts neither as a stall nor as agent time."""
        self._is_session_discarded = False
        self._write_count = 0
        self.workspace: Workspace | None = None
        """Set if its work is published."""
        self._refusal_count = 0
        self._check_lock = anyio.Lock()

    @property
    def item(self) -> Item | None:
        return self.board.mirror.item(self.key.partition("/")[2]) if self.key else None

    @property
    def job(self) -> Job | None:
        return self.job_context.job if self.job_context else None

    @property
    def network(self) -> NetworkAccess:
        return NetworkAccess(
            tools_url=self.services.get_tools_url(self.executor_binding.settings), listener=self.traffic
        )

    def guard(self) -> Guard | None:
        return self.job_context.build_guard() if self.job_context else None

    def wake_driver(self) -> None:
        """Make the driver check now whether to interrupt the turn."""
        self.wake_event.set()

    def set_outcome(self, outcome: Outcome) -> None:
        """Set `outcome`, unless one is set. `on_outcome` stores it at once, so that a crash repeats no work."""
        if self.outcome is None:
            outcome = mask_strings(outcome, self.services.settings.secrets)
            if isinstance(outcome, Finished) and self.job and self.pull:
                outcome = replace(outcome, is_posted=self.pull.has_posted(outcome.answers))
            if isinstance(outcome, Failed) and (storage_error := self.services.storage.get_storage_error()):
                outcome = Postponed(storage_error)
            self.outcome, self.outcome_set_at = outcome, anyio.current_time()
            self._on_outcome(outcome)
            self.wake_driver()

    async def check_work(self) -> str | None:
        """Return why the work cannot be published as it is. After `MAX_REFUSALS`, that fails the attempt."""
        if self.workspace is None or self.outcome is not None:
            return None
        try:
            async with self._check_lock:
                await self.workspace.check()
        except PublishRefused as error:
            refusal = mask_secrets(str(error), self.services.settings.secrets)
            self._refusal_count += 1
            if self._refusal_count >= MAX_REFUSALS:
                self.set_outcome(Failed("workspace", refusal))
            return refusal
        except WorkspaceError, RemoteUnavailable:
            pass  # the commit after the run raises the same error, and handles it
        return None

    def enforce_budgets(self) -> None:
        if reason := self.account.find_exhausted_budget():
            self.set_outcome(Postponed(reason))
            self.cancel_scope.cancel()

    def refuse_for_budget(self, reason: str) -> None:
        """Set the outcome now, so that the agent's reaction to HTTP 403 is ignored. The agent is not stopped yet."""
        if not (self.job and self.job.attempt.outcome):  # it may be verifying an earlier run's finished work
            self.set_outcome(Postponed(reason))

    def list_approved_hosts(self) -> list[HostPattern]:
        if (item := self.item) is None:
            return []
        notes = self.board.mirror.get_record_index(item.id).list_notes()
        return host_requests.list_approved_hosts(notes, self.job.claim.approved_hosts if self.job else ())

    def record_activity(self) -> None:
        """Restart the stall timeout."""
        self.last_activity_at = anyio.current_time()

    def said(self, kind: str, text: str) -> None:
        self.record_activity()
        self.transcript.add_text(kind, text)
        self.progress.add_text(kind, text)

    def spent(self, usd: float = 0, tokens: int = 0) -> None:
        self.record_activity()
        # A negative report must not reduce the spend.
        reported = Spend(usd=min(usd, 1e9) if usd > 0 else 0, tokens=min(max(tokens, 0), 2**40))
        if (spend := self.traffic.take_unmetered_spend(reported)) != Spend():
            self.account.charge_spend(spend)
            self.enforce_budgets()

    def busy(self, tool_calls: int) -> None:
        self.last_activity_at, self.open_tool_call_count = anyio.current_time(), tool_calls

    def remember(self, session: SavedSession) -> None:
        if self.job_context and not self._is_session_discarded:
            self.job_context.send(SessionChanged(session))

    def discard_session(self) -> None:
        """Give the next run a new session, although the agent may still report this one while it exits."""
        self._is_session_discarded = True
        if self.job_context:
            self.job_context.send(SessionChanged(None))

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        self.record_activity()
        try:
            arguments = json.loads(mask_secrets(json.dumps(dict(arguments)), self.services.settings.secrets))
            result = await self._call_tool(name, arguments)
        except msgspec.ValidationError as error:
            result = {"error": f"The arguments of {name} are wrong: {error}."}
        except BoardmateError as error:
            result = {"error": str(error)}
        except Exception as error:
            log.exception(f"The tool {name} failed.", agent=self.agent.prefix)
            result = {"error": f"The tool failed ({type(error).__name__})."}
        text = mask_secrets(msgspec.json.encode(dict(result)).decode(), self.services.settings.secrets)
        self.said("call", truncate_text(f"{name} {dict(arguments)!r} -> {text}", 8000))
        masked: Result = msgspec.json.decode(text)
        return masked

    async def _call_tool(self, name: str, arguments: Mapping[str, Any]) -> Result:
        if (tool := self.tools.get(name)) is None:
            raise BoardmateError(f"This run has no tool {name!r:.60}; it has {', '.join(self.tools)}.")
        if self.outcome is not None:
            raise BoardmateError("This run has ended. End your turn now.")
        checked = msgspec.convert(arguments, tool.arguments, strict=False)
        self._write_count += tool.writes
        if tool.writes and self._write_count > MAX_WRITES:
            raise BoardmateError(f"One run may write at most {MAX_WRITES} times. Put the rest in your summary.")
        with CREATION_COUNTER.set(self.account.count_created_item):
            return await tool.call(self, checked)
