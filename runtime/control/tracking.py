"""The queries and actions on status issues and announcements. A prefix need not be one of this fleet's agents."""

import hashlib
import re

from runtime.control import items, requests
from runtime.control.current_action import derive_write_key
from runtime.control.fleet import Fleet
from runtime.control.operator_writes import (
    check_text,
    check_visible,
    confirm_creation,
    confirm_writes,
    require_text,
    wait_for_writes,
)
from runtime.control.overview import build_announcement_rows
from runtime.control.views import ActionResult, AnnouncementReview, AnnouncementRow, StatusIssue, TrackingState
from runtime.domain.errors import BoardmateError
from runtime.domain.model.items import normalize_name
from runtime.domain.model.records import Condition
from runtime.domain.rules import announcements
from runtime.domain.rules.status import Cycle
from runtime.domain.text import durations, wording
from runtime.domain.text.formatting import truncate_text, truncate_to_line
from runtime.execution.names import format_names
from runtime.tracker import scopes
from runtime.tracker.board import OPERATOR
from runtime.tracker.tracking import Notice

DEFAULT_CLOSE_COMMENT = "Closed by the operator."


def _resolve_prefix(fleet: Fleet, name: str) -> str:
    """Return the prefix of the agent with the prefix or handle `name`, or else `name` if it is a valid prefix."""
    if agent := fleet.settings.find_agent(name):
        return agent.prefix
    if not re.fullmatch(r"\w(?:[\w.-]{0,62}\w)?", name.strip()):
        raise BoardmateError("A prefix is letters and digits, with only . _ or - between them.")
    return name.strip()


def _resolve_status_prefix(fleet: Fleet, request: requests.StatusAction) -> str:
    """Return the prefix of `request`. Raise `BoardmateError` if it names a cycle that is not the latest."""
    prefix = _resolve_prefix(fleet, request.prefix)
    if request.cycle not in (None, number := fleet.tracking.next_cycle(prefix) - 1):
        raise BoardmateError(f"The latest cycle of {prefix} is {number}, not {request.cycle}, so nothing was done.")
    return prefix


def _list_open_cycles(fleet: Fleet, prefix: str) -> list[Cycle]:
    return [cycle for cycle in fleet.tracking.get_board(prefix).cycles.list_cycles(prefix) if cycle.entry.item.open]


def get_state(fleet: Fleet, request: requests.GetTracking) -> TrackingState:
    prefix, last = _resolve_prefix(fleet, request.prefix), None
    board = fleet.tracking.get_board(prefix)
    if cycle := fleet.tracking.get_last_cycle(prefix):
        item = cycle.entry.item
        last = StatusIssue(
            name=board.format_reference(item),
            title=item.title,
            body=item.body,
            url=item.url,
            open=item.open,
            cycle=cycle.number,
            notes=[truncate_text(note.text, 2000) for note in board.mirror.notes(item.id) if note.text][-20:],
        )
    return TrackingState(prefix=prefix, last=last, next_cycle=fleet.tracking.next_cycle(prefix))


async def fetch_state(fleet: Fleet, request: requests.GetTracking) -> TrackingState:
    """As `get_state`, after the board has filled its mirror with any notes that it lacks."""
    await fleet.tracking.last_state(_resolve_prefix(fleet, request.prefix))
    return get_state(fleet, request)


def list_announcements(fleet: Fleet, request: requests.GetAnnouncements) -> list[AnnouncementRow]:
    prefixes = [_resolve_prefix(fleet, name) for name in request.prefixes.split(",") if name.strip()]
    return build_announcement_rows(fleet, fleet.tracking.read_announcements(prefixes, request.lowest))


async def create_status(fleet: Fleet, request: requests.CreateStatus) -> ActionResult:
    """Close the open status issue and create the next, since a prefix has at most one."""
    prefix, tracking = _resolve_status_prefix(fleet, request), fleet.tracking
    if fleet.root and prefix in fleet.settings.agents:
        raise BoardmateError(f"{prefix} keeps its own status issue while the fleet runs; add a note to it instead.")
    board, agent = tracking.get_board(prefix), fleet.settings.agents.get(prefix)
    body = check_text(board, request.body)
    closing = [tracking.close_status(prefix, cycle, wording.SUPERSEDED) for cycle in _list_open_cycles(fleet, prefix)]
    await wait_for_writes(fleet, closing)
    _resolve_status_prefix(fleet, request)  # another request may have opened the next cycle meanwhile
    message = f"Opened {{}} as cycle {tracking.next_cycle(prefix)} of {prefix}."
    receipt = tracking.create_status(prefix, request.role.strip() or (agent.role if agent else "Agent"), body, None)
    return await confirm_creation(fleet, board, receipt, message)


async def update_status(fleet: Fleet, request: requests.UpdateStatus) -> ActionResult:
    prefix = _resolve_status_prefix(fleet, request)
    note = check_text(fleet.tracking.get_board(prefix), require_text(request.note, "note"))
    if (receipt := fleet.tracking.update_status(prefix, note, derive_write_key())) is None:
        raise items.UnknownName(f"{prefix} has no open status issue.")
    return await confirm_writes(fleet, [receipt], f"Added the note to the status issue of {prefix}.")


async def close_status(fleet: Fleet, request: requests.CloseStatus) -> ActionResult:
    prefix = _resolve_status_prefix(fleet, request)
    if not (cycles := _list_open_cycles(fleet, prefix)):
        raise items.UnknownName(f"{prefix} has no open status issue.")
    comment = check_visible(request.comment).strip() or DEFAULT_CLOSE_COMMENT
    receipts = [fleet.tracking.close_status(prefix, cycle, comment) for cycle in cycles]
    note = " The running agent opens the next at its next heartbeat." if fleet.leadership.is_owner(prefix) else ""
    return await confirm_writes(fleet, receipts, f"Closed the status issue of {prefix}.{note}")


def _resolve_repo_name(fleet: Fleet, name: str) -> str:
    """Return the full name of the repository that `name`, a table's or a repository's, means."""
    boards, tables = fleet.boards, fleet.settings.repos.values()
    named = scopes.find_named_repository(boards, name)
    own = next((table for table in tables if table.url and normalize_name(table.name) == normalize_name(name)), None)
    if named and named.repository and not own:
        return named.repository.full_name
    for table in [own] if own else tables:
        is_general = not table.url and boards[table.forge].repositories.is_organisation
        if not is_general and (repo := boards.find_named_repo(table, name)):
            return announcements.get_repo_slug(repo)
    known = [each.name for board in boards if board.repositories.is_organisation for each in board.repositories]
    known += [table.name for table in tables if table.url or not boards[table.forge].repositories.is_organisation]
    listed = format_names(list(dict.fromkeys(known))) or "none"
    raise items.UnknownName(f"There is no repo {truncate_to_line(name, 80)}; the fleet has {listed}.")


async def create_announcement(fleet: Fleet, request: requests.Announce) -> ActionResult:
    prefix = _resolve_prefix(fleet, request.prefix) if request.prefix else OPERATOR
    board, message = fleet.tracking.get_board(prefix), require_text(request.message, "message")
    scope = _resolve_repo_name(fleet, name) if (name := request.repo.strip()) else ""
    target = scopes.select_announcement_target(board, scopes.find_named_repository(fleet.boards, scope))
    board = target.board
    try:
        expires = board.clock.now() + durations.parse_duration(request.expires) if request.expires else None
    except ValueError as error:
        raise BoardmateError(f"expires {str(error).rstrip('.')}.") from None
    identity = normalize_name(f"{request.priority} {name} {message}").encode(errors="replace")
    condition = Condition(
        key=f"{prefix}:{hashlib.sha256(identity).hexdigest()[:16]}",
        repo=scope,
        expires=expires,
    )
    body = check_text(board, request.body)
    notice = Notice(
        message=message, priority=request.priority, condition=condition, body=body, repository_id=target.repository_id
    )
    if (receipt := fleet.tracking.announce(prefix, notice, board.name, derive_write_key())) is None:
        return ActionResult(message="That is announced already.")
    return await confirm_creation(fleet, board, receipt, f"Announced as {{}}, at priority {request.priority}.")


async def close_announcement(fleet: Fleet, request: requests.CloseAnnouncement) -> ActionResult:
    board, entry = items.find_item(fleet, request.item)
    if (announcement := board.mirror.announcements.get(entry.item.id)) is None:
        raise BoardmateError(f"{board.format_reference(entry.item)} is not an open announcement.")
    reason = check_visible(request.reason).strip() or DEFAULT_CLOSE_COMMENT
    receipt = fleet.tracking.close_announcement(OPERATOR, announcement, reason)
    return await confirm_writes(fleet, [receipt], f"Closed {board.format_reference(entry.item)}.", announcement.key)


async def review_announcements(fleet: Fleet, request: requests.ReviewAnnouncements) -> AnnouncementReview:
    if (prefix := _resolve_prefix(fleet, request.prefix)) not in fleet.settings.agents:
        raise items.UnknownName(f"There is no agent {prefix}; the fleet has {', '.join(fleet.settings.agents)}.")
    review = fleet.tracking.review(prefix)
    receipts = (fleet.boards[stale.tracker].writes.get_receipt(f"close-{stale.item.id}") for stale in review.closed)
    await wait_for_writes(fleet, list(filter(None, receipts)))
    groups = {"others": review.others, "own": review.own, "closed": review.closed}
    return AnnouncementReview(**{name: build_announcement_rows(fleet, list(group)) for name, group in groups.items()})
