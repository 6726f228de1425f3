"""The commands that run agents: the whole fleet, one item in the foreground, or a pool's runs on this host."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
lazy import anyio

from runtime.cli.garbage_collection import defer_collection
from runtime.cli.options import FleetFile, ItemName
from runtime.domain.errors import SettingsError
lazy from runtime import plugins
lazy from runtime.cli.foreground import run_foreground, run_single_item
lazy from runtime.domain.model.settings import ServerSettings
lazy from runtime.domain.ports.executor import RunnerSetup
lazy from runtime.domain.text.hints import describe_choices
lazy from runtime.settings.load import load_settings
lazy from runtime.telemetry.logs import configure_logging


class LogStyle(StrEnum):
    auto = "auto"
    text = "text"
    json = "json"


DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Read the board, start no agent, write nothing; say what would be done.")
]
Once = Annotated[bool, typer.Option("--once", help="Stop when nothing is left that can go on without a person.")]
Logs = Annotated[LogStyle, typer.Option(help="auto is text on a terminal, and JSON otherwise.")]


def run(fleet: FleetFile, dry_run: DryRun = False, once: Once = False, logs: Logs = LogStyle.auto) -> None:
    """Run the fleet in the foreground, until Ctrl-C or SIGTERM."""
    defer_collection()
    run_foreground(fleet, logs.value, dry_run=dry_run, once=once)


def work(
    item: ItemName,
    agent: Annotated[str, typer.Option(help="A prefix or handle. By default, the first whose labels match.")] = "",
    *,
    fleet: FleetFile,
) -> None:
    """Work one item in the foreground, asking its questions here."""
    defer_collection()
    raise typer.Exit(run_single_item(fleet, item, agent))


def runner(
    fleet: FleetFile,
    slots: Annotated[int, typer.Option(min=1, max=10_000, help="How many runs this host takes at once.")] = 2,
    pool: Annotated[str, typer.Option(help="The executor to serve, if the fleet file has several pools.")] = "",
    state_dir: Annotated[Path | None, typer.Option(help="For workspaces.  [default: <state_dir>/runner]")] = None,
    host: Annotated[str, typer.Option(help="Where /metrics is served.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Its port; 0 takes any.")] = 9466,
    logs: Logs = LogStyle.auto,
) -> None:
    """Run agents on this host for a fleet's pool. SIGTERM lets them finish, and a second one stops them."""
    renderer = configure_logging(logs.value)
    executors = load_settings(fleet, secrets=False).executors
    providers = {name: plugins.load_kind("executors", executor.kind) for name, executor in executors.items()}
    pools = [name for name, provider in providers.items() if provider.runner]
    if not pools:
        raise SettingsError(f'{fleet}: no executor is a pool of hosts; add one with kind = "temporal".')
    if (pool := pool or (pools[0] if len(pools) == 1 else "")) not in pools:
        raise SettingsError(f"{fleet}: --pool must name one of the fleet's pools; {describe_choices(pool, pools)}")
    served = (pool, providers[pool].runs(executors[pool].options))
    settings = load_settings(fleet, secrets=False, except_keys=tuple(f"executors.{name}." for name in served))
    renderer.secrets = settings.secrets
    directory = (state_dir or settings.state_dir / "runner").absolute()
    setup = RunnerSetup(
        settings=settings, name=pool, slots=slots, folder=directory, metrics=ServerSettings(host=host, port=port)
    )
    anyio.run(providers[pool].runner, setup, backend_options={"use_uvloop": True})
