"""On a terminal, shows what an action applies to, and makes the request name the version that was shown."""

import sys

import typer
from msgspec.structs import replace

from runtime.cli import renderers, terminal
from runtime.cli.client import FleetClient
from runtime.control import requests
from runtime.control.views import ItemDetail, Overview
from runtime.domain.errors import BoardmateError
from runtime.domain.rules.ladder import expand_option_number
from runtime.domain.text.formatting import format_count, truncate_to_line


def confirm_action(client: FleetClient, action: requests.ItemAction) -> requests.ItemAction:
    """Return `action` as the person confirmed it. One that names a version, or has no terminal, is unchanged."""
    if action.is_versioned or not _has_terminal():
        return action
    try:
        view = client.send_request(requests.GetItem(action.item), ItemDetail)
    except BoardmateError:  # the action reports it; if no fleet runs, it reads the board first and may find the item
        return action
    action, prompt = _bind_action(action, view)
    if prompt:
        terminal.print_parts(*renderers.render_action_subject(view))
        _require_confirmation(prompt)
    return action


def confirm_dismissal(client: FleetClient) -> tuple[str, ...] | None:
    """Return the keys of the failed writes that the person saw and confirmed. With no terminal, return None."""
    if not _has_terminal():
        return None
    if rows := client.send_request(requests.GetOverview(), Overview).needs.failed_writes:
        terminal.print_parts(*map(renderers.render_failed_write, rows))
        _require_confirmation(f"Discard {format_count(len(rows), 'failed write')}?")
    return tuple(row.write for row in rows)


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _require_confirmation(prompt: str) -> None:
    if not typer.confirm(prompt):
        raise BoardmateError("Nothing was sent.")


def _bind_action(action: requests.ItemAction, view: ItemDetail) -> tuple[requests.ItemAction, str | None]:
    """Return `action` with the version that `view` shows, and the prompt, if the action needs one."""
    item, question = view.item, view.question
    is_unanswered = bool(item.question_version) and not (question and question.answer)
    match action:
        case requests.Answer():
            text = expand_option_number(action.text, question.options if question else ())
            prompt = f"Answer “{truncate_to_line(text, 300)}”?" if is_unanswered else None
            return replace(action, question=item.question_version, text=text), prompt
        case requests.Comment():
            text = expand_option_number(action.text, question.options if question else ())
            prompt = f"The comment counts as the answer “{truncate_to_line(text, 300)}”. Post it?"
            return replace(action, question=item.question_version), prompt if is_unanswered else None
        case requests.Release() | requests.Retry():
            return replace(action, hold=item.hold_version), "Lift this hold?" if item.hold_version else None
    return replace(action, version=item.version), "Take it away from the agents?"
