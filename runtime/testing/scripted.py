"""An executor whose agents are Python functions, with workspaces and a git remote that live in memory."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

import anyio
import anyio.lowlevel

from runtime.domain.errors import PublishRefused, WorkspaceError
from runtime.domain.model.attachments import Image
from runtime.domain.model.diffs import FileDiff, PullDiff
from runtime.domain.model.runs import SavedSession
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.executor import Listener, ProcessContext, Provider, RunSpec, Session, TurnEnd
from runtime.domain.ports.gateway import GatewayListener
from runtime.domain.ports.tools import Result, ToolHost
from runtime.domain.ports.tracker import NoOptions
from runtime.domain.ports.workspace import (
    Approval,
    CommitResult,
    RefreshResult,
    Workspace,
    WorkspaceCommits,
    WorkspaceSource,
    WorkspaceSpec,
)


@dataclass
class Turn:
    """One prompt, and what an agent can do with it."""

    item: str
    prefix: str
    text: str
    model: str | None
    session: str
    listener: Listener
    files: dict[str, str]
    """The workspace. Change it to have something to publish."""
    traffic: GatewayListener
    """Call it as the gateway would, for model calls and refused hosts."""
    attachments: dict[str, bytes] = field(default_factory=dict)
    """The attachment directory, by path."""
    images: Sequence[Image] = ()
    mcp_servers: Sequence[str] = ()
    """The names of the team's servers that the run has."""
    results: list[Result] = field(default_factory=list)
    running: bool = True

    async def call(self, name: str, /, **arguments: Any) -> Result:
        self.results.append(result := await cast(ToolHost, self.listener).call(name, arguments))
        return result

    async def finish(self, summary: str = "") -> Result:
        return await self.call("finish", summary=summary or f"Finished {self.item}.")

    async def work(self, seconds: float) -> None:
        """Sleep for `seconds`, reporting activity each minute so that the run does not stall."""
        while seconds > 0:
            await anyio.sleep(min(seconds, 60))
            seconds -= 60
            self.listener.said("thought", ".")


TurnHandler = Callable[[Turn], Awaitable[object]]


class Script:
    """What the agents of one or more fleets do, and a record of what they were asked and what they pushed."""

    def __init__(self, on_push: Callable[[str], object] = lambda branch: None) -> None:
        self.turns: list[Turn] = []
        self.remote: dict[str, dict[str, str]] = {}
        """The files of each pushed branch."""
        self.repo_decisions: dict[str, str] = {}
        self.verify: Callable[[dict[str, str]], str] = lambda files: ""
        """Returns what is wrong with a workspace."""
        self.gate: Callable[[dict[str, str]], str] = lambda files: ""
        """Returns why the publish gate refuses a workspace."""
        self.on_push = on_push
        self.get_head: Callable[[str], str] = lambda branch: branch
        """Returns the commit of a pushed branch."""
        self.turn_counts: Counter[str] = Counter()
        self.plans: dict[str, Sequence[TurnHandler]] = {"*": [Turn.finish]}

    def plan(self, key: str, *turns: TurnHandler) -> None:
        """Set the handlers for `key`: an item's identifier, a prefix or "*". Prompt n uses handler n; the last
        repeats.
        """
        self.plans[key] = turns

    def prompts(self, item: str = "") -> list[Turn]:
        return [turn for turn in self.turns if item in ("", turn.item)]

    def provider(self, machine: Callable[[Path], Machine]) -> Provider:
        """`machine` finds a fleet's host by the directory of its fleet file."""
        return Provider(kind="scripted", options=NoOptions, create=lambda setup: machine(setup.folder))


class Machine:
    """The executor on one host. Its workspaces and sessions persist across a fleet's restart."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.workspaces: dict[str, dict[str, str]] = {}
        self.attachments: dict[str, dict[str, bytes]] = defaultdict(dict)
        self.sessions: set[str] = set()

    async def check(self) -> None:
        """There is no program to find."""

    def get_workspace_source(self) -> WorkspaceSource:
        return _WorkspaceSource(self)

    @asynccontextmanager
    async def open(self, run: RunSpec, listener: Listener) -> AsyncIterator[Session]:
        resumed = run.resume.id if run.resume and run.resume.id in self.sessions else ""
        name = resumed or f"session-{len(self.script.turns)}-{len(self.sessions)}"
        self.sessions.add(name)
        listener.remember(SavedSession(name))
        yield _Session(self, run, listener, name, remembers=bool(resumed))


@dataclass
class _Session:
    machine: Machine
    run: RunSpec
    listener: Listener
    name: str
    remembers: bool
    accepts_images: bool = True
    _scope: anyio.CancelScope | None = None

    async def prompt(self, text: str) -> TurnEnd:
        return await self.prompt_with_images(text, ())

    async def prompt_with_images(self, text: str, images: Sequence[Image]) -> TurnEnd:
        script, context = self.machine.script, self.run.place
        item, prefix = context.variables["BOARDMATE_ITEM"], context.variables["BOARDMATE_AGENT"]
        files = self.machine.workspaces[context.variables["directory"]]
        assert context.network and context.network.listener
        turn = Turn(item, prefix, text, self.run.model, self.name, self.listener, files, context.network.listener)
        turn.attachments, turn.images = self.machine.attachments[context.variables["directory"]], images
        turn.mcp_servers = [server.name for server in self.run.mcp_servers]
        script.turns.append(turn)
        script.turn_counts[item or prefix] += 1
        plan = script.plans.get(item) or script.plans.get(prefix) or script.plans["*"]
        self.remembers = True
        try:
            with anyio.CancelScope() as self._scope:
                await anyio.lowlevel.checkpoint()
                await plan[min(script.turn_counts[item or prefix], len(plan)) - 1](turn)
                return TurnEnd("ended")
            return TurnEnd("interrupted")
        finally:
            self._scope, turn.running = None, False

    async def interrupt(self) -> None:
        if self._scope:
            self._scope.cancel()


@dataclass
class _WorkspaceSource:
    machine: Machine

    async def open(self, spec: WorkspaceSpec) -> Workspace:
        self.machine.workspaces.setdefault(
            spec.name, dict(self.machine.script.remote.get(_get_remote_branch(spec), {}))
        )
        return _Workspace(self.machine, spec)

    async def find_existing(self, spec: WorkspaceSpec) -> Workspace | None:
        return _Workspace(self.machine, spec) if spec.name in self.machine.workspaces else None

    async def has_branch(self, spec: WorkspaceSpec) -> bool:
        return _get_remote_branch(spec) in self.machine.script.remote

    async def check(self, repo: RepoSettings, authorization: object) -> None:
        """The remote is always there."""

    async def check_push_access(self, repo: RepoSettings, authorization: object) -> None:
        """The remote accepts every credential."""

    async def read_markdown_files(
        self, repo: RepoSettings, authorization: object, directory: str
    ) -> Mapping[str, bytes]:
        return {name: text.encode() for name, text in self.machine.script.repo_decisions.items()}


def _get_remote_branch(spec: WorkspaceSpec) -> str:
    """Here a fork's branch is on the one remote too."""
    return spec.pull.branch if spec.pull else spec.branch


class _Workspace:
    def __init__(self, machine: Machine, spec: WorkspaceSpec) -> None:
        self.base = (spec.repo and spec.repo.base) or "main"
        variables = {**spec.variables, "directory": spec.name}
        self.process_context = ProcessContext(
            workspace=Path(spec.name), home=Path(), variables=variables, network=spec.network
        )
        self._branch = _get_remote_branch(spec)
        self._machine, self._script, self._spec, self._files = (
            machine,
            machine.script,
            spec,
            machine.workspaces[spec.name],
        )

    async def run_hook(self, name: Literal["before_run", "after_run"]) -> None:
        """There is no shell to run one in."""

    async def refresh(self, merge_base: bool = False) -> RefreshResult:
        for name, text in self._script.remote.get(self._branch, {}).items():
            self._files.setdefault(name, text)
        return RefreshResult(tuple(sorted(self._files)[:1]) if merge_base else ())

    async def read_diff(self) -> PullDiff | None:
        """Every file of the pushed branch counts as added."""
        branch = self._branch
        pushed = sorted(self._script.remote.get(branch, {}).items())
        counts = {name: max(len(text.splitlines()), 1) for name, text in pushed}
        files = (
            FileDiff(path=name, added_count=n, deleted_count=0, line_ranges=((1, n),)) for name, n in counts.items()
        )
        patch = "".join(f"+++ b/{name}\n{textwrap.indent(text, '+')}\n" for name, text in pushed)
        head = self._script.get_head(branch)
        return PullDiff(head=head, merge_base=self.base, files=tuple(files), file_count=len(pushed), patch=patch)

    async def read_commits(self) -> WorkspaceCommits | None:
        """Here the base has no files, and every other tree has one commit id."""
        return WorkspaceCommits("1" * 40 if self._files else "0" * 40, self.base, "0" * 40) if self._spec.repo else None

    async def add_files(self, files: Mapping[str, str]) -> None:
        self._files.update(files)

    async def add_attachment(self, name: str, content: bytes) -> str:
        self._machine.attachments[self._spec.name][path := f"/attachments/{name}"] = content
        return path

    async def prune_attachments(self, prefixes: Sequence[str]) -> dict[str, int]:
        files = self._machine.attachments[self._spec.name]
        for path in [path for path in files if not Path(path).name.startswith(tuple(prefixes))]:
            del files[path]
        return {path: len(content) for path, content in files.items()}

    async def check(self) -> None:
        if refusal := self._script.gate(self._files):
            raise PublishRefused(refusal)

    def _get_approval(self) -> Approval | None:
        """Here a pattern of `protected_paths` is a prefix."""
        pushed, repo = self._script.remote.get(self._branch, {}), self._spec.repo
        names = [name for name in self._files if repo and name.startswith(repo.protected_paths)]
        changes = [f"{name}: {self._files[name]}" for name in names if pushed.get(name) != self._files[name]]
        pending = tuple(change for change in changes if change not in self._spec.policy.approved)
        return Approval(pending, f"the work changes protected paths ({', '.join(pending)})") if pending else None

    async def commit(self, message: str, is_finished: bool = True, closes_item: bool = True) -> CommitResult:
        await anyio.lowlevel.checkpoint()
        await self.check()
        unchanged = self._script.remote.get(self._branch, {}) if self._spec.pull else {}
        is_changed = bool(self._spec.repo) and self._files != unchanged
        return CommitResult(repr(sorted(self._files.items())), is_changed, self._get_approval())

    async def verify(self) -> None:
        if problem := self._script.verify(self._files):
            raise WorkspaceError(problem)

    async def push(self, allowed: Callable[[], bool]) -> bool:
        await anyio.lowlevel.checkpoint()
        if approval := self._get_approval():
            raise PublishRefused(approval.description)
        if not allowed():
            return False
        if self._script.remote.get(self._branch) != self._files:
            self._script.remote[self._branch] = dict(self._files)
            self._script.on_push(self._branch)
        return True

    async def remove(self, force: bool = False) -> bool:
        if force or self._files == self._script.remote.get(self._branch, {}):
            self._machine.workspaces.pop(self._spec.name, None)
            self._machine.attachments.pop(self._spec.name, None)
        return self._spec.name not in self._machine.workspaces
