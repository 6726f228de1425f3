"""Jobs at a typical size and at ten times that. Each yields its costs for a `scale` of 1 or 10."""

import psutil

from tests.benchmarks.attachments import benchmark_attachments
from tests.benchmarks.commands import benchmark_commands
from tests.benchmarks.fixtures import Scratch
from tests.benchmarks.gate import benchmark_gate
from tests.benchmarks.lookups import benchmark_lookups
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.organisation import benchmark_organisations
from tests.benchmarks.pages import benchmark_pages
from tests.benchmarks.plans import benchmark_plans
from tests.benchmarks.publishing import create_remote
from tests.benchmarks.remote import benchmark_first_syncs, benchmark_trackers, benchmark_trickle
from tests.benchmarks.report import format_duration
from tests.benchmarks.results import benchmark_results
from tests.benchmarks.reviews import benchmark_check_logs, benchmark_reviews

HEADINGS = ("Job", "Size", "Time", "Floor", "CPU", "Growth of CPU", "Peak MB", "Longest stall", "Also")


def benchmark_empty(scale):
    with Scratch() as scratch:
        yield (
            MeteredFleet(scratch)
            .launch_process()
            .wait_until_ready()
            .measure_cost("Start on an empty board, for comparison", 0)
        )


def benchmark_sync(scale):
    size = 5000 * scale
    with Scratch() as scratch:
        scratch.write_items(size, labels=["area/web"])
        fleet = MeteredFleet(scratch).launch_process()
        yield fleet.wait_until_ready().measure_cost("Start and first sync of open issues", size)
        fleet.kill_process()
        yield fleet.launch_process().wait_until_ready().measure_cost("Restart on them", size)
        fleet.kill_process()
        fleet.tables["trackers"]["main"]["sweep_interval"] = "15s"
        fleet.write_fleet_file()
        fleet.launch_process().wait_until_ready()
        for job in ("The first sweep after that restart", "A later sweep of them"):
            fleet.reset_cost()
            idle_cpu_seconds = fleet.read_cpu_seconds()
            while fleet.measure_cost("", 0).cpu < 0.005:  # a busy fleet means that the sweep has started
                assert fleet.read_cpu_seconds() < idle_cpu_seconds + 10, "no sweep started"
            fleet.wait_until_idle()
            yield fleet.measure_cost(job, size)


def benchmark_backlog(scale):
    size = 500 * scale
    with Scratch() as scratch:
        scratch.write_items(size)
        fleet = MeteredFleet(scratch, 16, limits={"daily_runs": 2 * size}).launch_process()
        scratch.wait_for_text(range(1, size + 1), "status: Done")
        yield fleet.measure_cost("Drain offered items", size)


def benchmark_statuses(scale):
    size = 1000 * scale
    with Scratch() as scratch:
        for number in range(1, size + 1):
            scratch.write_item(number, "Done", ["Automation Tracking"], f"[IMP] Status: Agent (Cycle {number})")
        fleet = MeteredFleet(scratch).launch_process().wait_until_ready()
        assert f"cycle {size + 1} is open" in fleet.read_output()
        yield fleet.measure_cost("Start with closed status issues", size)


def benchmark_threads(scale):
    size = 200 * scale

    def format_comments(count, text):
        return "".join(f"\n### Ann\n{text} number {number}, about the *total*.\n" for number in range(count))

    with Scratch("wait") as scratch:
        fleet = MeteredFleet(scratch).launch_process().wait_until_ready()
        fleet.reset_cost()
        scratch.write_item(10, extra_text=f"\n## Comments\n{format_comments(size, 'Remark')}")
        scratch.wait_for_events("prompt", 1)
        fleet.wait_until_idle()
        yield fleet.measure_cost("Start a run on a thread of comments", size)
        scratch.replace_item_text(
            10,
            scratch.get_item_path(10).read_text() + format_comments(size, "News") + format_comments(1, "/imp Question"),
        )
        scratch.wait_for_events("interrupted", 1)
        fleet.wait_until_idle()
        yield fleet.measure_cost("As many again arrive at once, during the run", size)


def benchmark_agents(scale):
    size = 50 * scale
    for kind, label in (("the same", lambda number: "area/all"), ("distinct", lambda number: f"area/{number}")):
        with Scratch() as scratch:
            fleet = MeteredFleet(
                scratch, agents={f"A{n}": {"labels": [label(n)]} for n in range(size)}
            ).launch_process()
            yield fleet.wait_until_ready().measure_cost(f"Start agents with {kind} labels", size)
            numbers = range(size + 10, 2 * size + 10)
            for agent, number in enumerate(numbers):
                scratch.write_item(number, labels=["agent/ready", label(agent)])
            scratch.wait_for_text(numbers, "status: Done")
            fleet.wait_until_idle()
            yield fleet.measure_cost("They work one item each", size)


def benchmark_parked(scale):
    size = 100 * scale
    with Scratch("ask") as scratch:
        fleet = MeteredFleet(scratch).launch_process().wait_until_ready()
        fleet.reset_cost()
        scratch.write_items(size, first=10)
        scratch.wait_for_text(range(10, size + 10), "agent/needs-input")
        fleet.wait_until_idle()
        yield fleet.measure_cost("Park items on a question", size)
        fleet.kill_process()
        yield fleet.launch_process().wait_until_ready().measure_cost("Restart on them", size)
        assert fleet.run_command("announce", "The staging database is slow").returncode == 0
        fleet.wait_until_idle()
        yield fleet.measure_cost("An announcement reaches them", size)
        assert fleet.run_command("status").returncode == 0
        yield fleet.measure_cost("`status` lists them", size)


def benchmark_repository(scale):
    size = 2000 * scale
    with Scratch() as scratch:
        create_remote(remote := scratch.directory / "remote.git", size)
        fleet = MeteredFleet(scratch, repos={"app": {"url": str(remote)}}).launch_process().wait_until_ready()
        fleet.reset_cost()
        scratch.write_items(4, first=10)
        scratch.wait_for_text(range(10, 14), "status: Done")
        fleet.wait_until_idle()
        times = psutil.Process(fleet.process.pid).cpu_times()
        note = f"{format_duration(times.children_user + times.children_system)} in git"
        yield fleet.measure_cost("Four items in a repository of files", size, note=note)


GITEA_JOBS = (benchmark_reviews, benchmark_organisations)
_JOBS = (
    benchmark_empty,
    benchmark_sync,
    benchmark_backlog,
    benchmark_statuses,
    benchmark_threads,
    benchmark_trickle,
    benchmark_agents,
    benchmark_parked,
    benchmark_repository,
    benchmark_lookups,
    benchmark_commands,
    benchmark_pages,
    benchmark_results,
    *GITEA_JOBS,
    benchmark_check_logs,
    benchmark_attachments,
    benchmark_plans,
    benchmark_gate,
    benchmark_first_syncs,
    benchmark_trackers,
)
JOBS = {job.__name__.removeprefix("benchmark_"): job for job in _JOBS}


def generate_rows(names, get_gitea):
    for job in map(JOBS.get, names):
        arguments = [get_gitea()] if job in GITEA_JOBS else []
        for costs in zip(list(job(1, *arguments)), job(10, *arguments), strict=True):
            small, large = costs
            yield (
                small.job,
                _join_cells(cost.size and f"{cost.size:,}" for cost in costs),
                _join_cells(cost.seconds and format_duration(cost.seconds) for cost in costs),
                _join_cells(cost.floor and format_duration(cost.floor) for cost in costs),
                _join_cells(format_duration(cost.cpu) for cost in costs),
                f"{large.cpu / small.cpu:.1f}x",
                _join_cells(cost.peak_mb and f"{cost.peak_mb:.0f}" for cost in costs),
                "" if large.stall is None else format_duration(large.stall) if large.stall else "under 10 ms",
                _join_cells(cost.note for cost in costs),
            )


def _join_cells(texts):
    return " / ".join(filter(None, texts))
