"""Follows the branch of an item that is in review with no pull request, so that a person sees its current commit."""

from contextlib import suppress

import anyio

from actors.worker.handle import JobHandle
from runtime.agent.job_context import locate_branch
from runtime.api import Message
from runtime.domain.errors import RemoteUnavailable, WorkspaceError
from runtime.domain.model.messages import PullPollRequested
from runtime.domain.model.review_state import ReviewState
from runtime.domain.ports.workspace import BranchSource, BranchState


class BranchPoller:
    """The jobs of one repository share one listing of the remote for each `ci_interval`."""

    def __init__(self, handle: JobHandle) -> None:
        self._handle = handle
        self._poll_requested = anyio.Event()
        self._state: BranchState | None = None

    def handle_message(self, message: Message) -> None:
        if isinstance(message, PullPollRequested):
            self._poll_requested.set()

    async def follow_branch(self) -> None:
        handle = self._handle
        while isinstance(source := handle.binding.workspaces, BranchSource) and (
            branch := locate_branch(handle.services, handle.agent, handle.item, handle.job)
        ):
            self._poll_requested = anyio.Event()
            with suppress(WorkspaceError, RemoteUnavailable):  # the last known state stays
                self._state = await source.read_branch(branch, self._state, max_age=branch.repo.ci_interval)
                self._record_state(self._state)
            with anyio.move_on_after(branch.repo.ci_interval):
                await self._poll_requested.wait()

    def _record_state(self, state: BranchState) -> None:
        handle = self._handle
        review = ReviewState(
            run_serial=handle.attempt.run_serial,
            head=state.head or handle.job.review_head,
            base=state.base,
            base_commit=state.base_commit,
            mergeability=state.mergeability,
        )
        handle.update_delivery(review=review)
