"""Starts processes in an executor's sandbox and environment, and guarantees their termination."""

import os
import shutil
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Literal, Self

import anyio
import anyio.to_thread
from anyio.abc import Process

from runtime.domain.errors import AgentError, SettingsError
from runtime.domain.model.settings import ExecutorSettings, McpServerSettings
from runtime.domain.ports.executor import AttachedServers, Completed, Launcher, ProcessContext
from runtime.domain.ports.gateway import NetworkAccess
from runtime.execution import setup_environment
from runtime.execution.agent_settings import AgentSettingsOverlay
from runtime.execution.gateway.gateway import Attachment, Gateway
from runtime.execution.gateway.sockets import raise_open_file_limit
from runtime.execution.layers import build_entry_command, read_origin, use_files
from runtime.execution.limits.monitor import ResourceMonitor
from runtime.execution.logins.rules import list_login_names
from runtime.execution.logins.sharing import SharedLogins
from runtime.execution.logins.store import get_login_directory
from runtime.execution.mcp_servers import attach_servers
from runtime.execution.process import environment
from runtime.execution.process.bubblewrap import Bubblewrap
from runtime.execution.process.files import copy_newer_files
from runtime.execution.process.output import TailBuffer, communicate, summarize_output
from runtime.execution.process.spawner import Spawner, make_undumpable


class LauncherFactory(anyio.AsyncContextManagerMixin):
    """One per fleet. Entering it kills the processes that an earlier fleet with the same `instance` left running."""

    def __init__(self, hidden: Sequence[Path], instance: str, state_dir: Path | None = None) -> None:
        """`state_dir` holds the executors' login files. If it is None, no process gets one."""
        self.hidden = hidden
        self.spawner = Spawner(instance)
        self.monitor = ResourceMonitor()
        self._state_dir = state_dir
        self._logins: dict[str, SharedLogins] = {}

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncGenerator[Self]:
        raise_open_file_limit()
        async with self.spawner:
            with make_undumpable():
                yield self

    def create_launcher(self, settings: ExecutorSettings) -> Launcher:
        if self._state_dir and settings.name not in self._logins:
            self._logins[settings.name] = SharedLogins(get_login_directory(self._state_dir, settings.name))
        return _ProcessLauncher(self, settings, self._logins.get(settings.name))


class _ProcessLauncher:
    def __init__(self, factory: LauncherFactory, settings: ExecutorSettings, logins: SharedLogins | None) -> None:
        self._factory = factory
        self._logins = logins
        self._settings = settings
        self._key = f"executors.{settings.name}"
        self._environment = environment.get_inherited_variables(settings)
        try:
            self._overlay = AgentSettingsOverlay(settings, self._environment)
            self._gateway = Gateway(settings, self._environment | self._overlay.variables)
        except SettingsError as error:
            raise SettingsError(f"{self._key}: {error}") from None
        self._bubblewrap = Bubblewrap(factory.hidden, settings) if settings.sandbox == "bubblewrap" else None

    @property
    def can_mount(self) -> bool:
        return self._bubblewrap is not None

    async def check(self) -> None:
        for name in self._list_logins():
            if (Path.home() / name).is_dir():
                raise SettingsError(f"{self._key}.login_files names the directory {name}; name the login file in it.")
        await self._gateway.preload()
        if self._settings.sandbox == "none":
            return
        with tempfile.TemporaryDirectory(prefix="boardmate-") as directory:
            context = ProcessContext(
                workspace=Path(directory, "work"), home=Path(directory, "home"), network=NetworkAccess()
            )
            context.workspace.mkdir()
            try:
                result = await self.run(["/bin/sh", "-c", ": > probe"], context, 60)
            except AgentError as error:
                cause = str(error)
            else:
                if result.code == 0 and (context.workspace / "probe").exists():
                    return
                cause = summarize_output(result.output) or "a test command did not write to its workspace"
        raise SettingsError(
            f"{self._key}.sandbox does not work here ({cause}): install bubblewrap (`apt install bubblewrap` or "
            "`dnf install bubblewrap`; it needs Linux with user namespaces), name a working wrapper command as a "
            'list, or set sandbox = "none" to run without a sandbox.'
        )

    @asynccontextmanager
    async def spawn(self, command: Sequence[str], place: ProcessContext) -> AsyncIterator[Process]:
        if not command:
            raise AgentError("the command is empty")
        variables, origin = dict(self._environment), None
        async with AsyncExitStack() as stack:
            if self._bubblewrap and (origin := read_origin(place.workspace.parent)):
                await stack.enter_async_context(use_files(place.workspace.parent))
                place = replace(place, variables={**place.variables, "GIT_CEILING_DIRECTORIES": str(origin)})
            if self._settings.sandbox != "none":
                await self._prepare_home(place.home)
                variables |= {"HOME": str(origin / place.home.name if origin else place.home), "TMPDIR": "/tmp"}
                place = _expose_attachments(place)
            variables |= {**self._overlay.variables, **place.variables}
            watched = await stack.enter_async_context(self._factory.monitor.watch(place))
            attachment = await stack.enter_async_context(self._gateway.attach(place.network, variables))
            command_line = self._build_command(command, place, attachment, origin)
            if self._logins and self._can_use_logins(place) and (names := self._list_logins()):
                await stack.enter_async_context(self._logins.lease_files(place.home, names))
            async with self._factory.spawner.spawn(
                command_line,
                place.workspace,
                attachment.variables,
                attachment.inherited_fds,
                is_bubblewrap=self._bubblewrap is not None,
            ) as child:
                watched.attach(child)
                yield child

    async def run(self, command: Sequence[str], place: ProcessContext, timeout: float) -> Completed:
        tail, code = TailBuffer(), None
        async with self.spawn(command, place) as process:
            with anyio.move_on_after(timeout):
                code = await communicate(process, tail, tail)
        return Completed(code, str(tail))

    def attach_mcp_servers(
        self, servers: Sequence[McpServerSettings], context: ProcessContext, base_directory: Path
    ) -> AbstractAsyncContextManager[AttachedServers]:
        if not servers:
            return nullcontext(AttachedServers(context, ()))
        return attach_servers(self, self._gateway, self._settings.name, servers, context, base_directory)

    def compute_setup_digest(self) -> str:
        return setup_environment.compute_environment_digest(self._settings, self._environment | self._overlay.variables)

    async def delete_home_copies(self, home: Path) -> None:
        names = self._list_home_paths("home_files")
        await anyio.to_thread.run_sync(setup_environment.delete_home_copies, Path.home(), home, names)

    def _build_command(
        self, command: Sequence[str], context: ProcessContext, attachment: Attachment, origin: Path | None
    ) -> list[str]:
        """Return `command` prefixed with bubblewrap or the operator's wrapper."""
        sandbox, variables = self._settings.sandbox, attachment.variables
        if not isinstance(sandbox, str):
            command = [*_expand_placeholders(sandbox, context, [*self._settings.readable, *context.readable]), *command]
        if self._bubblewrap is None:
            _find_program(command[0], context.workspace, variables["PATH"])  # a supervisor only prints the error
            return list(command)
        if (bwrap := shutil.which("bwrap")) is None:
            raise AgentError("bwrap is not on PATH")
        program = _find_program(command[0], context.workspace, variables["PATH"])
        command = [*attachment.command_prefix, program, *command[1:]]
        entry_command = build_entry_command(context.workspace.parent) if origin else []
        return [*entry_command, bwrap, *self._bubblewrap.build_arguments(command, context, variables, origin)]

    def _can_use_logins(self, context: ProcessContext) -> bool:
        """Return False without a sandbox, where a process uses the operator's home directory itself."""
        return self._settings.sandbox != "none" and context.network is not None and context.network.phase == "agent"

    def _list_logins(self) -> list[PurePath]:
        return list_login_names(self._list_home_paths("login_files"), self._list_home_paths("home_files"))

    def _list_home_paths(self, setting: Literal["home_files", "login_files"]) -> list[Path]:
        names = []
        for name in getattr(self._settings, setting):
            path = Path(os.path.normpath(Path.home() / os.path.expanduser(name)))
            if Path.home() not in path.parents:
                raise SettingsError(f"{self._key}.{setting} must name paths inside the home directory, not {name!r}.")
            if any(secret.is_relative_to(path) for secret in self._factory.hidden):
                raise SettingsError(f"{self._key}.{setting} names {name!r}, which holds the fleet's own files.")
            names.append(path.relative_to(Path.home()))
        return names

    async def _prepare_home(self, home: Path) -> None:
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            self._overlay.create_files(home)
            if self._settings.home_files:
                names = self._list_home_paths("home_files")
                await anyio.to_thread.run_sync(copy_newer_files, Path.home(), home, names, self._list_logins())
        except OSError as error:
            raise AgentError(f"the item's home directory could not be prepared: {error}") from error


def _expose_attachments(context: ProcessContext) -> ProcessContext:
    """Make the attachment directory readable. It is mounted even if empty, as files may arrive during the run."""
    if context.attachments is None or context.network is None or context.network.phase != "agent":
        return context
    try:
        context.attachments.mkdir(exist_ok=True)
    except OSError as error:
        raise AgentError(f"the attachment directory could not be created: {error}") from error
    return replace(context, readable=[*context.readable, context.attachments])


def _find_program(name: str, workspace: Path, search_path: str) -> str:
    """Return the path that `name` resolves to for a process that starts in `workspace` with `search_path` as PATH."""
    directories = os.pathsep.join(os.path.join(workspace, directory) for directory in search_path.split(os.pathsep))
    if (program := shutil.which(workspace / name if "/" in name else name, path=directories)) is None:
        raise AgentError(f"{name} could not be started: it was not found or is not executable")
    return str(program)


def _expand_placeholders(wrapper: Sequence[str], context: ProcessContext, readable: Sequence[Path]) -> list[str]:
    """Return `wrapper` with its placeholders expanded. An argument with `{readable}` is repeated for each path."""
    return [
        argument.replace("{workspace}", str(context.workspace))
        .replace("{home}", str(context.home))
        .replace("{readable}", str(path))
        for argument in wrapper
        for path in (readable if "{readable}" in argument else [Path()])
    ]
