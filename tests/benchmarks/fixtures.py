"""Shared by the benchmarks: a temporary directory with a local board and the agent's log, and the baseline."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.support.fleets import wait_until

WAIT_TIMEOUT = 900


class Event(NamedTuple):
    at: float
    item: str
    detail: object


class Scratch(ExitStack):
    """A temporary directory with a local board. Exiting it kills the runtimes that use it, and removes it."""

    def __init__(self, mode="finish"):
        super().__init__()
        self.directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True))
        )
        self.board, log = self.directory / "board", self.directory / "agent.log"
        self.board.mkdir()
        program = Path(__file__).with_name("agent.py")
        self.agent = [os.path.realpath(sys.executable), "-I", "-S", str(program), str(log), mode]
        self.runtime = None
        log.touch()
        self._log, self._events = self.enter_context(log.open("rb")), defaultdict(list)

    def get_item_path(self, number):
        return self.board / f"BOARD-{number}.md"

    def write_item(self, number, status="Todo", labels=("agent/ready",), title="", extra_text=""):
        header = f"---\nstatus: {status}\nlabels: [{', '.join(labels)}]\n---\n# {title or f'Task {number}'}\n"
        self.replace_item_text(number, f"{header}\nThe page for order {number} shows the wrong total.\n{extra_text}")

    def replace_item_text(self, number, text):
        (temporary_path := self.directory / "draft").write_text(text)
        temporary_path.replace(self.get_item_path(number))

    def write_items(self, count, first=1, **fields):
        for number in range(first, first + count):
            self.write_item(number, **fields)

    def list_events(self, name):
        for line in self._log.readlines():
            event, *rest = json.loads(line)
            self._events[event].append(Event(*rest))
        return self._events[name]

    def wait_until(self, condition):
        """Wait until `condition()` is true. Fail as soon as the runtime exits."""
        wait_until(lambda: condition() or self.runtime.process.poll() is not None, WAIT_TIMEOUT)
        assert condition(), self.runtime.read_output()[-3000:]

    def wait_for_events(self, name, count):
        self.wait_until(lambda: len(self.list_events(name)) >= count)
        return self.list_events(name)

    def wait_for_text(self, numbers, text):
        """Wait until each of the items `numbers` contains `text`. Each poll reads one file, to limit the overhead."""
        for file in map(self.get_item_path, numbers):
            self.wait_until(lambda file=file: text in file.read_text())


def generate_source(rng, line_count):
    """Return `line_count` lines that resemble source code."""
    names = ("total", "invoice", "währung", "tax_rate", "customer", "rows", "limit", "rounded", "self.cache", "index")
    rows = (("    " * rng.randrange(3), *rng.choices(names, k=3), rng.getrandbits(24)) for _ in range(line_count))
    return "".join("{}{} = {}({}, {})\n".format(*row) for row in rows)


def measure_seconds(function, *arguments):
    """Return the duration and the result of a call of `function`."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def measure_baseline(count=1, concurrency=16):
    """Return the seconds that it takes to start and prompt the agent `count` times, with no runtime."""
    requests = [("initialize", {}), ("session/new", {"mcpServers": []}), ("session/prompt", {})]
    lines = "".join(f"{json.dumps({'id': n, 'method': name, 'params': p})}\n" for n, (name, p) in enumerate(requests))
    with Scratch() as scratch, ThreadPoolExecutor(concurrency) as threads:

        def run_agent(_):
            subprocess.run(scratch.agent, input=lines, text=True, env={}, stdout=subprocess.PIPE, check=True)

        start_time = time.perf_counter()
        list(threads.map(run_agent, range(count)))
        return time.perf_counter() - start_time


def measure_single_run_baseline():
    return statistics.median(measure_baseline() for _ in range(15))
