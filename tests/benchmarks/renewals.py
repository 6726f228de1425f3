"""Counts the writes that keep running items claimed on the fake GitHub, on a virtual clock."""

from dataclasses import replace
from unittest.mock import patch

import anyio
import msgspec
from structlog.testing import capture_logs

from adapters.trackers.github import connect, provider
from runtime import plugins
from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.harness import open_harness
from tests.benchmarks.report import Row
from tests.support.fakes import github
from tests.support.fakes.github.repository import REPO, SITE

HOUR = 3600
WARM_UP_SECONDS = 450
"""Every item is running by then, and has been renewed."""
MAX_WRITES = 100
CASES = ((1, 1, (1,)), (1, 20, (1,)), (1, 100, (0.25,)), (20, 20, (1, 4)))
"""Agents, items, and the hours after which the requests are counted. Four hours include the end of a status cycle."""
MONITOR_INTERVAL = 600
"""Replaces the interval of each run's check for a stall, which sends no request and would take most of the CPU time."""


def format_fleet(agents, item_count):
    """The write limits are raised, so that they delay neither the claims nor the baseline's renewals."""
    tracker = {"kind": "github", "endpoint": SITE, "api_key": "token-of-agent", "repo": REPO, "poll_interval": "5m"}
    tables = {
        "concurrency": item_count,
        "trackers": {"main": tracker | {"writes_per_hour": 100_000, "writes_per_minute": 10_000}},
        "agents": {prefix: {"concurrency": item_count // len(agents)} for prefix in agents},
        "limits": {"item_time": "24h", "daily_time": "5000h", "stall": "1h"},
    }
    return msgspec.toml.encode(tables).decode()


async def count_requests(agent_count, item_count, hour_counts, *, shares_leases):
    """Return the writes and the reads per hour, for each of `hour_counts`."""
    async with open_harness() as harness:
        server = github.create_server(clock=harness.now)
        server.schema = None  # the adapter's tests validate the requests
        server.fake.write_limits, server.fake.quota = (), 100_000
        for number in range(item_count):
            server.fake.repo.create_issue("reviewer", f"Task {number}", labels=["agent/ready"])
        harness.script.plan("*", lambda turn: turn.work(24 * HOUR))
        fake_provider = replace(
            provider,
            connect=lambda connection: connect(connection, server.create_transport()),
            traits=msgspec.structs.replace(provider.traits, shares_leases=shares_leases),
        )
        agents = [f"A{number}" for number in range(agent_count)]
        with plugins.registered("trackers", "github", fake_provider):
            await harness.start(format_fleet(agents, item_count), agents=agents)
            await anyio.sleep(WARM_UP_SECONDS)
            first_index, started_count = len(server.requests), len(harness.script.turns)
            started_at, rates = anyio.current_time(), []
            for hour_count in hour_counts:
                await anyio.sleep_until(started_at + hour_count * HOUR)
                requests = server.requests[first_index:]
                write_count = sum(request.is_write for request in requests)
                rates.append((write_count / hour_count, (len(requests) - write_count) / hour_count))
            assert [turn.running for turn in harness.script.turns] == [True] * item_count
            assert started_count == item_count
    return rates


def measure_case(case, *, shares_leases):
    with capture_logs(), patch("runtime.agent.run_driver.POLL_INTERVAL", MONITOR_INTERVAL):
        return run_on_virtual_clock(lambda: count_requests(*case, shares_leases=shares_leases))


def benchmark_renewals():
    for case in CASES:
        agent_count, item_count, hour_counts = case
        rates, baselines = measure_case(case, shares_leases=True), measure_case(case, shares_leases=False)
        for hour_count, (writes, reads), baseline in zip(hour_counts, rates, baselines, strict=True):
            yield Row(
                f"GitHub writes an hour; running items: {item_count}, agents: {agent_count}, hours: {hour_count}",
                f"{writes:.0f} (and {reads:.0f} reads)",
                f"{baseline[0]:.0f} (and {baseline[1]:.0f} reads) with one renewal per claim",
                "",
                f"{MAX_WRITES} or fewer",
                writes <= MAX_WRITES,
            )
