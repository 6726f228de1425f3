"""`boardmate tracking`: the ten operations on status issues and announcements."""

from pathlib import Path
from typing import Annotated

import typer

from runtime.cli.actions import Key, OptionalWords, Words, announce, parse_priority, read_text, send_action
from runtime.cli.options import AsJson, FleetFile, ItemName
lazy from runtime.cli import renderers, terminal
lazy from runtime.cli.client import FleetClient
lazy from runtime.control import requests
lazy from runtime.control.views import AnnouncementReview, AnnouncementRow, TrackingState

app = typer.Typer(help="Work with status issues and announcements.", rich_markup_mode=None, no_args_is_help=True)
Prefix = Annotated[str, typer.Argument(help="Such as AUTO-IMP, or an agent's handle.")]
IfCycle = Annotated[
    int | None, typer.Option("--if-cycle", metavar="NUMBER", min=0, help="Only if this is still the latest cycle.")
]


@app.command()
def create_status(
    prefix: Prefix,
    body: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]", help="The state, for people.")] = None,
    role: Annotated[str, typer.Option(help="For the title. By default, the agent's.")] = "",
    as_json: AsJson = False,
    cycle: IfCycle = None,
    key: Key = "",
    *,
    fleet: FleetFile,
) -> None:
    """Open the next status issue, closing the last."""
    send_action(fleet, requests.CreateStatus(prefix, read_text(body), role, cycle=cycle, idempotency_key=key), as_json)


@app.command()
def update_status(prefix: Prefix, note: Words, cycle: IfCycle = None, key: Key = "", *, fleet: FleetFile) -> None:
    """Add a note to the open status issue."""
    send_action(fleet, requests.UpdateStatus(prefix, read_text(note), cycle=cycle, idempotency_key=key))


@app.command()
def close_status(
    prefix: Prefix, comment: OptionalWords = None, cycle: IfCycle = None, key: Key = "", *, fleet: FleetFile
) -> None:
    """Close the open status issue."""
    send_action(fleet, requests.CloseStatus(prefix, read_text(comment), cycle=cycle, idempotency_key=key))


@app.command()
def last_state(prefix: Prefix, as_json: AsJson = False, *, fleet: FleetFile) -> None:
    """Show the latest status issue and its notes."""
    view = FleetClient(fleet).send_request(requests.GetTracking(prefix), TrackingState)
    return terminal.print_json(view) if as_json else terminal.print_parts(*renderers.render_last_state(view))


@app.command()
def next_cycle(prefix: Prefix, as_json: AsJson = False, *, fleet: FleetFile) -> None:
    """Print the next cycle's number."""
    number = FleetClient(fleet).send_request(requests.GetTracking(prefix), TrackingState).next_cycle
    print(f'{{"next_cycle": {number}}}' if as_json else number)


app.command()(announce)


@app.command()
def close_announcement(item: ItemName, reason: OptionalWords = None, key: Key = "", *, fleet: FleetFile) -> None:
    """Close an announcement."""
    send_action(fleet, requests.CloseAnnouncement(item, read_text(reason), idempotency_key=key))


def _print_announcements(fleet: Path, prefixes: list[str], lowest: str, as_json: bool) -> None:
    request = requests.GetAnnouncements(",".join(prefixes), parse_priority(lowest))
    rows = FleetClient(fleet).send_request(request, list[AnnouncementRow])
    return terminal.print_json(rows) if as_json else terminal.print_parts(renderers.render_announcements(rows))


@app.command()
def announcements(
    prefix: Annotated[list[str] | None, typer.Option(help="Only this prefix's. May be repeated.")] = None,
    min_priority: Annotated[str, typer.Option(help="The lowest to show.")] = "Low",
    as_json: AsJson = False,
    *,
    fleet: FleetFile,
) -> None:
    """List open announcements, the most urgent first."""
    _print_announcements(fleet, prefix or [], min_priority, as_json)


@app.command()
def own(prefix: Prefix, as_json: AsJson = False, *, fleet: FleetFile) -> None:
    """List one prefix's open announcements."""
    _print_announcements(fleet, [prefix], "Low", as_json)


@app.command()
def review(prefix: Prefix, as_json: AsJson = False, *, fleet: FleetFile) -> None:
    """Show what an agent hears, and close its stale ones."""
    view = FleetClient(fleet).send_request(requests.ReviewAnnouncements(prefix), AnnouncementReview)
    return terminal.print_json(view) if as_json else terminal.print_parts(*renderers.render_review(view))
