"""The command that runs a fleet against simulated trackers, agents and people."""

import sys
from typing import Annotated

import typer
lazy import msgspec
lazy from rich.console import Console
lazy from rich.progress import track

from runtime.cli.options import FleetFile
lazy from runtime.testing.simulation.report import Plan, build_report, format_report, run_seeds

MAX_ITEMS = 100_000


def simulate(
    context: typer.Context,
    fleet: FleetFile,
    days: Annotated[float, typer.Option(min=0.05, max=366, help="How long work is offered, in simulated days.")] = 7,
    items_per_day: Annotated[float, typer.Option(min=0, max=MAX_ITEMS, help="How much work people offer.")] = 20,
    seed: Annotated[int, typer.Option(min=0, help="Decides all that happens. With --seeds, the first.")] = 0,
    seeds: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many seeds to run.")] = 1,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="How many processes share the seeds.")] = 1,
    faults: Annotated[bool, typer.Option(help="Crashes, outages, failed requests and clock skew.")] = True,
    random_fleets: Annotated[
        bool, typer.Option("--random-fleets", help="Read no fleet file: each seed draws rival fleets and heavy faults.")
    ] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Print every event of one seed, on stderr.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Simulate the fleet, check its guarantees, and forecast its load on the trackers. It needs no credentials.

    Exits with 1 if a guarantee is broken or the forecast passes a tracker's limit."""
    if not days * items_per_day <= MAX_ITEMS:
        raise typer.BadParameter(f"--days times --items-per-day must be a number up to {MAX_ITEMS:,}.")
    if trace and seeds > 1:
        raise typer.BadParameter("--trace follows one seed; leave --seeds out.")
    has_fleet_option = getattr(context.get_parameter_source("fleet"), "name", None) == "COMMANDLINE"
    if random_fleets and (has_fleet_option or not faults):
        raise typer.BadParameter("--random-fleets draws its own fleets and faults; leave --fleet and --no-faults out.")
    plan = Plan(file=None if random_fleets else fleet, days=days, items_per_day=items_per_day, faults=faults)
    plan.build_scenario(seed)  # a bad fleet file is refused before any process starts
    if trace:
        outcomes = [plan.run_seed(seed, lambda line: print(line, file=sys.stderr))]
    else:
        results, console = run_seeds(plan, range(seed, seed + seeds), jobs), Console(stderr=True)
        outcomes = list(track(results, "Simulating", seeds, console=console, disable=not sys.stderr.isatty()))
    report = build_report(plan, outcomes)
    print(msgspec.json.encode(report).decode() if as_json else format_report(report))
    raise typer.Exit(0 if report.passed else 1)
