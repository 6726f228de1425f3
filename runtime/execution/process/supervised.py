"""The fleet's end of the protocol in `reaper.py`: a supervisor process, and one command that it runs."""

import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Self, override

import anyio
from anyio.abc import Process

from runtime.execution.process import reaper
from runtime.execution.process.pipes import PipeReader, PipeWriter
from runtime.execution.process.session import EXIT_TIMEOUT

_REAPER_COMMAND = (sys.executable, "-I", "-S", reaper.__file__)


@dataclass(frozen=True)
class Supervisor:
    process: Process
    channel: socket.socket

    @classmethod
    async def start(cls, environment: Mapping[str, str]) -> Self:
        """Start a supervisor in a session of its own, so that it does not receive the operator's Ctrl-C."""
        channel, peer = socket.socketpair()
        with peer, ExitStack() as on_error, anyio.CancelScope(shield=True):
            on_error.enter_context(channel).setblocking(False)
            process = await anyio.open_process(
                _REAPER_COMMAND,
                stdin=peer.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environment,
                start_new_session=True,
            )
            on_error.pop_all()
        return cls(process, channel)

    def peek_reply(self) -> bytes | None:
        """Return the unread `EXIT_REPLY`, None if there is none yet, or `b""` if the supervisor has exited."""
        try:
            return self.channel.recv(reaper.EXIT_REPLY.size, socket.MSG_PEEK)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    async def close(self) -> None:
        anyio.notify_closing(self.channel)
        self.channel.close()
        with suppress(ProcessLookupError):
            self.process.kill()
        with anyio.move_on_after(EXIT_TIMEOUT, shield=True):
            await self.process.aclose()


class SupervisedProcess(Process):
    """One command. `pid` is its supervisor's, which forwards SIGTERM, SIGINT and SIGHUP to it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._is_started = self._is_signalled = False
        self._reported_code: int | None = None
        self._reply_lock = threading.Lock()  # the resource monitor's thread reads `returncode`
        self._wait_lock = anyio.Lock(fast_acquire=True)
        self._stdin: PipeWriter | None = None
        self._stdout: PipeReader | None = None
        self._stderr: PipeReader | None = None

    async def start(self, command: Sequence[str], directory: Path, environment: Mapping[str, str]) -> None:
        """Raise `OSError`, or `ValueError` if an argument or a variable is invalid. Call `close_streams` afterwards."""
        channel = self._supervisor.channel
        request = (list(map(os.fsencode, command)), os.fsencode(directory.absolute()), _encode_variables(environment))
        unsent = memoryview(marshal.dumps(request))
        with ExitStack() as child_ends:
            child_stdin, descriptor = os.pipe()
            child_ends.callback(os.close, child_stdin)
            self._stdin = PipeWriter(descriptor)
            descriptor, child_stdout = os.pipe()
            child_ends.callback(os.close, child_stdout)
            self._stdout = PipeReader(descriptor)
            descriptor, child_stderr = os.pipe()
            child_ends.callback(os.close, child_stderr)
            self._stderr = PipeReader(descriptor)
            socket.send_fds(channel, [b"."], [child_stdin, child_stdout, child_stderr])
            while unsent:
                try:
                    unsent = unsent[channel.send(unsent) :]
                except BlockingIOError:
                    await anyio.wait_writable(channel)
            await anyio.wait_readable(channel)  # macOS may discard descriptors that are closed while in transit
        reply = channel.recv(reaper.START_REPLY.size)  # empty if the command has already killed its supervisor
        self._is_started = True
        if reply and (problem := reaper.START_REPLY.unpack(reply)[0]):
            raise ValueError(problem.decode(errors="replace"))

    @property
    def has_ended_tree(self) -> bool:
        """True once the supervisor has reported that no process of the command is left."""
        return self.returncode is not None and self._reported_code is not None

    def release_supervisor(self) -> bool:
        """Return True if the supervisor can run another command, and then consume its last reply."""
        if not self.has_ended_tree or self._is_signalled:
            return False
        self._supervisor.channel.recv(reaper.EXIT_REPLY.size)
        return True

    def close_streams(self) -> None:
        for stream in filter(None, (self._stdin, self._stdout, self._stderr)):
            stream.close()

    @override
    async def aclose(self) -> None:
        self.close_streams()
        await self.wait()

    @override
    async def wait(self) -> int:
        async with self._wait_lock:
            while (code := self.returncode) is None:
                if self._supervisor.peek_reply() == b"":
                    await self._supervisor.process.wait()
                else:
                    await anyio.wait_readable(self._supervisor.channel)
        return code

    @override
    def terminate(self) -> None:
        self.send_signal(Signals.SIGTERM)

    @override
    def kill(self) -> None:
        self.send_signal(Signals.SIGKILL)

    @override
    def send_signal(self, signal: Signals) -> None:
        if self.returncode is None:
            self._is_signalled = True
            self._supervisor.process.send_signal(signal)

    @property
    @override
    def pid(self) -> int:
        return self._supervisor.process.pid

    @property
    @override
    def returncode(self) -> int | None:
        """The reply stays unread, so that a task in `wait` still sees the channel become readable."""
        with self._reply_lock:
            if self._is_started and self._reported_code is None and (reply := self._supervisor.peek_reply()):
                (self._reported_code,) = reaper.EXIT_REPLY.unpack(reply)
        return self._supervisor.process.returncode if self._reported_code is None else self._reported_code

    @property
    @override
    def stdin(self) -> PipeWriter | None:
        return self._stdin

    @property
    @override
    def stdout(self) -> PipeReader | None:
        return self._stdout

    @property
    @override
    def stderr(self) -> PipeReader | None:
        return self._stderr


def _encode_variables(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
