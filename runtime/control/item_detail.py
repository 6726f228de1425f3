"""The queries for one item's details, for runs and for transcripts."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from runtime.control import blockers, explanations, item_needs, items, review_detail, views
from runtime.control.fleet import Fleet
from runtime.control.requests import GetItem, GetRuns, GetTranscript
from runtime.control.views import MAX_ROWS, CommentRow, ItemDetail, RunRow, TimelineEvent, TranscriptPage
from runtime.domain.model.decisions import Decision
from runtime.domain.model.mirror import Note, split_key
from runtime.domain.model.records import Spend
from runtime.domain.model.runs import RunRecord
from runtime.domain.rules import budgets, timeline
from runtime.domain.text.formatting import truncate_text
from runtime.state import transcripts

MAX_DECISIONS = 500
MAX_COMMENT_LENGTH = 8000
PAGE_BYTES = 256 * 1024
MAX_TAIL_BYTES = 4 * PAGE_BYTES
"""The most that `GetTranscript.last_lines` selects, unless the last line is longer."""


def get_item(fleet: Fleet, request: GetItem) -> ItemDetail:
    board, entry = items.find_item(fleet, request.item)
    store, key, job = fleet.store, items.get_key(entry), items.get_job(fleet, entry)
    decisions = list(store.scan_rows(store.decisions, "item_decisions", key=key, limit=MAX_DECISIONS))[::-1]
    routings: dict[str, list[str]] = defaultdict(list)
    for decision in decisions:
        if decision.what.startswith("comment "):
            handling = decision.what.rpartition(": ")[2]
            routings[decision.what.split(" ")[1]].append(f"{decision.prefix}: {handling} ({decision.why})")
    notes, runs = board.mirror.notes(entry.item.id), _list_run_rows(fleet, key, MAX_ROWS)
    shown_notes = notes[-MAX_ROWS:]
    times = timeline.list_local_times(shown_notes, board.clock.offset, fleet.now())
    spend = fleet.budgets.get_item_spend(key)
    agent = fleet.settings.agents.get(job.prefix if job else runs[0].agent if runs else "")
    budget = budgets.get_item_budget(agent.limits if agent else fleet.settings.limits)
    return ItemDetail(
        item=items.build_item_row(fleet, entry),
        body=entry.item.body,
        author=entry.item.author,
        editable=board.traits.own_board,
        question=items.build_question_row(fleet, job),
        needs=item_needs.build_item_needs(fleet, job),
        review=review_detail.build_review_detail(fleet, entry.item, job),
        why=explanations.explain_item(fleet, entry),
        blocked_by=blockers.list_blocker_rows(fleet, entry),
        refused_hosts=explanations.list_refused_hosts(decisions),
        spend=spend,
        budget=budget if job or spend != Spend() else None,
        comments=[_build_comment_row(note, at, routings[note.id]) for note, at in zip(shown_notes, times, strict=True)],
        earlier_comments=max(len(notes) - MAX_ROWS, 0),
        timeline=sorted(_iterate_timeline(decisions, runs), key=lambda event: event.at),
        runs=runs,
    )


def _build_comment_row(note: Note, at: float, routings: list[str]) -> CommentRow:
    if note.source == "outsider":
        routings = ["ignored: its author is not trusted"]
    return CommentRow(
        id=note.id,
        author=note.author,
        source=note.source,
        handle=note.handle,
        text=truncate_text(note.text, MAX_COMMENT_LENGTH, note.url),
        at=at,
        url=note.url,
        rulings=routings,
    )


def _iterate_timeline(decisions: list[Decision], runs: list[RunRow]) -> Iterator[TimelineEvent]:
    for decision in decisions:
        yield TimelineEvent(at=decision.at, agent=decision.prefix, what=decision.what, why=decision.why)
    for run in reversed(runs):
        started = TimelineEvent(at=run.at, agent=run.agent, what=f"{run.kind} run began", why=run.model, run=run.id)
        yield started
        if run.ended is not None:
            yield replace(started, at=run.ended, what=f"run ended: {run.outcome}", why=run.detail)


def list_runs(fleet: Fleet, request: GetRuns) -> list[RunRow]:
    key = items.get_key(items.find_item(fleet, request.item)[1]) if request.item else None
    return _list_run_rows(fleet, key, request.limit)


def list_other_runs(fleet: Fleet, prefix: str) -> list[RunRow]:
    """Return the reply runs and scheduled runs that the agent `prefix` has in progress."""
    runs = (run for run in items.list_active_runs(fleet) if run.kind != "work" and run.agent.prefix == prefix)
    records = filter(None, (run.account.get_record() for run in runs))
    return [_build_run_row(fleet, record, {record.id: record.spend}) for record in records]


def _get_live_spend(fleet: Fleet) -> dict[str, Spend]:
    """Return the spend so far of each run in progress, by run id."""
    return {run.id: run.account.spend for run in items.list_active_runs(fleet)}


def _list_run_rows(fleet: Fleet, key: str | None, limit: int) -> list[RunRow]:
    store, live_spend = fleet.store, _get_live_spend(fleet)
    committed = list(store.scan_rows(store.runs, "item_runs" if key else "recent_runs", key=key, limit=limit))
    # The end of a run may not be committed yet.
    runs = (run if run.ended else store.runs.get_uncommitted(run.key, run.id) or run for run in committed)
    return [_build_run_row(fleet, run, live_spend) for run in runs]


def _build_run_row(fleet: Fleet, run: RunRecord, live_spend: dict[str, Spend]) -> RunRow:
    return RunRow(
        id=run.id,
        kind=run.kind,
        agent=run.prefix,
        key=run.key,
        name=fleet.boards.get_reference(run.key) if split_key(run.key)[0] in fleet.boards.by_name else run.key,
        model=run.model,
        at=run.at,
        ended=run.ended,
        outcome=run.outcome or ("running" if run.id in live_spend else "lost"),
        detail=run.detail,
        spend=live_spend.get(run.id, run.spend),
    )


def get_transcript(fleet: Fleet, request: GetTranscript) -> TranscriptPage:
    lines, more = [], False
    start = offset = request.offset
    if fleet.transcripts:
        path = transcripts.get_path(fleet.transcripts, request.run)
        if request.last_lines:
            start = offset = max(start, transcripts.find_tail_offset(path, request.last_lines, MAX_TAIL_BYTES))
        for line, offset in transcripts.read_lines(path, start):
            lines.append(views.TranscriptLine(at=line.at, kind=line.kind, text=truncate_text(line.text, PAGE_BYTES)))
            if more := offset - start > PAGE_BYTES:
                break
    is_running = request.run in _get_live_spend(fleet)
    return TranscriptPage(
        lines=lines, offset=offset, more=more, has_skipped_lines=start > request.offset, running=is_running
    )
