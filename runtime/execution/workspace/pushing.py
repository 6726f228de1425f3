"""Pushes a workspace's last commit through the publish gate, and commits again if the remote has changed."""

from collections.abc import Callable
from dataclasses import dataclass

from runtime.domain.errors import PublishRefused, PushForbidden, PushRejected, RemoteUnavailable, WorkspaceError
from runtime.execution.git.cache import RemoteTips
from runtime.execution.git.failures import BranchMoved
from runtime.execution.workspace import upstream
from runtime.execution.workspace.committing import Committer
from runtime.execution.workspace.directory import RecordFile, WorkspaceRecord
from runtime.execution.workspace.inspection import WorkInspector
from runtime.execution.workspace.syncing import Synchronizer

_MAX_PUSH_ATTEMPTS = 5


@dataclass(frozen=True)
class Pusher:
    records: RecordFile
    synchronizer: Synchronizer
    committer: Committer
    inspector: WorkInspector

    async def push_work(self, allowed: Callable[[], bool]) -> bool:
        """See `Workspace.push`."""
        refusals: dict[str, BranchMoved] = {}
        for _ in range(_MAX_PUSH_ATTEMPTS):
            # The lease covers only the item's branch. This listing finds what a person removed from the base.
            tips, record = await self.synchronizer.sync_cache(), self.records.read()
            if record.saved in ("", record.published):
                return allowed()
            if record.saved_for != record.get_remote_version():
                await self.committer.commit_work(record.message, record.is_finished)
                continue
            try:
                return await self._push_commit(record, tips, allowed)
            except BranchMoved as error:
                if refusals.setdefault(tips.branch_commit, error) is not error:  # the branch had not moved after all
                    raise PushRejected(str(error)) from error
        raise RemoteUnavailable(f"{self.inspector.gate.branch} changed on the remote before each push.")

    async def _push_commit(self, record: WorkspaceRecord, tips: RemoteTips, allowed: Callable[[], bool]) -> bool:
        head, inspector = record.saved, self.inspector
        if not (record.live_commit or record.is_changed):
            return allowed()
        self.records.update(pushed=head)  # first, since the push may arrive although its reply does not
        try:
            is_pushed = await inspector.gate.push(inspector.source, inspector.build_proposal(head), tips, allowed)
        except (WorkspaceError, PushForbidden) as error:
            self.records.update(pushed="")
            if isinstance(error, PublishRefused | PushRejected):
                raise type(error)(await inspector.add_rewrite_remedy(error, head)) from error
            raise
        if is_pushed:
            self.records.write(upstream.apply_push(self.records.read(), head))
        else:
            self.records.update(pushed="")
        return is_pushed
