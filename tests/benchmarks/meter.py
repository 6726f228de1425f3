"""The cost of one job to a fleet: CPU time, memory, and the longest stall of its event loop."""

import resource
import subprocess
import sys
import time
from typing import NamedTuple

import httpx

from tests.benchmarks.fixtures import measure_seconds
from tests.benchmarks.runtimes import ROOT, Boardmate


class Cost(NamedTuple):
    job: str
    size: int
    cpu: float
    peak_mb: float | None = None
    stall: float | None = None
    seconds: float | None = None
    """The time that the user waits."""
    floor: float | None = None
    """The seconds that the same work takes with no runtime."""
    note: str = ""


class MeteredFleet(Boardmate):
    """A fleet under `probe`."""

    def start(self, wait):
        self._offset = self._cpu_seconds = self._stall_count = 0
        (self.directory / "stalls").write_text("")
        with (self.directory / "output.log").open("wb") as output:
            command, env = [sys.executable, "-m", "tests.benchmarks.probe"], self.env | {"PYTHONPATH": str(ROOT)}
            self.process = subprocess.Popen(
                command, cwd=self.directory, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        return self

    def measure_cost(self, job, size, repeat_count=1, **fields):
        """Return the cost since the fleet's start or the previous call, with CPU time divided by `repeat_count`."""
        time.sleep(0.02)  # for the probe's next sample
        previous_cpu_seconds, self._cpu_seconds = self._cpu_seconds, self.read_cpu_seconds()
        stalls = (self.directory / "stalls").read_text().split()
        longest, self._stall_count = max(map(float, stalls[self._stall_count :]), default=0), len(stalls)
        return Cost(
            job, size, (self._cpu_seconds - previous_cpu_seconds) / repeat_count, self.read_peak_mb(), longest, **fields
        )

    def measure_call(self, job, size, function, repeat_count=1, floor=None):
        """Return the mean cost and duration of `repeat_count` calls of `function`."""
        self.reset_cost()
        seconds = sum(measure_seconds(function)[0] for _ in range(repeat_count)) / repeat_count
        return self.measure_cost(job, size, repeat_count, seconds=seconds, floor=floor)

    def measure_command(self, arguments, size, job=""):
        """Run `boardmate` with `arguments`. The CPU time is the command's, and the stall the fleet's."""
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds, result = measure_seconds(self.run_command, *arguments.split())
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        assert result.returncode == 0, result.stdout + result.stderr
        stall = self.measure_cost("", 0).stall if self.process.poll() is None else None
        return Cost(job or f"`boardmate {arguments}`", size, cpu, stall=stall, seconds=seconds)

    def read_token(self):
        return (self.directory / ".boardmate/operator-token").read_text().strip()

    def open_api(self):
        headers = {"Authorization": f"Bearer {self.read_token()}"}
        return httpx.Client(base_url=f"{self.url}/api/", headers=headers, timeout=120, trust_env=False)

    def reset_cost(self):
        """Exclude all work so far from the next `measure_cost`."""
        self.wait_until_idle(0.25)
        self.measure_cost("", 0)
