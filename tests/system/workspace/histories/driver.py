"""Runs the history of one seed: the fleet's calls, with an agent's and a person's actions between them."""

import os
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import anyio

from runtime.domain.errors import PublishRefused, WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import PublishPolicy, WorkspaceSpec
from runtime.execution.workspace import Workspaces
from tests.support.sandbox import DirectLauncher
from tests.system.workspace.histories.agent import Agent
from tests.system.workspace.histories.oracle import SECRET, Oracle, Violation
from tests.system.workspace.histories.person import SUBMODULE, Person
from tests.system.workspace.histories.remote import BRANCH, BareRepository

_TEMPORARY_ROOT = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Outcome(NamedTuple):
    has_published: bool
    """Whether a finished run moved the remote branch."""
    violated_invariant: str | None
    report: str


class History:
    def __init__(self, seed, directory):
        self.lines, self.has_published = [], False
        self._random = random = Random(seed)
        # With only writes and commits, and no person, the gate has no reason to refuse.
        self._is_plain = seed % 20 == 0
        self._remaining_actions = random.randint(8, 14)
        self._has_submodule = random.random() < 0.15
        self._remote = BareRepository(directory / "remote.git")
        self._oracle = Oracle(self._remote)
        self._person = Person(random, self._remote, self._oracle)
        self._person.create_base(self._has_submodule)
        self._agent = Agent(random, self._oracle, self.lines.append)
        self._root = directory / "workspaces"
        self._workspaces = Workspaces(self._root)
        self._spec = WorkspaceSpec(
            name="item",
            launcher=DirectLauncher(),
            executor="direct",
            item_identity="item-1",
            repo=RepoSettings(url=str(self._remote.path), name="app"),
            branch=BRANCH,
            policy=PublishPolicy(secrets=[SECRET], references=["#1"]),
        )

    async def run(self):
        while self._remaining_actions > 0:
            await self._simulate_run()
            if self._random.random() < 0.3:
                self.lines.append("fleet: restart")
                self._workspaces = Workspaces(self._root)
        self._check_listed("work lost", await self._list_workspaces())

    async def _call_and_check(self, method, *arguments, **options):
        """Call and log a method of the port, then check the remote."""
        name = f"fleet: {method.__name__}({', '.join(f'{key}={value}' for key, value in options.items())})"
        try:
            result = await method(*arguments, **options)
        except WorkspaceError as error:
            self.lines.append(f"{name} raised {error!r}")
            if self._is_plain:
                raise Violation("plain work refused", error) from error
            self._oracle.check_remote()
            raise
        self.lines.append(name if result is None or method.__name__ == "open" else f"{name} -> {result}")
        self._oracle.check_remote()
        return result

    async def _list_workspaces(self):
        return await self._call_and_check(self._workspaces.list_workspaces, lambda executor_name: self._spec.launcher)

    def _check_listed(self, invariant, listing):
        context = self._agent.context
        self._oracle.check_listed(invariant, listing, os.path.relpath(context.home, context.workspace))

    def _interleave_person(self, probability, can_rewrite_base=True):
        if not self._is_plain and self._random.random() < probability:
            self._oracle.check_remote()
            self._remaining_actions -= 1
            self.lines.append(f"person: {self._person.perform_random_action(can_rewrite_base)}")

    async def _simulate_run(self):
        is_first_run = self._agent.context is None
        workspace = await self._call_and_check(self._workspaces.open, self._spec)
        self._agent.context = workspace.process_context
        workspace.process_context.home.mkdir(parents=True, exist_ok=True)
        ending = self._random.choices(["finish", "park", "hold", "cancel"], [12, 4, 2, 1])[0]
        try:
            refreshed = await self._call_and_check(workspace.refresh, merge_base=self._random.random() < 0.15)
            await workspace.run_hook("before_run")
        except WorkspaceError:
            self._remaining_actions -= 2
            ending = "hold"
        else:
            if (
                is_first_run
                and self._has_submodule
                and not (workspace.process_context.workspace / SUBMODULE / ".git").exists()
            ):
                raise Violation("submodule not checked out", SUBMODULE)
            self._simulate_agent(refreshed.conflicts)
        self.lines.append(f"fleet: {ending}")
        is_closed = ending == "cancel"
        with suppress(WorkspaceError):
            if ending == "finish":
                is_closed = await self._finish_item(workspace)
            else:
                await self._call_and_check(workspace.commit, "Save work in progress", is_finished=False)
                await self._push_work(workspace)
        self._interleave_person(0.5)
        # If actions remain after the removal, the item has been reopened.
        if is_closed or self._person.has_merged:
            self._person.has_merged = False
            if existing := await self._workspaces.find_existing(self._spec):
                await self._call_and_check(existing.remove)

    def _simulate_agent(self, conflicts):
        self._agent.perform_action(self._agent.resolve_conflicts, conflicts)
        for _ in range(self._random.randint(2, 5)):
            self._remaining_actions -= 1
            self._agent.perform_random_action(self._is_plain)
            self._interleave_person(0.08)

    async def _finish_item(self, workspace):
        """Return True if the item is done, because nothing changed."""
        try:
            await self._call_and_check(workspace.check)
        except PublishRefused:
            if self._random.random() < 0.7:
                self._agent.perform_action(self._agent.apply_remedies)
                await self._call_and_check(workspace.check)
        self._interleave_person(0.05)
        committed = await self._call_and_check(workspace.commit, "Finish the item")
        await workspace.verify()
        # With an approval pending, the item is held. The push below must then refuse, which the oracle checks.
        if committed.approval and not self._oracle.removed:
            raise Violation("approval required although nothing was removed", committed.approval.description)
        old_tip = self._remote.get_tip(BRANCH)
        if not await self._push_work(workspace):
            return False
        self.has_published |= committed.changed and self._remote.get_tip(BRANCH) not in (None, old_tip)
        if self._oracle.list_unpublished():
            # Only the files of a workspace that was archived may remain unpublished.
            others = [
                summary
                for summary in await self._list_workspaces()
                if summary.path != workspace.process_context.workspace
            ]
            self._check_listed("finished with unpublished work", others)
        return not committed.changed

    async def _push_work(self, workspace):
        self._interleave_person(0.12)
        is_allowed, call_count = self._random.random() < 0.97, 0

        def allow_push():
            nonlocal call_count
            call_count += 1
            if call_count == 1:
                self.lines.append(f"fleet: allowed() -> {is_allowed}")
                # A lease covers only the pushed ref, so no push can detect a rewrite of the base at this moment.
                self._interleave_person(0.15 if is_allowed else 0, can_rewrite_base=False)
            return is_allowed

        old_tip = self._remote.get_tip(BRANCH)
        is_pushed = await self._call_and_check(workspace.push, allow_push)
        if not is_allowed and self._remote.get_tip(BRANCH) != old_tip:
            raise Violation("pushed although not allowed", self._remote.get_tip(BRANCH))
        return is_pushed


def run_seed(seed, directory=None):
    """Run the history of `seed` in `directory`, or in a temporary directory, and return its `Outcome`."""
    if directory is None:
        with tempfile.TemporaryDirectory(prefix="history-", dir=_TEMPORARY_ROOT) as temporary:
            return run_seed(seed, Path(temporary))
    history, invariant, details = History(seed, directory.resolve()), None, "no violation"
    try:
        anyio.run(history.run)
    except Violation as violation:
        invariant, details = violation.invariant, str(violation)
    except Exception as error:
        invariant, details = f"unexpected {type(error).__name__}", traceback.format_exc()
    return Outcome(history.has_published, invariant, "\n    ".join([f"seed {seed}: {details}", *history.lines]))
