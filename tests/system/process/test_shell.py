"""Commands that share one shell behave as if each had a process of its own."""

import io
import os
import shutil
from pathlib import Path

import anyio
import pytest

from runtime.domain.errors import WorkspaceError
from runtime.execution.concurrency import run_both
from runtime.execution.git.command import Git
from runtime.execution.process.session import open_session_leader
from runtime.execution.process.shell import Shell

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[name for name in ("sh", "bash") if shutil.which(name)])
async def shell(request):
    async with open_session_leader([request.param], Path("/"), {"PATH": os.defpath}) as process:
        yield Shell(process)


async def run_command(shell, *command, stdin=b""):
    output, errors = io.BytesIO(), io.BytesIO()
    code = await shell.run_command(command, output.write, errors.write, [stdin])
    return code, output.getvalue(), errors.getvalue()


async def test_arguments_and_streams_are_passed_unchanged(shell):
    data = b"-n %s\x001\\0" + bytes(range(256)) * 300
    assert await run_command(shell, "cat", stdin=data) == (0, data, b"")
    assert await run_command(shell, "cat") == (0, b"", b"")
    assert await run_command(shell, "false", stdin=data) == (1, b"", b"")
    argument = "it's $HOME `id` *\n; caf\udce9"
    result = await run_command(shell, "sh", "-c", 'printf %s "$0" >&2; exit 130', argument)
    assert result == (130, b"", os.fsencode(argument))
    with pytest.raises(OSError, match="null byte"):
        await run_command(shell, "echo", "a\0b")


async def test_concurrent_commands_get_their_own_output(shell):
    results = await run_both(lambda: run_command(shell, "echo", "1"), lambda: run_command(shell, "echo", "2"))
    assert results == ((0, b"1\n", b""), (0, b"2\n", b""))


async def test_nothing_runs_after_an_interrupted_command(shell):
    with anyio.CancelScope() as scope:
        await shell.run_command(["yes"], lambda _: scope.cancel(), print, [])
    assert await run_command(shell, "echo") == (None, b"", b"")


def create_wrapped_git(wrapper):
    return Git(lambda command: open_session_leader(["sh", "-c", wrapper, "sh", *command], Path("/"), os.environ))


async def test_a_shell_that_fails_to_start_reports_its_error():
    git = create_wrapped_git("echo no namespace >&2; exit 1")
    with pytest.raises(WorkspaceError, match="no namespace"):
        async with git.share_sandbox():
            await git("version")


@pytest.mark.parametrize("wrapper", ['"$@" 2>&1', '("$@" 2>/dev/null); exit $?', '"$@" | sed s/a/a/'])
async def test_git_works_in_a_wrapper_that_redirects_or_buffers_a_stream(wrapper, monkeypatch):
    monkeypatch.setattr("runtime.execution.process.shell._START_TIMEOUT", 0.2)
    monkeypatch.setattr("runtime.execution.process.shell._STDERR_TIMEOUT", 0.2)
    git = create_wrapped_git(wrapper)
    with anyio.fail_after(30):
        async with git.share_sandbox():
            assert [await git("check-ref-format", "--normalize", ref) for ref in ("a//b", "c//d")] == ["a/b", "c/d"]


async def test_the_end_of_the_shell_is_an_error(shell):
    with pytest.raises(OSError, match="has ended"):
        await run_command(shell, "exit")
    assert await run_command(shell, "echo") == (None, b"", b"")
