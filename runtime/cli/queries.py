"""The commands that inspect a fleet."""

import time
from typing import Annotated
from urllib.parse import quote

import typer
lazy from rich.console import Group
lazy from rich.live import Live

from runtime.cli.options import AsJson, FleetFile, ItemName
from runtime.domain.errors import BoardmateError
lazy from runtime.cli import renderers
lazy from runtime.cli.client import FleetClient
lazy from runtime.cli.log_view import print_log, read_log
lazy from runtime.cli.terminal import create_console, print_json, print_parts, render_line
lazy from runtime.control.requests import GetItem, GetOverview, GetRuns
lazy from runtime.control.views import ItemDetail, Overview, RunRow


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until Ctrl-C.")] = False,
    tree: Annotated[bool, typer.Option("--tree", help="Also show the supervision tree.")] = False,
    as_json: AsJson = False,
    *,
    fleet: FleetFile,
) -> None:
    """Show what needs you, the agents and the spend."""
    client = FleetClient(fleet)
    view = client.send_request(GetOverview(), Overview)
    if not watch:
        return print_json(view) if as_json else print_parts(*renderers.render_status(view, tree))
    console, error_message = create_console(), None
    is_interactive = console.is_terminal and not as_json
    with Live(console=console, screen=is_interactive, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            parts = [render_line(error_message, "red")] if error_message else renderers.render_status(view, tree)
            if is_interactive:
                live.update(Group(*parts), refresh=True)
            elif as_json:
                print_json({"error": error_message} if error_message else view, None)
            else:
                print_parts(*parts, "")
            time.sleep(1 if is_interactive else 2)
            try:
                view, error_message = client.send_request(GetOverview(), Overview), None
            except BoardmateError as error:  # keep watching while the fleet restarts
                error_message = str(error)


def runs(
    item: Annotated[str, typer.Argument(help="Only this item's.")] = "",
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=500, help="How many.")] = 20,
    as_json: AsJson = False,
    *,
    fleet: FleetFile,
) -> None:
    """List the latest runs, newest first."""
    rows = FleetClient(fleet).send_request(GetRuns(item, limit), list[RunRow])
    return print_json(rows) if as_json else print_parts(renderers.render_runs(rows, time.time()))


def logs(
    item: Annotated[str, typer.Argument(help="Such as 12, BOARD-7 or ENG-42.")] = "",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on showing it, until Ctrl-C.")] = False,
    prompts: Annotated[bool, typer.Option("--prompts", help="Show the prompts in full.")] = False,
    run: Annotated[str, typer.Option(help="One run, by its id, in place of an item.")] = "",
    as_json: AsJson = False,
    *,
    fleet: FleetFile,
) -> None:
    """Show what was decided and said on an item."""
    if bool(item) == bool(run):
        raise BoardmateError("Name an item, or one run with --run.")
    entries = read_log(FleetClient(fleet), item or None, run or None, follow=follow)
    if not as_json:
        return print_log(entries, show_prompts=prompts)
    for entry in entries:
        print_json(entry, None)


def why(item: ItemName, as_json: AsJson = False, *, fleet: FleetFile) -> None:
    """Say why an item is or is not being worked."""
    view = FleetClient(fleet).send_request(GetItem(item), ItemDetail)
    return print_json(view) if as_json else print_parts(*renderers.render_explanation(view))


def dashboard(
    at: Annotated[str, typer.Option(help="The fleet's address as the browser sees it, behind a tunnel or proxy.")] = "",
    *,
    fleet: FleetFile,
) -> None:
    """Print the link that signs you in to the dashboard. It holds the operator's token, so keep it to yourself."""
    if at and not at.lower().startswith(("http://", "https://")):
        raise BoardmateError("--at must begin with https:// or http://.")
    if (found := FleetClient(fleet).find_running_fleet()) is None:
        raise BoardmateError("The fleet is not running, and it serves the dashboard; start it with `boardmate run`.")
    address, token = found
    print(f"{(at or address).rstrip('/')}/#token={quote(token, safe='')}")  # a browser never sends a fragment
