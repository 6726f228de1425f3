"""The report and its CSV, on a year of results."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.benchmarks.fixtures import Scratch, measure_seconds
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.pages import measure_pages
from tests.benchmarks.report import format_duration
from tests.benchmarks.results_year import write_results_year

REPEAT_COUNT = 5
QUERIES = (
    ("Report: 24 hours", "report?since=24h"),
    ("Report: 30 days, by hour", "report?since=30d&interval=hour"),
    ("Report: a month, half a year ago", "report?since=210d&until=180d"),
    ("Report: a year, by day", "report?since=all&interval=day"),
    ("Report: a year, costliest first, middle page", "report?since=all&sort=cost&offset={middle}"),
    ("Report: CSV of every item", "report.csv?since=all"),
)


def _measure_request(send_request, path):
    return measure_seconds(lambda: send_request(path).raise_for_status())[0]


def benchmark_results(scale):
    size = 5000 * scale
    with Scratch() as scratch, ThreadPoolExecutor(1) as threads:
        fleet = MeteredFleet(scratch)
        write_results_year(state := fleet.directory / ".boardmate", size)
        megabytes = (state / "state.db").stat().st_size / 1e6
        fleet.launch_process().wait_until_ready()
        yield fleet.measure_cost("Start with a year of results", size, note=f"{megabytes:.0f} MB on disk")
        with fleet.open_api() as client:
            for name, query in QUERIES:
                fleet.reset_cost()
                count = 1 if ".csv" in query else REPEAT_COUNT
                seconds = median(_measure_request(client.get, query.format(middle=size // 2)) for _ in range(count))
                yield fleet.measure_cost(name, size, count, seconds=seconds)
            export, durations = threads.submit(client.get, "report.csv?since=all"), []
            while not export.done():  # each action waits for a commit
                durations += [_measure_request(client.post, path) for path in ("pause", "resume")]
                time.sleep(0.05)
            note = f"slowest action {format_duration(max(durations))}"
            yield fleet.measure_cost("Report: actions during that export", size, note=note)
        yield fleet.measure_command("report", size)
        yield fleet.measure_command("report --since all --json", size)
        yield from measure_pages(fleet, size, [("results", "results", "h1:text('Results')")])
