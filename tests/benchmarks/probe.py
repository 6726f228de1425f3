"""Runs `boardmate`, and appends each stall of its event loop to the file `stalls`, in seconds of CPU time."""

import asyncio
import time

import mcp.server.streamable_http_manager  # noqa: F401

import runtime.web.server  # noqa: F401 - or importing these would be the longest stall of every start
from runtime.cli import foreground, main

SAMPLE_INTERVAL = 0.005
run_fleet = foreground.run_fleet


def sample_stalls(report_stall):
    """Until the running event loop ends, call `report_stall` with the CPU seconds of each of its stalls."""
    loop = asyncio.get_running_loop()

    def take_sample(previous_cpu_time):
        if (busy := time.thread_time() - previous_cpu_time) > 2 * SAMPLE_INTERVAL:
            report_stall(busy)
        loop.call_later(SAMPLE_INTERVAL, take_sample, time.thread_time())

    take_sample(time.thread_time())


async def run_fleet_with_probe(fleet):
    with open("stalls", "a") as stalls:
        sample_stalls(lambda seconds: print(seconds, file=stalls, flush=True))
        await run_fleet(fleet)


if __name__ == "__main__":
    foreground.run_fleet = run_fleet_with_probe
    main()
