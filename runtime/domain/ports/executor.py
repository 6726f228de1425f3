"""The executor port: how an adapter starts an agent process and exchanges turns with it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from anyio.abc import Process
from msgspec import Struct

from runtime.domain.model.attachments import Image
from runtime.domain.model.runs import SavedSession as SavedSession
from runtime.domain.model.settings import Limits, McpServerSettings, ServerSettings, Settings
from runtime.domain.ports.gateway import NetworkAccess
from runtime.domain.ports.tools import ToolHost


class ResourceLimits(Struct, frozen=True, kw_only=True):
    """The limits of one command and its descendants. `memory` and `disk` are in bytes."""

    memory: int
    disk: int
    processes: int

    @classmethod
    def from_settings(cls, limits: Limits) -> ResourceLimits:
        return cls(memory=int(limits.run_memory), disk=int(limits.run_disk), processes=limits.run_processes)


DEFAULT_LIMITS = ResourceLimits.from_settings(Limits())


@dataclass(frozen=True, kw_only=True)
class ProcessContext:
    """The directories, environment, network access and limits of a process that the agent can influence."""

    workspace: Path
    home: Path
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to the allow-listed environment."""
    readable: Sequence[Path] = ()
    """Directories that the sandbox hides but this process may read, such as the shared git objects."""
    programs: Sequence[str] = ()
    """Programs and scripts that this process will start. The sandbox shows them, as it does those of its command."""
    attachments: Path | None = None
    """The directory of the item's attachments. It is readable if `network` has the phase `agent`."""
    network: NetworkAccess | None = None
    """If None, the process gets no model credential and, in the default sandbox, no network."""
    limits: ResourceLimits = DEFAULT_LIMITS


class Completed(Struct, frozen=True):
    code: int | None
    """The exit code, or None after a timeout."""
    output: str
    """The tail of stdout and stderr, interleaved."""


@dataclass(frozen=True, kw_only=True)
class HttpMcpEndpoint:
    """One of the team's MCP servers, at a gateway URL that needs no credential and works only during the run."""

    name: str
    url: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class StdioMcpProgram:
    """One of the team's MCP servers, which the agent starts in its sandbox."""

    name: str
    program: str
    """An absolute path."""
    arguments: Sequence[str] = field(repr=False)
    variables: Mapping[str, str] = field(repr=False)


class AttachedServers(NamedTuple):
    context: ProcessContext
    """For the process that uses `servers`."""
    servers: Sequence[HttpMcpEndpoint | StdioMcpProgram]


class Launcher(Protocol):
    """Starts processes with one executor's sandbox and environment."""

    async def check(self) -> None:
        """Raise `SettingsError`, with a remedy, if the sandbox does not work. Called at start-up."""

    def spawn(self, command: Sequence[str], place: ProcessContext) -> AbstractAsyncContextManager[Process]:
        """Start `command` with piped streams. On exit, even if cancelled, terminate it and its descendants.

        Raise `LimitExceeded` on exit if they were killed for exceeding `place.limits`.
        """

    async def run(self, command: Sequence[str], place: ProcessContext, timeout: float) -> Completed: ...

    def attach_mcp_servers(
        self, servers: Sequence[McpServerSettings], context: ProcessContext, base_directory: Path
    ) -> AbstractAsyncContextManager[AttachedServers]:
        """Make `servers` usable until the block ends. A path in their commands is relative to `base_directory`.

        Raise `SettingsError` if the sandbox lacks a program, or the process could read a credential that it must not.
        """


@runtime_checkable
class SetupLauncher(Protocol):
    """What a `Launcher` adds if its settings affect the prepared result of a repository's `setup`."""

    def compute_setup_digest(self) -> str:
        """Return a value that changes with the sandbox and the environment that `setup` would get."""

    async def delete_home_copies(self, home: Path) -> None:
        """Delete the operator's files that were copied to `home`. Raise `OSError`."""


@runtime_checkable
class MountingLauncher(Protocol):
    """An optional addition to `Launcher`. Without it, a workspace gets a copy of a prepared result."""

    @property
    def can_mount(self) -> bool:
        """True if the sandbox can show an overlay, and show a workspace at the path where its set-up ran."""


class Listener(Protocol):
    """Receives an agent's events. Every call also resets the run's stall timer."""

    def said(self, kind: Literal["message", "thought", "tool", "stderr"], text: str) -> None:
        """Append `text` to the transcript."""

    def spent(self, usd: float = 0, tokens: int = 0) -> None:
        """Record the usage since the last call. `tokens` excludes cache reads."""

    def busy(self, tool_calls: int) -> None:
        """Record the number of tool calls in progress. A long tool call does not count as a stall."""

    def remember(self, session: SavedSession) -> None:
        """Save `session` so that the next run can resume it. Called when it opens and whenever it changes."""


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    place: ProcessContext
    tools_url: str
    token: str = field(repr=False)
    model: str | None = None
    resume: SavedSession | None = None
    tools: ToolHost | None = None
    """The tools that `tools_url` serves, for an executor whose agent cannot reach that URL."""
    mcp_servers: Sequence[HttpMcpEndpoint | StdioMcpProgram] = ()
    """The team's servers, to pass to the agent beside the one at `tools_url`."""
    remote_mcp_servers: Sequence[McpServerSettings] = field(default=(), repr=False)
    """Only for a pool, in place of `mcp_servers`: their settings, with credentials, for the runner's gateway."""


class TurnEnd(Struct, frozen=True):
    reason: Literal["ended", "interrupted", "finished"]
    """`finished` is equivalent to a call of `finish` with `text` as the summary."""
    text: str = ""
    """The agent's last message."""


class Session(Protocol):
    @property
    def remembers(self) -> bool:
        """True if the agent has the earlier turns. Otherwise the next prompt repeats the whole context."""

    async def prompt(self, text: str) -> TurnEnd:
        """Run one turn. Raise `AgentError` if the agent fails.

        An empty `text` rejoins the turn in progress that `RemoteExecutor.reserve_host` found.
        """

    async def interrupt(self) -> None:
        """End the turn in progress, if any, as `interrupted`. The session stays open."""


@runtime_checkable
class ImageSession(Protocol):
    """What a `Session` adds if its agent may accept images."""

    @property
    def accepts_images(self) -> bool: ...

    async def prompt_with_images(self, text: str, images: Sequence[Image]) -> TurnEnd:
        """Like `Session.prompt`. `text` refers to `images` by their order."""


class Executor(Protocol):
    async def check(self) -> None:
        """Raise `SettingsError` if the agent's program cannot be found. Called at start-up."""

    def open(self, run: RunSpec, listener: Listener) -> AbstractAsyncContextManager[Session]:
        """Start the agent, resuming `run.resume` if possible. Raise `AgentError` if it cannot start."""


@dataclass(frozen=True, kw_only=True)
class Setup[Options]:
    name: str
    """The executor's name in the fleet file. Error messages refer to its keys as `executors.<name>.<key>`."""
    options: Options
    launcher: Launcher
    folder: Path = Path()
    """The base directory of relative paths."""


@dataclass(frozen=True, kw_only=True)
class RunnerSetup:
    """The arguments of `boardmate runner`."""

    settings: Settings
    """The only credentials in it are the executors'."""
    name: str
    slots: int
    folder: Path
    metrics: ServerSettings


@dataclass(frozen=True, kw_only=True)
class Provider:
    """The object that a `boardmate.executors` entry point names."""

    kind: str
    options: type[Struct]
    create: Callable[[Setup[Any]], Executor]
    tool_hint: str = ""
    """Prompt text that explains how to call the tools, for an agent that does not use MCP."""
    runs: Callable[[Any], str] | None = None
    """For a pool of hosts: returns, from its options, the name of the executor that the hosts start."""
    runner: Callable[[RunnerSetup], Awaitable[None]] | None = None
    """For a pool of hosts: runs one host until it receives a signal."""
