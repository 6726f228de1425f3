"""A supervisor: runs commands as its children, one at a time, and kills every descendant when a command exits.

This is the parent of each command that bubblewrap does not confine. On Linux it is a child subreaper, so a daemon
remains its descendant after `setsid`, a double fork and a change of environment. It runs without site-packages.

Its stdin is a Unix socket to the fleet. A request is one byte that carries the command's three standard streams, then
`(command, directory, environment)` in `marshal` format. The replies are `START_REPLY` and `EXIT_REPLY`. If a
descendant may be left, the supervisor sends no `EXIT_REPLY`: it exits as the command did, and so is not reused.
"""

import ctypes
import errno
import marshal
import os
import signal
import socket
import struct
import sys
lazy import resource

START_REPLY = struct.Struct("128p")
"""Why the request is invalid, or an empty string. An `EXIT_REPLY` follows in both cases."""
EXIT_REPLY = struct.Struct("i")
"""The exit code, or the negated number of the signal that ended the command."""

_PR_SET_CHILD_SUBREAPER = 36
_HANDLED_SIGNALS = frozenset((signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD))
_NOT_STARTED = 127


def list_children() -> list[int]:
    children = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(name))
        except OSError, IndexError:  # the process has exited
            continue
    return children


def kill_descendants() -> bool:
    """Kill one generation at a time, as the next is reparented to this process. Return True if none is left."""
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        killed = []
        for pid in list_children():
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # it runs as another user
                continue
            killed.append(pid)
        if not killed:
            return False
        for pid in killed:
            os.waitpid(pid, 0)


def start_child(command: list[bytes], directory: bytes, environment: dict[bytes, bytes], streams: list[int]) -> int:
    """Return the child's pid, or 0 after reporting to its stderr. Raise `ValueError` for an invalid request."""
    for number in signal.sigpending() & _HANDLED_SIGNALS:  # these were meant for an earlier command
        signal.sigwait((number,))
    try:
        os.chdir(directory)
        os.putenv("PATH", environment.get(b"PATH", os.defpath))
        return os.posix_spawnp(
            command[0],
            command,
            environment,
            file_actions=[
                *((os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams)),
                *((os.POSIX_SPAWN_CLOSE, source) for source in streams),
            ],
            setpgroup=0,  # `kill 0` in the command must not reach this process
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
        )
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise ValueError(error.strerror) from None
        os.write(streams[2], command[0] + f" could not be started: {error.strerror}\n".encode())
        return 0
    finally:
        os.chdir("/")
        for stream in streams:  # so that the fleet sees the child close a pipe
            os.close(stream)


def wait_for_child(child: int) -> int:
    """Forward signals to `child` until it exits. Return its exit code, or the negated number of a signal."""
    while True:
        if (number := signal.sigwait(_HANDLED_SIGNALS)) != signal.SIGCHLD:
            os.kill(child, number)
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == child:
                return os.waitstatus_to_exitcode(exited[1])


def exit_with_status(code: int) -> None:
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, (-code,))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child has written its own core file
        signal.raise_signal(-code)
    os._exit(code)


def send_reply(channel: socket.socket, reply: bytes) -> None:
    try:
        channel.sendall(reply)
    except OSError:  # the fleet has died, and its next start finds the command's processes through this one
        return


def main() -> None:
    is_subreaper = sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # a signal that is ignored by default may be discarded
    channel = socket.socket(fileno=0)
    channel.setblocking(True)
    requests = channel.makefile("rb")
    while streams := socket.recv_fds(channel, 1, 3)[1]:
        command, directory, environment = marshal.load(requests)
        try:
            child, problem = start_child(command, directory, environment, streams), ""
        except ValueError as error:
            child, problem = 0, str(error)
        send_reply(channel, START_REPLY.pack(problem.encode(errors="replace")))
        code = wait_for_child(child) if child else _NOT_STARTED
        if not (kill_descendants() and is_subreaper):
            exit_with_status(code)
        send_reply(channel, EXIT_REPLY.pack(code))


if __name__ == "__main__":
    main()
