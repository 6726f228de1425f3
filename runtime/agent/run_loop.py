"""The loop of an actor whose runs belong to no job: request a slot, run, then retry, give up or wait for a budget.

A worker keeps its counts in the job, and follows the lifecycle table with the same `run_steps` and `decide_retry`.
"""

from collections.abc import Awaitable, Callable

import anyio

from runtime.agent.background_task import BackgroundTask
from runtime.agent.context import Context
from runtime.agent.pull_context import PullContext
from runtime.agent.run import Run
from runtime.agent.run_steps import run_in_temporary_workspace
from runtime.agent.slot import Slot
from runtime.agent.tools import select_tools
from runtime.domain.model.outcomes import Finished, Outcome, get_outcome_reason
from runtime.domain.model.runs import RunKind
from runtime.domain.rules import escalation, holds
from runtime.domain.rules.escalation import RetryDecision, RetryState


class RunLoop:
    """Calls `iterate`, which makes one run, as `task` while it holds `slot`. Pass every message to `slot`."""

    def __init__(self, context: Context, slot: Slot, budget_key: str, iterate: Callable[[], Awaitable[None]]) -> None:
        self._context, self._budget_key, self._iterate = context, budget_key, iterate
        self.slot, self.task = slot, BackgroundTask[None](context)
        self.state = RetryState()
        self.run: Run | None = None

    def start_if_due(self, *, is_due: bool) -> None:
        """Request the slot and then start an iteration if a run `is_due`, and otherwise release the slot."""
        if not is_due:
            self.slot.release()
        elif self.slot.is_held:
            self.task.start(self._iterate)
        else:
            self.slot.request()

    def find_exhausted_budget(self) -> str | None:
        return holds.find_budget_hold(
            self._context.budgets.get_item_spend(self._budget_key), self._context.agent.limits
        )

    async def execute_run(
        self,
        kind: RunKind,
        name: str,
        on_outcome: Callable[[Outcome], None],
        work_id: str | None = None,
        pull: PullContext | None = None,
    ) -> Outcome:
        """Make a run in the temporary workspace `name`, and release the slot. Success resets `state`."""
        context, agent = self._context, self._context.agent
        tools = select_tools(context, agent, kind, context.key)
        self.run = Run(context, agent, kind, tools, on_outcome, key=context.key, work_id=work_id, pull=pull)
        outcome = await run_in_temporary_workspace(self.run, name)
        self.run = None
        if isinstance(outcome, Finished):
            self.state = RetryState()
        self.slot.release()
        return outcome

    async def handle_failure(self, outcome: Outcome, attempt_count: int, max_attempts: int) -> RetryDecision:
        """Count the unsuccessful `outcome`, release the slot, and wait for the delay if the decision is to retry."""
        context, state = self._context, self.state
        fault_count = state.provider_fault_count + 1 if escalation.is_provider_fault(outcome) else 0
        state = RetryState(
            attempt_count, max(state.retry_count + 1, attempt_count), fault_count, get_outcome_reason(outcome)
        )
        decision = escalation.decide_retry(
            escalation.build_retry_policy(context.agent.limits.retry_backoff),
            state,
            outcome,
            max_attempts=max_attempts,
            exhausted_budget=self.find_exhausted_budget(),
            now=context.now(),
            jitter=context.random.random(),
        )
        self.state = state if decision.action == "retry" else RetryState()
        self.slot.release()
        if decision.action == "retry":
            await anyio.sleep(decision.delay)
        return decision
