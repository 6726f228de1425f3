"""The commands that send an action to the control API."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from runtime.cli.options import AsJson, FleetFile, ItemName, Yes
from runtime.domain.errors import BoardmateError
lazy from runtime.cli import terminal
lazy from runtime.cli.client import FleetClient
lazy from runtime.cli.confirmation import confirm_action, confirm_dismissal
lazy from runtime.control import requests
lazy from runtime.control.views import ActionResult
lazy from runtime.domain.model.labels import PRIORITIES, Priority

Words = Annotated[list[str], typer.Argument(metavar="TEXT", help="Quotes are optional; - reads standard input.")]
OptionalWords = Annotated[list[str] | None, typer.Argument(metavar="[TEXT]", help="Posted as your comment.")]
Body = Annotated[str, typer.Option(help="The description; - reads standard input.")]
Question = Annotated[
    str | None, typer.Option(metavar="VERSION", help="Only if this question, as `status` names it, is still open.")
]
Hold = Annotated[
    str | None, typer.Option(metavar="VERSION", help="Only if the hold is still this one, as `status` names it.")
]
ItemVersion = Annotated[
    str | None, typer.Option("--if-version", metavar="VERSION", help="Only if `why` would still show this version.")
]
Key = Annotated[
    str, typer.Option("--idempotency-key", metavar="KEY", help="A command that repeats this key changes nothing.")
]
MAX_STDIN_BYTES = 2**20


def read_text(words: list[str] | None) -> str:
    if words != ["-"]:
        return " ".join(words or ())
    if len(data := sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)) > MAX_STDIN_BYTES:
        raise BoardmateError("The text is larger than 1 MB.")
    return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def parse_priority(name: str) -> Priority:
    for priority in PRIORITIES:
        if priority.casefold() == name.strip().casefold():
            return priority
    raise BoardmateError(f"The priority must be one of {', '.join(PRIORITIES)}.")


def send_action(fleet: Path, action: requests.Action, as_json: bool = False) -> None:
    result = FleetClient(fleet).send_request(action, ActionResult)
    return (
        terminal.print_json(result)
        if as_json
        else terminal.print_parts(terminal.render_line(result.message, max_bytes=1000))
    )


def send_confirmed_action(fleet: Path, action: requests.ItemAction, yes: bool) -> None:
    send_action(fleet, action if yes else confirm_action(FleetClient(fleet), action))


def answer(
    item: ItemName, words: Words, question: Question = None, yes: Yes = False, key: Key = "", *, fleet: FleetFile
) -> None:
    """Answer a question, in words or by an option's number."""
    send_confirmed_action(fleet, requests.Answer(item, read_text(words), question=question, idempotency_key=key), yes)


def comment(
    item: ItemName, words: Words, question: Question = None, yes: Yes = False, key: Key = "", *, fleet: FleetFile
) -> None:
    """Comment on an item, as a person."""
    send_confirmed_action(fleet, requests.Comment(item, read_text(words), question=question, idempotency_key=key), yes)


def hold(item: ItemName, reason: OptionalWords = None, key: Key = "", *, fleet: FleetFile) -> None:
    """Stop all work on an item until it is released."""
    send_action(fleet, requests.Hold(item, read_text(reason), idempotency_key=key))


def release(
    item: ItemName, note: OptionalWords = None, hold: Hold = None, yes: Yes = False, key: Key = "", *, fleet: FleetFile
) -> None:
    """Lift a hold."""
    send_confirmed_action(fleet, requests.Release(item, read_text(note), hold=hold, idempotency_key=key), yes)


def cancel(
    item: ItemName,
    close: Annotated[bool, typer.Option("--close", help="Also close it.")] = False,
    version: ItemVersion = None,
    yes: Yes = False,
    key: Key = "",
    *,
    fleet: FleetFile,
) -> None:
    """Take an item away from the agents."""
    send_confirmed_action(fleet, requests.Cancel(item, close, version=version, idempotency_key=key), yes)


def unblock(
    item: ItemName,
    blocker: Annotated[str, typer.Argument(help="The blocker's id, which need not exist.")],
    key: Key = "",
    *,
    fleet: FleetFile,
) -> None:
    """Remove a blocker from an item of a local board."""
    send_action(fleet, requests.Unblock(item, blocker, idempotency_key=key))


def retry(
    item: Annotated[str, typer.Argument(help="Left out: every failed write and paused executor.")] = "",
    dismiss: Annotated[bool, typer.Option("--dismiss", help="Give up all the failed writes instead.")] = False,
    write: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Only this failed write, as `status --json` names it. May be repeated."),
    ] = None,
    hold: Hold = None,
    yes: Yes = False,
    key: Key = "",
    *,
    fleet: FleetFile,
) -> None:
    """Try again now.

    As fits the item, it ends a backoff, sends failed writes again, lifts a hold or offers the item.
    """
    if dismiss and item:
        raise BoardmateError("--dismiss gives up every failed write, so it takes no item.")
    if hold is not None and not item:
        raise BoardmateError("--hold names the hold on one item, so it needs an item.")
    if write and item:
        raise BoardmateError("--write selects failed writes by key, so it takes no item.")
    write_keys = tuple(each.strip() for each in write) if write else None
    if item:
        send_confirmed_action(fleet, requests.Retry(item, hold=hold, idempotency_key=key), yes)
    elif dismiss:
        write_keys = write_keys if write_keys or yes else confirm_dismissal(FleetClient(fleet))
        send_action(fleet, requests.Dismiss(writes=write_keys, idempotency_key=key))
    else:
        send_action(fleet, requests.Retry(writes=write_keys, idempotency_key=key))


def pause(fleet: FleetFile) -> None:
    """Suspend every run, and start none."""
    send_action(fleet, requests.Pause())


def resume(fleet: FleetFile) -> None:
    """Let a paused fleet go on."""
    send_action(fleet, requests.Resume())


def add(
    title: Annotated[list[str], typer.Argument(metavar="TITLE")],
    body: Body = "",
    label: Annotated[list[str] | None, typer.Option("--label", "-l", help="May be repeated.")] = None,
    offer: Annotated[bool, typer.Option(help="Whether agents may take it.")] = True,
    tracker: Annotated[str, typer.Option(help="By default the local board, or the only tracker.")] = "",
    as_json: AsJson = False,
    key: Key = "",
    *,
    fleet: FleetFile,
) -> None:
    """Add an item to the board, and offer it."""
    action = requests.Add(read_text(title), read_text([body]), tuple(label or ()), tracker, offer, idempotency_key=key)
    send_action(fleet, action, as_json)


def announce(
    message: Words,
    priority: Annotated[
        str, typer.Option("--priority", "-p", help="CI-Blocker (stops all work), Critical, High, Medium or Low.")
    ] = "Medium",
    body: Body = "",
    expires: Annotated[str, typer.Option(help="Such as 4h. By default it stands until it is closed.")] = "",
    repo: Annotated[str, typer.Option(help="The one repo that it concerns.")] = "",
    prefix: Annotated[str, typer.Option(help="Whose it is. By default, Operator.")] = "",
    as_json: AsJson = False,
    key: Key = "",
    *,
    fleet: FleetFile,
) -> None:
    """Tell the agents something."""
    send_action(
        fleet,
        requests.Announce(
            read_text(message), parse_priority(priority), read_text([body]), prefix, repo, expires, idempotency_key=key
        ),
        as_json,
    )


COMMANDS = (answer, comment, hold, release, cancel, unblock, retry, pause, resume, add, announce)
