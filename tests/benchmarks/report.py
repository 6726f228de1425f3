"""The rows of the main table, and their Markdown format."""

import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import psutil


class Row(NamedTuple):
    label: str
    boardmate: str
    baseline: str
    """The result of the baseline or the peer."""
    lorenz: str
    goal: str
    met: bool | None
    """None if the row has no goal."""

    def format_cells(self):
        return (*self[:-1], "" if self.met is None else "yes" if self.met else "**no**")


HEADINGS = ("Measure", "Boardmate", "Floor or peer", "Lorenz", "Goal", "Met")


def print_table(headings, rows):
    """Print each of `rows` as soon as it is measured."""
    print(f"{describe_hardware()}\n\n{_format_line(headings)}\n{_format_line(['---'] * len(headings))}", flush=True)
    for cells in rows:
        print(_format_line(cells), flush=True)


def _format_line(cells):
    return f"| {' | '.join(cells)} |"


def describe_hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux, Python {platform.python_version()}. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.02 else 0}f} ms"
