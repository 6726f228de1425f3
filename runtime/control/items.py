"""Finds items by name, and builds their rows."""

from collections.abc import Iterable, Sequence
from typing import cast

import msgspec
from msgspec.structs import replace

from runtime.control import item_status, versions
from runtime.control.fleet import Fleet
from runtime.control.views import ItemRow, ItemState, QuestionRow
from runtime.domain.errors import BoardmateError
from runtime.domain.model.items import normalize_name
from runtime.domain.model.jobs import Job, Phase
from runtime.domain.model.labels import Labels
from runtime.domain.model.mirror import Entry, build_item_key
from runtime.domain.model.repositories import build_item_id
from runtime.domain.rules import comments
from runtime.domain.text import plan_wording
from runtime.domain.text.formatting import truncate_text, truncate_to_line
from runtime.tracker.board import Board
from runtime.tracker.expectations import find_open_question
lazy from runtime.agent.run import Run

MAX_CHOICES = 10
"""The maximum number of items that the error for an ambiguous name lists."""


class UnknownName(BoardmateError):
    """The request names something that the fleet does not have."""


def find_board(fleet: Fleet, name: str) -> Board:
    for board in fleet.boards:
        if normalize_name(board.name) == normalize_name(name):
            return board
    raise UnknownName(f"There is no tracker {name}; the fleet has {', '.join(fleet.settings.trackers)}.")


def _list_named_entries(fleet: Fleet, board: Board, name: str) -> list[Entry]:
    """Return the items of `board` that `name` may mean. A bare number may mean one in each repository."""
    name, store = name.strip().removeprefix("#"), fleet.store
    repository_name, number = board.names.split_reference(name)
    if item_id := board.names.parse_reference(name):
        ids = [item_id]
    elif board.repositories.is_organisation and not repository_name and board.names.parse_number(number):
        ids = [build_item_id(number, repository.id) for repository in board.repositories]
    else:
        matches = list(store.scan_rows(store.items, "item_by_identifier", tracker=board.name, identifier=name))
        ids = [matches[0].item.id if matches else name if repository_name else number]
    return list(filter(None, map(board.mirror.entry, ids)))


def list_matches(fleet: Fleet, name: str) -> list[tuple[Board, Entry]]:
    """A key, such as `main/12`, is never ambiguous. An owner may have a tracker's name, as in `acme/site#12`."""
    tracker, _, rest = name.partition("/")
    board = next((each for each in fleet.boards if rest and normalize_name(each.name) == normalize_name(tracker)), None)
    if board and board.repositories.is_organisation and (entry := board.mirror.entry(rest)):
        return [(board, entry)]
    if board and (entries := _list_named_entries(fleet, board, rest)):
        return [(board, entry) for entry in entries]
    return [(board, entry) for board in fleet.boards for entry in _list_named_entries(fleet, board, name)]


def _describe_ambiguity(name: str, found: list[tuple[Board, Entry]]) -> str:
    has_several_trackers = len({board.name for board, _ in found}) > 1
    choices = [
        f"{board.name}/" * has_several_trackers
        + (board.format_reference(entry.item) if board.repositories.is_organisation else entry.item.identifier)
        for board, entry in sorted(found, key=lambda pair: not pair[1].item.open)[:MAX_CHOICES]
    ]
    rest = f", or one of {len(found) - MAX_CHOICES:,} more" if len(found) > MAX_CHOICES else ""
    owner = "tracker" if has_several_trackers else "repository"
    return f"More than one {owner} has an item {name.removeprefix('#')}; write {' or '.join(choices)}{rest}."


def _select_match(name: str, found: list[tuple[Board, Entry]]) -> tuple[Board, Entry] | None:
    if len(found) > 1:
        raise BoardmateError(_describe_ambiguity(name.strip(), found))
    return found[0] if found else None


def find_board_item(fleet: Fleet, board: Board, name: str) -> Entry | None:
    """Return the item of `board` that `name` means. Raise `BoardmateError` if it means several."""
    match = _select_match(name, [pair for pair in list_matches(fleet, name.strip()) if pair[0] is board])
    return match[1] if match else None


def find_item(fleet: Fleet, name: str) -> tuple[Board, Entry]:
    if (match := _select_match(name, list_matches(fleet, name.strip()))) is None:
        for board in fleet.boards:
            if error := item_status.get_read_error(board, name.strip().removeprefix(f"{board.name}/")):
                raise BoardmateError(error)
        stale = "" if any(board.polled_at for board in fleet.boards) else ", but it has not read the board lately"
        raise UnknownName(f"The fleet knows no item {truncate_to_line(name, 80) or 'without a name'}{stale}.")
    return match


def get_key(entry: Entry) -> str:
    return build_item_key(entry.tracker, entry.item.id)


def list_jobs(fleet: Fleet) -> list[Job]:
    return [current for job in fleet.jobs if (current := _project_job(fleet, job))]


def get_job(fleet: Fleet, entry: Entry) -> Job | None:
    job = fleet.jobs.get_job(get_key(entry))
    return _project_job(fleet, job) if job else None


def _project_job(fleet: Fleet, job: Job) -> Job | None:
    """Return `job`, or None if it is obsolete. If the fleet is stopped, apply the transition that its worker would."""
    agent = fleet.settings.agents.get(job.prefix)
    if agent is None or agent.tracker != job.tracker:
        return None
    if fleet.root:
        return job
    board = fleet.boards[job.tracker]
    item = board.get_projected_item(job.item_id)
    if item is None or not item.open or (job.claim.is_won and not item.has(board.labels.claimed)):
        return None
    if fleet.boards.is_held(job.key) or board.writes.get_failure(job.claim.hold_key):
        return job if job.phase == "held" else replace(job, phase="held", reason="the hold label was added")
    if job.claim.question_key and comments.list_question_answers(board.mirror.notes(item.id), job.claim.question_key):
        return replace(job, phase="queued", reason="a person answered", claim=replace(job.claim, question_key=""))
    if job.phase == "held":
        phase: Phase = "parked" if job.claim.question_key else "planned" if job.is_waiting_for_children else "queued"
        return replace(job, phase=phase, reason="a person removed the hold")
    return replace(job, phase="suspended", reason="the fleet is not running") if job.phase == "working" else job


def list_active_runs(fleet: Fleet) -> Iterable[Run]:
    return cast("Iterable[Run]", fleet.runs.values())


def get_job_state(job: Job) -> ItemState:
    return "closed" if job.phase == "done" else "open" if job.phase == "released" else job.phase


def get_label_state(names: list[str] | tuple[str, ...], labels: Labels) -> ItemState | None:
    """Return the state of an open, unclaimed item with the labels `names`, or None for a tracking issue."""
    present = set(map(normalize_name, names))
    if normalize_name(labels.tracking) in present:
        return None
    states: dict[str, ItemState] = {labels.hold: "held", labels.claimed: "elsewhere", labels.ready: "offered"}
    return next((state for label, state in states.items() if normalize_name(label) in present), "open")


def build_item_row(fleet: Fleet, entry: Entry) -> ItemRow:
    board, item, job = fleet.boards[entry.tracker], entry.item, get_job(fleet, entry)
    unclaimed = (get_label_state(item.labels, board.labels) or "open") if item.open else "closed"
    state = get_job_state(job) if job else unclaimed
    hold_reason = item_status.find_hold_reason(board, entry, job) if state == "held" else ""
    tokens = versions.get_versions(fleet, entry)
    return ItemRow(
        key=get_key(entry),
        name=board.format_reference(item),
        title=truncate_to_line(item.title, 500),
        url=item.url,
        state=state,
        resolution=item_status.get_resolution(board, entry),
        read_error=item_status.get_read_error(board, item.id),
        tracker_state=item.state,
        labels=item.labels,
        assignees=item.assignees,
        agent=job.prefix if job else "",
        reason=truncate_text(hold_reason or (job.reason if job else ""), 500),
        since=job.since if job else item.updated_at,
        pull_url=job.delivery.pull_url if job else "",
        version=tokens.item,
        question_version=tokens.question,
        hold_version=tokens.hold,
        queued_action=versions.get_queued_action(fleet, entry),
    )


def build_item_rows(fleet: Fleet, keys: Iterable[str]) -> list[ItemRow]:
    return [build_item_row(fleet, entry) for key in keys if (entry := fleet.store.items.get(key))]


def build_question_row(fleet: Fleet, job: Job | None) -> QuestionRow | None:
    question = job.claim.question if job and job.claim.question_key else None
    if job and question and (entry := fleet.store.items.get(job.key)):
        text = plan_wording.format_plan(question.plan) if question.plan else question.text
        board = fleet.boards[entry.tracker]
        current = find_open_question(board, job.item_id)
        answer = versions.find_answer(board, job.item_id, current) if current else None
        return QuestionRow(
            item=build_item_row(fleet, entry),
            text=text,
            options=question.options,
            answer=answer and truncate_to_line(answer, 300),
            is_plan=bool(question.plan),
        )
    return None


def encode_json(values: Sequence[object]) -> str:
    return msgspec.json.encode(values).decode()
