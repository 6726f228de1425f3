"""Runs a repository's own commands in a clone: hooks, `verify`, and `git commit` with its git hooks."""

from dataclasses import replace

from runtime.domain.errors import AgentError, LimitExceeded, WorkspaceError
from runtime.domain.ports.executor import Launcher, ProcessContext
from runtime.domain.ports.gateway import HostLog, Phase
from runtime.execution.names import format_names
from runtime.execution.workspace.checkout import Checkout
from runtime.execution.workspace.directory import RecordFile, WorkspaceRecord
from runtime.execution.workspace.status import (
    StatusListing,
    WorkTreeStatus,
    list_agent_paths,
    list_setup_changes,
    read_listing,
)

_COMMIT_SETTINGS = ("-c", "commit.gpgSign=false", "-c", "gc.auto=0", "-c", "maintenance.auto=false")
_REMEDIES = {
    "setup": "Set-up reaches no link-local address, and only the loopback ports in `allow_hosts`.",
    "agent": "A host is allowed if the repository's `setup` used it, `allow_hosts` has it, or a person approved it.",
}
_PRE_COMMIT = ["git", "hook", "run", "--ignore-missing", "pre-commit"]


class ScriptRunner:
    def __init__(self, launcher: Launcher, context: ProcessContext, checkout: Checkout, records: RecordFile) -> None:
        self._launcher, self._context, self._checkout, self._records = launcher, context, checkout, records

    def create_context(self, phase: Phase) -> ProcessContext:
        """Return the context for one command, with an empty `HostLog`."""
        assert self._context.network is not None
        hosts = self._records.read().setup_hosts
        network = replace(self._context.network, phase=phase, setup_hosts=hosts, log=HostLog())
        return replace(self._context, network=network)

    async def run_script(self, description: str, script: str, timeout: float, phase: Phase = "agent") -> None:
        """Raise `WorkspaceError` if the shell command `script` fails."""
        if script:
            await self._run_command(description, ["/bin/sh", "-c", script], timeout, phase)

    async def run_setup(
        self,
        description: str,
        script: str,
        timeout: float,
        *,
        is_verify: bool = False,
        status: WorkTreeStatus | None = None,
    ) -> StatusListing | None:
        """Call `run_script`, and record the changes of `script` so that they are not attributed to the agent.

        `status` is the current one, if it is known. Return the listing after `script`, or None if that is empty.
        """
        if not script:
            return None
        record = await self.record_setup_changes()
        paths = list_agent_paths(status or await self._checkout.read_status(record), record)
        self._records.update(paths_before_setup=paths, is_verifying=is_verify)
        try:
            await self.run_script(description, script, timeout)
        except WorkspaceError:
            await self.record_setup_changes()
            raise
        listing = await read_listing(self._checkout.git)
        await self.record_setup_changes(listing)
        return listing

    async def record_all_changes(self) -> WorkspaceRecord:
        """Record every change in a new clone, where no agent has worked, as one that set-up made."""
        self._records.update(paths_before_setup=frozenset())
        return await self.record_setup_changes()

    async def record_setup_changes(self, listing: StatusListing | None = None) -> WorkspaceRecord:
        """Complete `run_setup`, which a crash or a cancellation may have interrupted."""
        if (record := self._records.read()).paths_before_setup is None:
            return record
        status = await self._checkout.read_status(record, listing)
        changes = await list_setup_changes(self._checkout.work, record, status)
        return self._records.update(setup_changes=changes, paths_before_setup=None, is_verifying=False)

    async def commit_index(self, message: str, tree: str, timeout: float, *, is_finished: bool) -> None:
        """Commit the index, which holds `tree`. A hook that formats files fails once, so the commit is retried.

        The message of unfinished work is the fleet's own, so no `commit-msg` hook checks it.
        """
        commit = ["git", *_COMMIT_SETTINGS, "commit", "--quiet", "--cleanup=whitespace", f"--message={message}"]
        commands = [commit] if is_finished else [_PRE_COMMIT, [*commit, "--no-verify"]]
        for is_retry in (False, True):
            try:
                for command in commands:
                    await self._run_command("`git commit`, which runs the repository's hooks,", command, timeout)
                return
            except LimitExceeded:
                raise
            except WorkspaceError as error:
                await self._checkout.stage_changes(await self._checkout.read_status(self._records.read()))
                if is_retry or await self._checkout.git("write-tree") == tree:
                    remedy = "Correct what it reports and commit the work yourself, with a message that it accepts."
                    raise WorkspaceError(f"{error}\nThe message was {message!r}. {remedy}") from error

    async def _run_command(self, description: str, command: list[str], timeout: float, phase: Phase = "agent") -> None:
        context = self.create_context(phase)
        assert context.network is not None
        hosts = context.network.log
        try:
            result = await self._launcher.run(command, context, timeout)
        except AgentError as error:
            raise WorkspaceError(f"{description} could not run: {error}") from error
        except LimitExceeded as error:
            raise LimitExceeded(f"{description} did not finish. {error}") from error
        if result.code != 0:
            outcome = f"did not finish in {timeout:g} seconds" if result.code is None else f"exited with {result.code}"
            output = f":\n{result.output[-4000:]}" if result.output else "."
            refusals = f"\nThe gateway refused {format_names(sorted(hosts.refused))}. {_REMEDIES[phase]}"
            raise WorkspaceError(f"{description} {outcome}{output}{refusals if hosts.refused else ''}")
        if phase == "setup":
            self._records.update(setup_hosts=tuple(sorted(hosts.used.union(context.network.setup_hosts))))
