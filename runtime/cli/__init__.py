"""The `boardmate` command: argument parsing, terminal output, `init` and `doctor`. It may import every other layer.

Typer derives the names and help of commands and options from the functions and their parameters. Each command imports
lazily, so that the others start quickly.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from runtime.cli import actions, queries, report, review, run, setup_commands, simulate, tool, tracking, workspaces
from runtime.cli.garbage_collection import tune_collection
from runtime.domain.errors import BoardmateError, SettingsError, get_innermost_error
lazy from runtime.cli.crash import describe_crash

app = typer.Typer(name="boardmate", pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def boardmate(
    context: typer.Context,
    fleet: Annotated[Path, typer.Option(envvar="BOARDMATE_FLEET", help="The fleet file.")] = Path("fleet.toml"),
    dry_run: run.DryRun = False,
    once: run.Once = False,
    logs: run.Logs = run.LogStyle.auto,
    version: setup_commands.Version = False,
) -> None:
    """Run a fleet of named coding agents as teammates on your issue tracker. With no command, runs the fleet."""
    context.obj = fleet
    if context.invoked_subcommand is None:
        run.run(fleet, dry_run, once, logs)


for command in (
    *(setup_commands.init, setup_commands.doctor, run.run, run.work, queries.dashboard, simulate.simulate),
    *(
        run.runner,
        queries.status,
        report.report,
        queries.runs,
        queries.logs,
        queries.why,
        *actions.COMMANDS,
        *review.COMMANDS,
    ),
    *(workspaces.workspaces, setup_commands.plugins, setup_commands.schema),
):
    app.command()(command)
app.command(context_settings=tool.CONTEXT_SETTINGS)(tool.tool)
app.add_typer(tracking.app, name="tracking")


def main() -> None:
    try:
        with tune_collection():
            app(prog_name="boardmate")
    except Exception as error:
        cause = get_innermost_error(error)
        print(cause if isinstance(cause, BoardmateError) else describe_crash(error), file=sys.stderr)
        sys.exit(2 if isinstance(cause, SettingsError) else 1)
