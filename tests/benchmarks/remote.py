"""Jobs on a fleet in this process, whose tracker is a fake. The CPU is that of the event loop's thread."""

import logging
import time
from contextlib import ExitStack
from importlib import import_module

import anyio
import pytest
import structlog

from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.harness import open_harness
from runtime.testing.scripted import Script
from tests.adapters.scenarios.drivers import CHATS
from tests.adapters.scenarios.runner import start_fleet
from tests.benchmarks.fixtures import WAIT_TIMEOUT, Scratch
from tests.benchmarks.meter import Cost
from tests.support.fakes import jira
from tests.support.fakes.chat.harness import open_chat_harness

KINDS = ("github", "gitlab", "linear", "jira", "jira-mcp", *CHATS)
PAGE_SIZE = 100
"""The floor of a first sync is the latency of one request for this many items."""


def suppress_logs():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))


def benchmark_trickle(scale):
    size = 200 * scale

    async def measure_cost():
        async with open_harness() as harness:
            await harness.start()
            harness.script.plan("*", lambda turn: turn.work(86400))
            item = harness.offer()
            await harness.until(harness.script.prompts)
            start_time = time.thread_time()
            for number in range(size):
                harness.board.say(item, f"Remark number {number}, about the *total*.")
                await anyio.sleep(5)
            assert not harness.crashes
            assert harness.script.prompts()[-1].running
            return time.thread_time() - start_time

    suppress_logs()
    yield Cost("Comments arrive one a poll during a run, on a virtual clock", size, run_on_virtual_clock(measure_cost))


def _open_driver(kind, latency, stack):
    if kind in CHATS:
        driver = stack.enter_context(open_chat_harness(kind, stack.enter_context(pytest.MonkeyPatch.context()))).driver
        driver.server.latency = latency
        return driver
    if kind == "jira-mcp":
        return stack.enter_context(jira.open_driver(latency, mcp=True))
    return stack.enter_context(import_module(f"tests.support.fakes.{kind}").open_driver(latency))


def benchmark_trackers(scale):
    size = 3 * scale

    async def measure_cost(kind, driver, directory):
        """One poll finds the items, and another reads back what the fleet wrote."""
        tracker = driver.tracker | {"poll_interval": "1h"}
        async with start_fleet(directory, tracker, Script(), agents={"IMP": {"concurrency": 8}}) as fleet:
            await fleet.wait_until(lambda: fleet.fleet.leadership.is_owner("IMP"))
            items = [driver.offer_item(f"Task {number}") for number in range(size)]
            cpu, start_time, request_count = time.thread_time(), time.monotonic(), len(driver.requests)
            await fleet.board.wait_for_poll()
            with anyio.fail_after(WAIT_TIMEOUT):
                while not all(map(driver.is_done, items)):
                    await anyio.sleep(0.25)
            await fleet.board.writes.wait_until_empty()
            await fleet.board.wait_for_poll()
            requests_per_item = (len(driver.requests) - request_count) / size
            cpu, seconds = time.thread_time() - cpu, time.monotonic() - start_time
            note = f"{requests_per_item:.1f} requests each"
            return Cost(f"Items on the {kind} fake, 10 ms a request", size, cpu, seconds=seconds, note=note)

    yield from _measure_each_fake(measure_cost, KINDS, latency=0.01)


def benchmark_first_syncs(scale, kinds=KINDS):
    size = 200 * scale

    async def measure_cost(kind, driver, directory):
        for number in range(size):
            driver.offer_item(f"Task {number}")
        cpu, start_time, request_count = time.thread_time(), time.monotonic(), len(driver.requests)
        tracker, agents = driver.tracker | {"poll_interval": "1h"}, {"IMP": {"labels": ["area/none"]}}
        async with start_fleet(directory, tracker, Script(), start_timeout=WAIT_TIMEOUT, agents=agents):
            cpu, seconds = time.thread_time() - cpu, time.monotonic() - start_time
            note = f"{len(driver.requests) - request_count} requests"
        job = f"First sync of offered items on the {kind} fake, 100 ms a request"
        return Cost(job, size, cpu, seconds=seconds, floor=size / PAGE_SIZE * 0.1, note=note)

    yield from _measure_each_fake(measure_cost, kinds, latency=0.1)


def _measure_each_fake(measure_cost, kinds, latency):
    suppress_logs()
    for kind in kinds:
        with Scratch() as scratch, ExitStack() as stack:
            cost = anyio.run(measure_cost, kind, _open_driver(kind, latency, stack), scratch.directory)
        yield cost
