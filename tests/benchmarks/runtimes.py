"""The two runtimes that are compared, as processes with a common interface."""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.benchmarks.fixtures import WAIT_TIMEOUT
from tests.support import netns
from tests.support.fleets import FleetProcess, wait_until

ROOT = Path(__file__).parents[2]


class MeasuredProcess:
    """Measures the runtime's own process, without its agents."""

    process = None

    def read_cpu_seconds(self):
        """Read the process's CPU clock, because the kernel's tick counts are too coarse for one request."""
        return time.clock_gettime(~self.process.pid << 3 | 2)  # what clock_getcpuclockid(3) gives on Linux

    def read_peak_mb(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * 1024 / 1e6

    def read_context_switch_count(self):
        """Return the number of voluntary context switches of all threads but those that have ended."""
        count = 0
        for path in Path(f"/proc/{self.process.pid}/task").glob("*/status"):
            with suppress(OSError):
                count += int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", path.read_text(), re.M)[1])
        return count

    def wait_until_idle(self, window=0.7):
        """Wait until the process uses almost no CPU time for `window` seconds."""
        deadline, before = time.monotonic() + WAIT_TIMEOUT, -1
        # An idle fleet under the stall probe uses up to half of this share.
        while (now := self.read_cpu_seconds()) - before > 0.043 * window:
            assert time.monotonic() < deadline, f"the process is not idle after {WAIT_TIMEOUT} s"
            before = now
            time.sleep(window)

    def kill_process(self):
        """Send SIGKILL to the runtime. Its agents are killed when `scratch` exits."""
        if self.process and self.process.poll() is None:
            self.scratch.callback(_kill_processes, psutil.Process(self.process.pid).children(recursive=True))
            self.process.kill()
            self.process.wait()


def _kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _kill_namespace_processes(network):
    """Kill the shells that Lorenz orphans. Only its descendants are in the namespace `network`."""
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.path.samestat(network, os.stat(f"/proc/{process.pid}/ns/net")):
                _kill_processes([process])


class Boardmate(MeasuredProcess, FleetProcess):
    """Boardmate with its defaults, but with no sandbox, because neither the baseline nor Lorenz has one."""

    def __init__(self, scratch, concurrency=8, tracker=None, agents=None, **tables):
        super().__init__(
            scratch.directory / "fleet",
            tracker or {"kind": "local", "path": str(scratch.board)},
            {"kind": "acp", "command": scratch.agent, "sandbox": "none"},
            agents or {"IMP": {"concurrency": concurrency}},
            concurrency=concurrency,
            **tables,
        )
        self.scratch, scratch.runtime = scratch, self
        scratch.callback(self.kill_process)

    def launch_process(self):
        self.start_time = time.time()
        return self.start(wait=False)

    def wait_until_ready(self):
        wait_until(self._is_ready, WAIT_TIMEOUT)
        wait_until(lambda: self.read_output().count("on duty") >= len(self.tables["agents"]), WAIT_TIMEOUT)
        self.wait_until_idle()
        return self

    def fetch_commit_count(self):
        wait_until(self._is_ready, WAIT_TIMEOUT)
        token = (self.directory / ".boardmate/operator-token").read_text().strip()
        return self.fetch_path("/api/change", headers={"Authorization": f"Bearer {token}"}).raise_for_status().json()


class Lorenz(MeasuredProcess):
    """Lorenz with a temporary home directory, none of the caller's environment, and only a loopback network."""

    def __init__(self, scratch, concurrency=8, poll_ms=None):
        self.scratch, scratch.runtime, self.home = scratch, self, scratch.directory / "lorenz"
        self.home.mkdir()
        settings = {
            "tracker": {"kind": "local"},
            "trackers": {"local": {"provider": "local", "path": str(scratch.board)}},
            "workspace": {"root": str(self.home / "workspaces")},
            "agent": {"kind": "codex", "max_concurrent_agents": concurrency},
            "agents": {"codex": {"bridge_command": shlex.join(scratch.agent)}},
            **({"polling": {"interval_ms": poll_ms}} if poll_ms else {}),
        }
        prompt = "Work on {{ issue.identifier }}: {{ issue.title }}\n\n{{ issue.description }}\n"
        (self.home / "WORKFLOW.md").write_text(f"---\n{json.dumps(settings)}\n---\n{prompt}")

    @staticmethod
    def find_program():
        return shutil.which("lorenz")

    def launch_process(self):
        directories = [os.path.dirname(path) for path in (self.find_program(), shutil.which("node")) if path]
        # Without these two variables, Lorenz searches this machine for the agents.
        env = {"CLAUDE_CODE_EXECUTABLE": "/bin/false", "CODEX_PATH": "/bin/false"}
        env |= {"HOME": str(self.home), "TMPDIR": str(self.home), "PATH": os.pathsep.join([*directories, os.defpath])}
        # The shell prints a line once the namespace exists, so that its creation is not charged to Lorenz.
        script = 'cd && echo && read go && exec "$0" --no-tui WORKFLOW.md >>output.log 2>&1 </dev/null'
        command = [*netns.build_unshare_command(), "sh", "-c", script, self.find_program()]
        self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with self.process.stdin as stdin, self.process.stdout as stdout:
            assert stdout.readline(), "no private network namespace could be made for Lorenz"
            # Kept open, so that the namespace's inode number is not reused.
            network = os.open(f"/proc/{self.process.pid}/ns/net", os.O_RDONLY)
            self.scratch.callback(os.close, network)
            assert not os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net"))
            self.scratch.callback(_kill_namespace_processes, os.fstat(network))
            self.scratch.callback(self.kill_process)
            self._initial_cpu_seconds, self.start_time = super().read_cpu_seconds(), time.time()
            stdin.write(b"\n")
        return self

    def read_output(self):
        return (self.home / "output.log").read_text(errors="replace")

    def read_cpu_seconds(self):
        return super().read_cpu_seconds() - self._initial_cpu_seconds

    def wait_until_ready(self):
        """Wait until Lorenz has completed one item."""
        prompt_count = len(self.scratch.list_events("prompt"))
        self.scratch.write_item(999_999)
        self.scratch.wait_for_events("prompt", prompt_count + 1)
        self.scratch.wait_for_text([999_999], "status: Done")
        return self
