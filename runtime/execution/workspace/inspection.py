"""Decides before the push whether a commit can be published: the gate's findings, and the work that it omits.

This gives the agent an early refusal. It protects nothing: `PublishGate.push` inspects what it sends in any case.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from runtime.domain.errors import PublishRefused, WorkspaceError
from runtime.domain.ports.workspace import Approval
from runtime.domain.text.formatting import mask_secrets
from runtime.execution.concurrency import run_both
from runtime.execution.git import history
from runtime.execution.git.cache import RemoteTips
from runtime.execution.git.remote import Proposal
from runtime.execution.publish.gate import PublishGate
from runtime.execution.workspace.checkout import Checkout
from runtime.execution.workspace.directory import RecordFile
from runtime.execution.workspace.packs import PackSource
from runtime.execution.workspace.rewriting import create_reset_target
from runtime.execution.workspace.status import WorkTreeStatus
from runtime.execution.workspace.unpublished import list_omitted_work


class _GateInput(NamedTuple):
    """What the gate's result for a commit depends on, other than the commit's message, author and signature."""

    content: str
    """The ids of its tree and its parents."""
    proposal: Proposal
    tips: RemoteTips


@dataclass
class WorkInspector:
    gate: PublishGate
    checkout: Checkout
    records: RecordFile
    source: PackSource
    _accepted: dict[_GateInput, Approval | None] = field(default_factory=dict)
    _gitlinks: dict[str, list[str]] = field(default_factory=dict)
    """By `_GateInput.content`."""

    def forget_results(self) -> None:
        """Make the next `inspect_commit` read everything. Call this if the agent may have reworded a commit."""
        self._accepted.clear()
        self._gitlinks.clear()

    def build_proposal(self, head: str) -> Proposal:
        record = self.records.read()
        return Proposal(head=head, expected=record.branch_commit, removed=record.removed, contested=record.contested)

    async def inspect_commit(
        self, head: str, tips: RemoteTips, status: WorkTreeStatus | None, other_problems: list[str]
    ) -> Approval | None:
        """Raise one `PublishRefused` for the gate's findings, omitted work and `other_problems`.

        `status` is None for unfinished work, which may omit anything.
        """
        content = await self.checkout.git("rev-parse", f"{head}^{{tree}}", f"{head}^@") if head else ""
        gate_result, omissions = await run_both(
            partial(self._run_gate, head, content, tips), partial(self._describe_omitted_work, head, content, status)
        )
        approval, refusals = gate_result
        if problems := [*refusals, *omissions, *other_problems]:
            raise PublishRefused(mask_secrets("\n".join(problems), self.gate.policy.secrets))
        return approval

    async def _run_gate(self, head: str, content: str, tips: RemoteTips) -> tuple[Approval | None, list[str]]:
        if head in ("", tips.branch_commit) or (head == self.records.read().published and not tips.branch_commit):
            return None, []
        proposal = self.build_proposal(head)
        if (key := _GateInput(content, replace(proposal, head=""), tips)) not in self._accepted:
            try:
                self._accepted[key] = await self.gate.inspect(self.source, proposal, tips)
            except PublishRefused as refusal:
                return None, [await self.add_rewrite_remedy(refusal, head)]
        return self._accepted[key], []

    async def _describe_omitted_work(self, head: str, content: str, status: WorkTreeStatus | None) -> list[str]:
        if status is None:
            return []
        if content not in self._gitlinks:
            self._gitlinks[content] = await history.list_gitlinks(self.checkout.git, head) if head else []
        found = await list_omitted_work(self.checkout, self.records.read(), status, head, self._gitlinks[content])
        return [f"{work.description} would not be published. {work.remedy}" for work in found]

    async def add_rewrite_remedy(self, error: WorkspaceError, head: str) -> str:
        record = self.records.read()
        reset_target = await create_reset_target(self.checkout.git, head, [record.base_commit, record.live_commit])
        if not reset_target:
            return str(error)
        return (
            f"{error}\nEvery unpushed commit counts, not only the final files. If one of your own commits has the "
            f"cause, run `git reset {reset_target[:12]}`, which keeps your files, and then remove it."
        )
