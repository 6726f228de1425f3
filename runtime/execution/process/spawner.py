"""Starts tagged process trees, and ends each of them: when its block exits, or at the next start after a crash."""

import ctypes
import secrets
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from signal import Signals
from typing import Self

import anyio
import psutil
from anyio.abc import Process

from runtime.domain.errors import AgentError
from runtime.execution.process import tree
from runtime.execution.process.pool import SupervisorPool
from runtime.execution.process.session import open_session_leader
from runtime.execution.process.supervised import SupervisedProcess
from runtime.execution.process.table import list_trees

_TERMINATE_TIMEOUT = 2
"""Seconds between SIGTERM and SIGKILL."""
_PR_GET_DUMPABLE, _PR_SET_DUMPABLE = 3, 4


class Spawner(anyio.AsyncContextManagerMixin):
    """Entering it kills what an earlier process with the same `instance` id left running."""

    def __init__(self, instance: str) -> None:
        self._instance = instance
        self._sessions: set[int] = set()
        self._pool = SupervisorPool({tree.TAG_VARIABLE: f"{instance}/supervisor"})

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncGenerator[Self]:
        await tree.kill_all(partial(tree.find_instance_processes, self._instance))
        async with self._pool:
            yield self

    @asynccontextmanager
    async def spawn(
        self,
        command: Sequence[str],
        directory: Path,
        environment: Mapping[str, str],
        inherited_fds: Sequence[int] = (),
        *,
        is_bubblewrap: bool,
    ) -> AsyncIterator[Process]:
        """Run `command`. Unless it is bubblewrap, which alone can have `inherited_fds`, it gets a supervisor.

        On Linux, both kill the program's descendants when it exits.
        """
        tag = f"{self._instance}/{secrets.randbits(30)}"
        environment = {**environment, tree.TAG_VARIABLE: tag}
        async with AsyncExitStack() as stack:
            try:
                leader: Process = await stack.enter_async_context(
                    open_session_leader(command, directory, environment, inherited_fds)
                    if is_bubblewrap
                    else self._pool.open_process(command, directory, environment)
                )
            except (OSError, ValueError) as error:
                raise AgentError(f"{command[0]} could not be started: {error}") from error
            self._sessions.add(leader.pid)
            stack.callback(self._sessions.discard, leader.pid)
            try:
                yield leader
            finally:
                with anyio.CancelScope(shield=True):
                    await self._terminate_tree(leader, tag, is_bubblewrap)

    async def _terminate_tree(self, leader: Process, tag: str, is_bubblewrap: bool) -> None:
        find = partial(self._find_processes, leader, tag)
        descendants = set()
        if leader.returncode is None:
            descendants = find()
            # Bubblewrap kills the program at once if it is signalled itself, so only while there is just its init.
            if is_bubblewrap and len(descendants) < 2:
                with suppress(ProcessLookupError):
                    leader.terminate()
            tree.send_signal(descendants, Signals.SIGTERM)
            with anyio.move_on_after(_TERMINATE_TIMEOUT):
                await leader.wait()
        if leader.returncode is None:
            # The supervisor is killed last, so that it inherits whatever forks in the meantime.
            tree.send_signal(find(), Signals.SIGKILL)
            with anyio.move_on_after(_TERMINATE_TIMEOUT):
                await leader.wait()
        if leader.returncode is None:
            with suppress(ProcessLookupError), anyio.move_on_after(_TERMINATE_TIMEOUT):
                descendants |= find()
                leader.kill()
                await leader.wait()
        if not (isinstance(leader, SupervisedProcess) and leader.has_ended_tree):
            await tree.kill_all(find, descendants)

    def _find_processes(self, leader: Process, tag: str) -> set[psutil.Process]:
        """Return the processes of `leader`'s command, without `leader`."""
        code = leader.returncode
        if sys.platform == "linux" and code is None:  # it inherits every orphan, so no environment has to be read
            members = list_trees([leader.pid], self._sessions - {leader.pid})[leader.pid]
            return tree.list_running(member.pid for member in members)
        sessions = tree.list_sessions()
        is_pid_reused = code is not None and leader.pid in sessions
        sessions.pop(leader.pid, None)
        own = {pid for pid, session in sessions.items() if session == leader.pid and not is_pid_reused}
        if sys.platform == "linux" and code is not None and code >= 0:
            # The supervisor has killed the rest. Only bubblewrap's init may remain, until its namespace is empty.
            return tree.list_running(own)
        candidates = tree.list_running(own | {pid for pid in sessions if sessions[pid] not in self._sessions})
        roots = (process for process in candidates if process.pid in own or tree.read_tag(process) == tag)
        return tree.add_descendants(roots, candidates)


@contextmanager
def make_undumpable() -> Iterator[None]:
    """Hide this process's environment and memory from other processes of the same user."""
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    previous = prctl(_PR_GET_DUMPABLE)
    prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))
    try:
        yield
    finally:
        prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(previous))
