"""The gateway's overhead on model calls, downloads and an agent's start, compared with a direct connection."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import anyio
import psutil

from runtime.domain.ports.executor import ProcessContext
from runtime.domain.ports.gateway import NetworkAccess
from runtime.kernel.tasks import open_background_tasks
from tests.benchmarks.report import Row, format_duration
from tests.support.gateway import RecordingListener
from tests.support.sandbox import open_launcher

PEER = [os.path.realpath(sys.executable), "-I", str(Path(__file__).with_name("gateway_peers.py"))]
MODEL_URL = "$ANTHROPIC_BASE_URL"
DOWNLOAD_MEGABYTES = 2000


class Comparison:
    """Runs the same client in two sandboxes: behind the gateway, and with the host's network and no gateway."""

    def __init__(self, gateway_launcher, direct_launcher, context, url):
        self.gateway_launcher, self.direct_launcher, self.url = gateway_launcher, direct_launcher, url
        self.listener = RecordingListener()
        self.direct_context, self.gateway_context = (
            context,
            replace(context, network=NetworkAccess(listener=self.listener)),
        )

    async def run_through_gateway(self, *arguments):
        return await run_client(self.gateway_launcher, self.gateway_context, *arguments)

    async def run_directly(self, job, size):
        return await run_client(self.direct_launcher, self.direct_context, job, self.url, size)


async def run_client(launcher, context, *arguments):
    result = await launcher.run([*PEER, *map(str, arguments)], context, 300)
    assert result.code == 0, result.output
    return float(result.output)


async def measure_first_byte(comparison):
    for size in (20_000, 200_000, 2_000_000):
        direct = await comparison.run_directly("first_byte", size)
        added = await comparison.run_through_gateway("first_byte", MODEL_URL, size) - direct
        goal = ("under 5 ms", added < 0.005) if size < 1_000_000 else ("", None)
        name = f"Added to the first byte of a model stream, {size // 1000:,} kB prompt, median of 200"
        yield Row(name, format_duration(added), f"{format_duration(direct)} directly", "", *goal)


async def measure_downloads(comparison):
    direct = f"{await comparison.run_directly('download', DOWNLOAD_MEGABYTES):,.0f} MB/s directly"
    arguments = "download", comparison.url, DOWNLOAD_MEGABYTES
    rates = [await comparison.run_through_gateway(*arguments, mode) for mode in ("tunnel", "proxy", "direct")]
    name = "Download of 2 GB: tunnel / plain HTTP / forwarded port"
    yield Row(name, " / ".join(f"{rate:,.0f}" for rate in rates) + " MB/s", direct, "", "100 MB/s", min(rates) >= 100)


async def measure_streams(comparison):
    process, growths, seconds = psutil.Process(), [], 0
    baseline = peak = process.memory_info().rss

    async def track_peak():
        nonlocal peak
        while True:
            peak = max(peak, process.memory_info().rss)
            await anyio.sleep(0.05)

    for event_count in (40, 400):
        comparison.listener.calls.clear()
        async with open_background_tasks() as tasks:
            tasks.start_soon(track_peak)
            seconds = await comparison.run_through_gateway("streams", MODEL_URL, event_count)
        assert [call.outcome for call in comparison.listener.calls] == ["ok"] * 200
        growths.append((peak - baseline) / 1e6)
    yield Row(
        "Memory added by 200 streams at once, of 40 / 400 events of 1 kB",
        f"{growths[0]:.0f} / {growths[1]:.0f} MB; the longer take {format_duration(seconds)}",
        f"{format_duration(await comparison.run_directly('streams', 400))} directly",
        "",
        "flat",
        growths[1] - growths[0] < 8,  # a tenth of the 80 MB that the longer streams carry
    )


async def measure_start(comparison):
    medians = []
    for launcher, context in (
        (comparison.gateway_launcher, comparison.gateway_context),
        (comparison.direct_launcher, comparison.direct_context),
    ):
        durations = []
        for _ in range(100):
            start = time.perf_counter()
            assert (await launcher.run(["true"], context, 60)).code == 0
            durations.append(time.perf_counter() - start)
        medians.append(statistics.median(durations))
    added, baseline_text = medians[0] - medians[1], f"{format_duration(medians[1])} with the host's network"
    yield Row(
        "Added to an agent's start, median of 100",
        format_duration(added),
        baseline_text,
        "",
        "under 50 ms",
        added < 0.05,
    )


async def measure_gateway(directory, port):
    url, workspace = f"http://127.0.0.1:{port}", directory / "state/item/work"
    workspace.mkdir(parents=True)
    variables = {"ANTHROPIC_API_KEY": "dummy-0123456789", "ANTHROPIC_BASE_URL": url}
    async with (
        open_launcher(directory, set_env=variables) as gateway_launcher,
        open_launcher(directory, allow_hosts=(f"127.0.0.1:{port}",)) as download_launcher,
        open_launcher(directory, network="open") as direct_launcher,
    ):
        await gateway_launcher.check()
        context = ProcessContext(workspace=workspace, home=workspace.with_name("home"))
        comparison = Comparison(gateway_launcher, direct_launcher, context, url)
        measurements = (
            measure_streams(comparison),
            measure_first_byte(comparison),
            measure_downloads(Comparison(download_launcher, direct_launcher, context, url)),
            measure_start(comparison),
        )
        return [row for measurement in measurements async for row in measurement]


def benchmark_gateway():
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen([*PEER, "serve"], stdout=subprocess.PIPE) as server,
    ):
        try:
            arguments = Path(directory), int(server.stdout.readline())
            return anyio.run(measure_gateway, *arguments, backend_options={"use_uvloop": True})
        finally:
            server.kill()
