import os
import signal
import subprocess
import sys
import uuid

import anyio
import psutil
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from runtime.domain.errors import AgentError, SettingsError
from runtime.domain.ports.executor import ProcessContext
from runtime.execution.launcher import LauncherFactory
from runtime.execution.process import pool, tree
from tests.support.executors import wait_until
from tests.support.sandbox import open_launcher, require_bubblewrap

pytestmark = pytest.mark.anyio

# Calls setsid, double-forks and ignores SIGTERM. With "untagged", it also clears its environment.
DAEMON_SCRIPT = """
import os, signal, sys
sys.stdin.readline()
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.execve("/bin/sh", ["sh", "-c", "echo $$; exec sleep 170"], {} if "untagged" in sys.argv else os.environ)
sys.stdin.read()
"""
FLEET_SCRIPT = """
import anyio, sys
from pathlib import Path
from runtime.domain.ports.executor import ProcessContext
from runtime.execution.launcher import LauncherFactory
from runtime.domain.model.settings import ExecutorSettings

async def main(instance, *daemon):
    async with LauncherFactory([], instance) as factory:
        launcher = factory.create_launcher(ExecutorSettings(kind="command", sandbox="none"))
        context = ProcessContext(workspace=Path(), home=Path())
        async with launcher.spawn([sys.executable, "-c", *daemon], context) as process:
            await process.stdin.send(b"go\\n")
            print((await process.stdout.receive()).decode(), end="", flush=True)
            await anyio.sleep(170)

anyio.run(main, *sys.argv[1:])
"""


def is_running(pid):
    return bool(tree.list_running([pid]))


@pytest.fixture
def context(tmp_path):
    (tmp_path / "state/item/work").mkdir(parents=True)
    return ProcessContext(
        workspace=tmp_path / "state/item/work", home=tmp_path / "state/item/home", variables={"ITEM": "12"}
    )


@pytest.fixture
async def launcher(tmp_path):
    async with open_launcher(tmp_path, sandbox="none") as launcher:
        yield launcher


@pytest.fixture
def unrelated_process():
    with subprocess.Popen(["sleep", "170"], start_new_session=True) as process:
        yield process
        process.kill()


async def start_daemon(process):
    await process.stdin.send(b"go\n")
    return int(await BufferedByteReceiveStream(process.stdout).receive_until(b"\n", 99))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_streams_transfer_more_than_the_pipe_buffer(launcher, context):
    data = os.urandom(1 << 20)
    async with launcher.spawn(["cat"], context) as process, anyio.create_task_group() as tasks:
        tasks.start_soon(process.stdin.send, data)
        assert await BufferedByteReceiveStream(process.stdout).receive_exactly(len(data)) == data
        await process.stdin.aclose()
        assert await process.wait() == 0


async def test_run_returns_the_exit_code_and_the_tail_of_both_streams(launcher, context):
    result = await launcher.run(["sh", "-c", "seq 100000; sleep 0.2; echo oops >&2; exit 3"], context, 60)
    assert result.code == 3
    assert "100000" in result.output and "oops" in result.output and len(result.output) <= 8192


async def test_run_terminates_a_process_after_its_timeout(launcher, context):
    assert (await launcher.run(["sleep", "170"], context, 0.1)).code is None


async def test_run_terminates_a_background_process_without_waiting_for_it(launcher, context):
    result = await launcher.run(["sh", "-c", "sleep 170 & echo $!"], context, 60)
    assert result.code == 0 and not is_running(int(result.output))


async def test_no_descriptor_is_left_open(launcher, context):
    await launcher.run(["true"], context, 60)
    before = len(os.listdir("/dev/fd"))
    for _ in range(5):
        await launcher.run(["true"], context, 60)
    await wait_until(lambda: len(os.listdir("/dev/fd")) <= before)  # the resource monitor may still be reading a file


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
async def test_only_allowed_variables_are_inherited(tmp_path, context, monkeypatch, sandbox):
    if sandbox == "bubblewrap":
        require_bubblewrap()
    fleet_variables = {
        "TRACKER_TOKEN": "x",
        "MODEL_KEY": "k",
        "LC_TIME": "C",
        "https_proxy": "http://me:pw@proxy.invalid",
    }
    for name, value in fleet_variables.items():
        monkeypatch.setenv(name, value)
    async with open_launcher(tmp_path, sandbox=sandbox, env=("MODEL_KEY",), set_env={"MODE": "m"}) as launcher:
        actual = dict(line.split("=", 1) for line in (await launcher.run(["env"], context, 60)).output.splitlines())
    home = os.environ["HOME"] if sandbox == "none" else str(context.home)
    assert actual.items() >= {"MODEL_KEY": "k", "LC_TIME": "C", "MODE": "m", "ITEM": "12", "HOME": home}.items()
    assert not actual.keys() & {"TRACKER_TOKEN", "https_proxy"}


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
@pytest.mark.parametrize("program", ["no-such-agent", "./missing"])
async def test_the_error_names_a_missing_program(tmp_path, context, sandbox, program):
    if sandbox == "bubblewrap":
        require_bubblewrap()
    async with open_launcher(tmp_path, sandbox=sandbox) as launcher:
        with pytest.raises(AgentError, match=f"{program} could not be started"):
            await launcher.run([program], context, 60)


@pytest.mark.parametrize("tag_mode", ["tagged", "untagged"] if sys.platform == "linux" else ["tagged"])
async def test_cancellation_kills_a_daemon_but_not_that_of_another_run(launcher, context, tag_mode):
    command = [sys.executable, "-c", DAEMON_SCRIPT, tag_mode]
    async with launcher.spawn(command, context) as other:
        with anyio.CancelScope() as scope:
            async with launcher.spawn(command, context) as process:
                daemon, other_daemon = await start_daemon(process), await start_daemon(other)
                scope.cancel()
                await anyio.sleep_forever()
        assert not is_running(daemon) and not psutil.Process(process.pid).children()
        assert is_running(other_daemon)
    assert not is_running(other_daemon)


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
async def test_a_process_can_handle_sigterm_and_no_descendant_survives(tmp_path, context, monkeypatch, sandbox):
    if sandbox == "bubblewrap":
        require_bubblewrap()
    monkeypatch.setattr("runtime.execution.process.spawner._TERMINATE_TIMEOUT", 60)
    script = "trap ': > cleaned-up; exit' TERM; (trap '' TERM; echo up; exec sleep 170) & wait"
    async with (
        open_launcher(tmp_path, sandbox=sandbox) as launcher,
        launcher.spawn(["sh", "-c", script], context) as process,
    ):
        await process.stdout.receive()
        descendants = psutil.Process(process.pid).children(recursive=True)
    assert (context.workspace / "cleaned-up").exists()
    assert descendants and not any(is_running(each.pid) for each in descendants)


@pytest.mark.parametrize("tag_mode", ["tagged", "untagged"] if sys.platform == "linux" else ["tagged"])
async def test_start_up_kills_the_orphans_of_a_killed_fleet(unrelated_process, tag_mode):
    instances, daemons = [uuid.uuid4().hex, uuid.uuid4().hex], []
    for instance in instances:
        command = [sys.executable, "-c", FLEET_SCRIPT, instance, DAEMON_SCRIPT + "signal.pause()", tag_mode]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as fleet:
            daemons.append(int(fleet.stdout.readline()))
            fleet.send_signal(signal.SIGKILL)
    assert [is_running(pid) for pid in daemons] == [True, True]
    async with LauncherFactory([], instances[0]):
        assert [is_running(pid) for pid in daemons] == [False, True]
    async with LauncherFactory([], instances[1]):
        assert not is_running(daemons[1])
    assert is_running(unrelated_process.pid)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a child subreaper")
async def test_a_daemon_without_the_tag_ends_when_its_program_exits(launcher, context):
    async with launcher.spawn([sys.executable, "-c", DAEMON_SCRIPT, "untagged"], context) as process:
        daemon = await start_daemon(process)
        await process.stdin.aclose()
        assert (await process.wait(), is_running(daemon)) == (0, False)


async def test_a_program_and_its_daemon_end_although_their_supervisor_was_killed(launcher, context):
    async with launcher.spawn([sys.executable, "-c", DAEMON_SCRIPT, "tagged"], context) as process:
        await start_daemon(process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        await process.wait()
    assert descendants and not any(is_running(each.pid) for each in descendants)


async def test_a_program_that_ignores_sigterm_is_killed(launcher, context, monkeypatch):
    monkeypatch.setattr("runtime.execution.process.spawner._TERMINATE_TIMEOUT", 0.1)
    async with launcher.spawn(["sh", "-c", "trap '' TERM; echo $$; exec sleep 170"], context) as process:
        program = int(await process.stdout.receive())
    assert not is_running(program) and not psutil.Process(process.pid).children()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGPIPE, signal.SIGINT])
async def test_the_signal_that_ended_a_program_is_reported(launcher, context, number):
    assert (await launcher.run(["sh", "-c", f"kill -{number.value} $$"], context, 60)).code == -number


async def test_terminate_reaches_the_program(launcher, context):
    async with launcher.spawn(["sh", "-c", "trap 'exit 7' TERM; echo up; sleep 170 & wait"], context) as process:
        await process.stdout.receive()
        process.terminate()
        assert await process.wait() == 7


async def test_closed_output_is_seen_while_the_program_runs(launcher, context):
    async with launcher.spawn(["sh", "-c", "exec sleep 170 >&-"], context) as process:
        assert ([chunk async for chunk in process.stdout], process.returncode) == ([], None)


async def test_the_error_names_a_script_with_a_missing_interpreter(launcher, context):
    (context.workspace / "agent").write_text("#!/no/such/interpreter\n")
    (context.workspace / "agent").chmod(0o755)
    result = await launcher.run(["./agent"], context, 60)
    assert (result.code, result.output) == (127, "./agent could not be started: No such file or directory")


async def get_supervisor_pid(launcher, context):
    return int((await launcher.run(["sh", "-c", "echo $PPID"], context, 60)).output)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a child subreaper")
async def test_a_supervisor_is_reused_and_passes_nothing_on_to_the_next_command(launcher, context, tmp_path):
    async with launcher.spawn(["sh", "-c", "echo up; exec sleep 170"], context) as first:
        await first.stdout.receive()
    os.kill(first.pid, signal.SIGTERM)
    script = "sleep 0.05; echo $PPID $PWD ${ITEM-unset}; ls /proc/$$/fd"
    result = await launcher.run(["sh", "-c", script], ProcessContext(workspace=tmp_path, home=tmp_path), 60)
    assert result.output.split() == [str(first.pid), str(tmp_path), "unset", "0", "1", "2"]
    assert (first.returncode, result.code) == (-signal.SIGTERM, 0)
    assert psutil.Process(first.pid).cwd() == "/"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a child subreaper")
async def test_an_idle_supervisor_that_was_killed_is_replaced(launcher, context):
    os.kill(pid := await get_supervisor_pid(launcher, context), signal.SIGKILL)
    await wait_until(lambda: not is_running(pid))
    assert await get_supervisor_pid(launcher, context) != pid


@pytest.mark.skipif(sys.platform != "linux", reason="needs a child subreaper")
async def test_idle_supervisors_are_closed_and_the_last_ends_with_the_fleet(tmp_path, context, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_TIMEOUT", 0.01)
    async with open_launcher(tmp_path, sandbox="none") as launcher:
        async with launcher.spawn(["cat"], context) as last, launcher.spawn(["cat"], context) as first:
            pass
        await wait_until(lambda: not is_running(first.pid))
        assert await get_supervisor_pid(launcher, context) == last.pid
    assert not is_running(last.pid)


async def test_a_stopped_supervisor_is_killed_with_its_program(launcher, context, monkeypatch):
    monkeypatch.setattr("runtime.execution.process.spawner._TERMINATE_TIMEOUT", 0.05)
    async with launcher.spawn(["sh", "-c", "trap '' TERM; echo $$; exec sleep 170"], context) as process:
        program = int(await process.stdout.receive())
        os.kill(process.pid, signal.SIGSTOP)
    assert not is_running(program) and not is_running(process.pid)


@pytest.mark.parametrize(
    ("argument", "cause"), [("a\0b", "null byte"), ("x" * 3_000_000, "too long")], ids=["null", "long"]
)
async def test_the_error_names_an_invalid_argument(launcher, context, argument, cause):
    with pytest.raises(AgentError, match=f"echo could not be started: .*{cause}"):
        await launcher.run(["echo", argument], context, 60)


async def test_a_cancelled_write_is_completed_before_the_next(launcher, context):
    async with launcher.spawn(["sh", "-c", "until [ -e go ]; do sleep 0.01; done; wc -c"], context) as process:
        with anyio.move_on_after(0.05):
            await process.stdin.send(bytes(1 << 20))
        (context.workspace / "go").touch()
        await process.stdin.send(b".")
        await process.stdin.aclose()
        assert int(await process.stdout.receive()) == (1 << 20) + 1


async def test_a_wrapper_prefixes_the_command_with_expanded_placeholders(tmp_path, context):
    wrapper = ("sh", "-c", 'echo "$@"', "-", "w={workspace}", "{home}", "r={readable}")
    async with open_launcher(tmp_path, sandbox=wrapper, readable=(tmp_path / "a", tmp_path / "b")) as launcher:
        result = await launcher.run(["agent", "{home}"], context, 60)
    assert result.output == f"w={context.workspace} {context.home} r={tmp_path}/a r={tmp_path}/b agent {{home}}"


@pytest.mark.parametrize("sandbox", ["bubblewrap", ("no-such-wrapper",), ("/usr/bin/true",)])
async def test_check_gives_a_remedy_for_a_broken_sandbox(tmp_path, monkeypatch, sandbox):
    monkeypatch.setenv("PATH", str(tmp_path))
    async with open_launcher(tmp_path, sandbox=sandbox) as launcher:
        with pytest.raises(SettingsError, match=r'executors\.main\.sandbox.*install bubblewrap.*wrapper.*"none"'):
            await launcher.check()
