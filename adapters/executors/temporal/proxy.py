"""The coordinator's proxies for a workspace and an agent on a runner. Each method is one request on the link."""

import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import anyio
import msgspec
from msgspec.structs import replace

from adapters.executors.temporal import messages
from adapters.executors.temporal.link import Link, replace_surrogates
from adapters.executors.temporal.messages import Hello, Request, TurnResult, WorkspaceInfo, WorkspaceMethod
from adapters.executors.temporal.relay import GitRelay
from adapters.executors.temporal.traffic import handle_traffic_request
from runtime.api import (
    BoardmateError,
    Image,
    Listener,
    NetworkAccess,
    ProcessContext,
    RunSpec,
    Session,
    ToolHost,
    TurnEnd,
)
from runtime.domain.model.diffs import PullDiff
from runtime.domain.ports.workspace import CommitResult, RefreshResult, WorkspaceCommits, WorkspaceSpec
from runtime.execution.workspace import Workspaces

STOP_TIMEOUT = 10
"""Seconds for the runner to stop an agent and report its final usage."""


@dataclass(frozen=True, kw_only=True)
class RemoteProcessContext(ProcessContext):
    proxy: RunnerProxy


class RunnerProxy:
    """The coordinator's view of a `RunnerSession`, for the lifetime of one link."""

    def __init__(self, link: Link, hello: Hello, spec: WorkspaceSpec, workspaces: Workspaces) -> None:
        self.link, self.host_id, self.spec = link, hello.host_id, spec
        self.agent_id = hello.agent_id
        """The agent that had a turn when the link opened. It is cleared by any other use of the workspace."""
        self.git_relay = GitRelay(link, spec, workspaces.get_cache(spec.repo)) if spec.repo else None
        self._run_attached = anyio.Event()
        self._run: tuple[str, Listener, ToolHost] | None = None

    async def attach_workspace(self, mode: Literal["existing", "open", "recreate"]) -> WorkspaceInfo | None:
        spec = self.spec
        # The URL may contain a password.
        repo = msgspec.to_builtins(replace(spec.repo, url=""), enc_hook=float) if spec.repo else None
        request = messages.AttachWorkspace(
            mode=mode,
            name=spec.name,
            variables=dict(spec.variables),
            repo=repo,
            branch=spec.branch,
            author=spec.author,
            is_signed=spec.sign_commit is not None,
            item_identity=spec.item_identity,
            limits=spec.limits,
            references=list(spec.policy.references),
            approved=list(spec.policy.approved),
            pull=spec.pull,
            is_append_only=spec.policy.is_append_only,
        )
        info = await self.link.call(request, object)
        return None if info is None else msgspec.convert(info, WorkspaceInfo)

    @asynccontextmanager
    async def open_session(
        self, run: RunSpec, listener: Listener, should_detach: Callable[[], bool]
    ) -> AsyncIterator[Session]:
        assert run.tools is not None
        rejoined_id, self.agent_id = self.agent_id, None
        agent_id = rejoined_id or secrets.token_hex(8)
        self._run = agent_id, listener, run.tools
        self._run_attached.set()
        try:
            session = RemoteSession(self.link)
            if not rejoined_id:
                tools = {
                    name: messages.ToolDescription(tool.description, _encode_schema(tool.arguments))
                    for name, tool in run.tools.tools.items()
                }
                servers = msgspec.to_builtins(list(run.remote_mcp_servers), enc_hook=float)
                request = messages.StartAgent(agent_id, run.model, run.resume, tools, servers)
                await session.send_request(request)
            yield session
        finally:
            if not should_detach():
                with anyio.move_on_after(STOP_TIMEOUT, shield=True), suppress(BoardmateError):
                    await self.link.call(messages.StopAgent(), object)
            # Later reports stay unacknowledged, so the runner resends them to the next coordinator.
            self._run, self._run_attached = None, anyio.Event()

    async def handle_request(self, request: Request) -> object:
        match request:
            case messages.AgentReport() | messages.CallTool():
                while self._run is None:
                    await self._run_attached.wait()
                agent_id, listener, tools = self._run
                if request.agent_id != agent_id:
                    return {"error": "This run has ended. End your turn now."}
                if isinstance(request, messages.CallTool):
                    return await tools.call(request.tool, request.arguments)
                _forward_report(listener, request)
                return None
            case messages.SignCommit(commit) if self.spec.sign_commit:
                return await self.spec.sign_commit(commit)
            case messages.ReportSetup(stage):
                if self.spec.report_setup:
                    await self.spec.report_setup(stage)
                return None
            case _ if isinstance(request, messages.TrafficRequest):
                return await handle_traffic_request(self.spec.network.listener, request)
            case _ if self.git_relay and isinstance(request, messages.GitRequest):
                return await self.git_relay.handle_request(request)
        raise BoardmateError(f"The coordinator does not accept {type(request).__name__} from this runner.")


def _forward_report(listener: Listener, report: messages.AgentReport) -> None:
    for kind, text in report.transcript:
        listener.said(kind, text)
    if report.session:
        listener.remember(report.session)
    listener.busy(report.tool_call_count)
    listener.spent(report.usd, report.tokens)


@cache
def _encode_schema(arguments: Any) -> bytes:
    return msgspec.json.encode(msgspec.json.schema(arguments))


@dataclass
class RemoteSession:
    link: Link
    remembers: bool = False
    accepts_images: bool = False

    async def prompt(self, text: str) -> TurnEnd:
        return await self.prompt_with_images(text, ())

    async def prompt_with_images(self, text: str, images: Sequence[Image]) -> TurnEnd:
        return await self.send_request(messages.Prompt(replace_surrogates(text), tuple(images)))

    async def send_request(self, request: messages.StartAgent | messages.Prompt) -> TurnEnd:
        result = await self.link.call(request, TurnResult)
        self.remembers, self.accepts_images = result.remembers, result.accepts_images
        return result.end

    async def interrupt(self) -> None:
        await self.link.call(messages.Interrupt(), object)


class RemoteWorkspace:
    def __init__(self, proxy: RunnerProxy, info: WorkspaceInfo, on_removed: Callable[[], object]) -> None:
        network = NetworkAccess(setup_hosts=info.setup_hosts)
        self.process_context = RemoteProcessContext(
            workspace=Path(info.path), home=Path(), network=network, proxy=proxy
        )
        self.base = info.base
        self._proxy, self._on_removed = proxy, on_removed

    async def _call_method[T](self, result_type: type[T], method: WorkspaceMethod, *arguments: object) -> T:
        self._proxy.agent_id = None
        return await self._proxy.link.call(messages.CallWorkspace(method, arguments), result_type)

    async def run_hook(self, name: Literal["before_run", "after_run"]) -> None:
        await self._call_method(object, "run_hook", name)

    async def refresh(self, merge_base: bool = False) -> RefreshResult:
        return await self._call_method(RefreshResult, "refresh", merge_base)

    async def read_diff(self) -> PullDiff | None:
        """Unlike the other methods, it leaves an agent that may be rejoined running."""
        diff = await self._proxy.link.call(messages.CallWorkspace("read_diff", ()), object)
        return None if diff is None else msgspec.convert(diff, PullDiff)

    async def read_commits(self) -> WorkspaceCommits | None:
        commits = await self._call_method(object, "read_commits")
        return None if commits is None else msgspec.convert(commits, WorkspaceCommits)

    async def add_files(self, files: Mapping[str, str]) -> None:
        await self._call_method(object, "add_files", {name: replace_surrogates(text) for name, text in files.items()})

    async def add_attachment(self, name: str, content: bytes) -> str:
        return await self._call_method(str, "add_attachment", name, content)

    async def prune_attachments(self, prefixes: Sequence[str]) -> dict[str, int]:
        return await self._call_method(dict[str, int], "prune_attachments", prefixes)

    async def check(self) -> None:
        await self._call_method(object, "check")

    async def commit(self, message: str, is_finished: bool = True, closes_item: bool = True) -> CommitResult:
        return await self._call_method(CommitResult, "commit", replace_surrogates(message), is_finished, closes_item)

    async def verify(self) -> None:
        await self._call_method(object, "verify")

    async def push(self, allowed: Callable[[], bool]) -> bool:
        if (git_relay := self._proxy.git_relay) is None:
            return allowed()
        git_relay.allowed, git_relay.has_pushed = allowed, False
        try:
            return await self._call_method(bool, "push") and (git_relay.has_pushed or allowed())
        finally:
            git_relay.allowed = None

    async def remove(self, force: bool = False) -> bool:
        if removed := await self._call_method(bool, "remove", force):
            self._on_removed()
        return removed
