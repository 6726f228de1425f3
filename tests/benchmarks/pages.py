"""Each request of the dashboard, and each page in Chromium. The CPU time and the stalls are the fleet's.

The board has as many closed items as open ones, a year of history, and a run in progress.
"""

import time

import anyio

from tests.benchmarks import history
from tests.benchmarks.fixtures import Scratch, measure_seconds
from tests.benchmarks.meter import MeteredFleet
from tests.system.dashboard.browser import launch_chromium

KEY = "main/BOARD-1"
REQUESTS = (
    "overview",
    "items",
    "items?limit=500",
    *(f"items?state={state}" for state in ("open", "held", "working", "closed")),
    "items?tracker=main",
    "items?offset={last_offset}",
    "items?state=closed&offset={last_offset}",
    "items?search=4242",
    "items?search=prüfen überweisung",
    "items?search=e&offset={last_offset}",
    "items?search=absent",
    f"item?item={KEY}",
    f"item?item=BOARD-{history.FIRST_NUMBER}",
    "runs?limit=500",
    f"transcript?run={history.LONG_RUN}&last_lines=2000",
)
REPEAT_COUNT = 3
PAGES = (
    ("items", "items", "tbody .item"),
    ("items, with a search", "items?search=4242", "tbody .item:has-text('4242')"),
    ("item", f"item?key={KEY}", "h1 .id"),
    ("edit", f"edit?key={KEY}", "h1:text-matches('^Edit')"),
    ("new item", "new", "h1:text('New item')"),
    ("run", "run?id={run}", "h1:text('Work run')"),
    ("run, with a 20 MB transcript", f"run?id={history.LONG_RUN}", ".log-line"),
    ("overview", "", "h1:text('Overview')"),
)
OPEN_SECONDS = 16
"""Includes one refresh of an idle page."""


def benchmark_pages(scale):
    size = 5000 * scale
    with Scratch("wait") as scratch:
        scratch.write_items(1)
        scratch.write_items(size - 200, first=10, labels=["area/web"])
        scratch.write_items(200, first=size - 190, labels=["needs feedback"])
        fleet = MeteredFleet(scratch, keep="400d")
        anyio.run(history.store_history, fleet.directory / ".boardmate", scratch.board, size)
        fleet.launch_process().wait_until_ready()
        scratch.wait_for_events("prompt", 1)
        with fleet.open_api() as http:
            states = http.get("overview").json()["states"]
            assert states["closed"] == size, states
            run = http.get("runs", params={"item": KEY}).json()[0]["id"]
            yield from _measure_requests(fleet, http, size)
        pages = [(name, route.format(run=run), selector) for name, route, selector in PAGES]
        yield from measure_pages(fleet, size, pages, OPEN_SECONDS)


def _measure_requests(fleet, http, size):
    """The time is the longest latency, which includes the first, uncached request."""
    fleet.reset_cost()
    for path in REQUESTS:
        latencies = [
            http.get(path.format(last_offset=size - 50)).raise_for_status().elapsed.total_seconds()
            for _ in range(REPEAT_COUNT)
        ]
        name = f"`/api/{path.format(last_offset='LAST')}`"
        yield fleet.measure_cost(name, size, REPEAT_COUNT, seconds=max(latencies))


def measure_pages(fleet, size, pages, open_seconds=0):
    """Open each of `pages` in an empty tab. The floor is the time to open the dashboard's icon there."""

    def open_page(path, selector):
        page.goto(f"{fleet.url}/{path}", wait_until="commit")
        while not page.locator(selector).count():  # `wait_for` would retry only every 500 ms after the first 270 ms
            time.sleep(0.01)

    def measure_page(path, selector):
        page.goto("about:blank")
        fleet.reset_cost()
        return measure_seconds(open_page, path, selector)[0]

    with launch_chromium() as browser:
        page = browser.new_page()
        open_page(f"#token={fleet.read_token()}", "h1:text('Overview')")
        floor = measure_page("dashboard/icon.svg", "svg")
        for name, route, selector in pages:
            seconds = measure_page(f"#/{route}", selector)
            yield fleet.measure_cost(f"Page: {name}", size, seconds=seconds, floor=floor)
        if open_seconds:
            page.wait_for_timeout(open_seconds * 1000)
            yield fleet.measure_cost(f"That page stays open for {open_seconds} s", size)
