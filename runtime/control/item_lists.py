"""Counts, lists and searches items. These scans read one index, and in a running fleet they run in a thread."""

import sqlite3
from collections import Counter
from functools import partial
from typing import NamedTuple, get_args

import anyio.lowlevel
import msgspec

from runtime.control import items
from runtime.control.fleet import Fleet
from runtime.control.requests import GetItems
from runtime.control.views import MAX_ROWS, ItemPage, ItemRow, ItemState
from runtime.domain.model.labels import Labels
from runtime.domain.text.search import split_search_words
from runtime.state.store.database import get_sql

ROW_BATCH_SIZE = 25
"""The number of rows that are built before other tasks may run."""


class Scope(NamedTuple):
    """A copy of all that a scan needs from the fleet's memory, which a thread must not read."""

    labels_by_tracker: dict[str, Labels]
    job_states: dict[str, ItemState]
    """By item key."""


class LabelGroup(NamedTuple):
    """The items without a job that have one label set."""

    tracker: str
    is_open: int
    labels: str
    state: ItemState
    item_count: int


class StateSummary(NamedTuple):
    counts: dict[ItemState, int]
    held_keys: list[str]
    """The newest `MAX_ROWS`."""


def build_scope(fleet: Fleet, tracker: str = "") -> Scope:
    boards = [items.find_board(fleet, tracker)] if tracker else fleet.boards
    labels = {board.name: board.labels for board in boards}
    return Scope(labels, {job.key: items.get_job_state(job) for job in items.list_jobs(fleet) if job.tracker in labels})


def _scan_groups(scope: Scope, connection: sqlite3.Connection) -> list[LabelGroup]:
    groups, claimed = [], items.encode_json(list(scope.job_states))
    for tracker, labels in scope.labels_by_tracker.items():
        for text, is_open, count in connection.execute(get_sql("label_sets"), {"tracker": tracker, "claimed": claimed}):
            if state := items.get_label_state(msgspec.json.decode(text), labels):
                groups.append(LabelGroup(tracker, is_open, text, state if is_open else "closed", count))
    return groups


def _scan_keys(
    scope: Scope, groups: list[LabelGroup], request: GetItems, named_keys: list[str], connection: sqlite3.Connection
) -> list[str]:
    """Return the keys of the page that `request` selects, and the first key of the next page."""
    words = split_search_words(request.search)

    def is_selected(state: ItemState) -> bool:
        return state == request.state if request.state else bool(words) or state != "closed"

    parameters = {
        "groups": items.encode_json([group[:3] for group in groups if is_selected(group.state)]),
        "claimed": items.encode_json(list(scope.job_states)),
        "keys": items.encode_json([key for key, state in scope.job_states.items() if is_selected(state)]),
        "named": items.encode_json(named_keys),
        "word": words[0] if words else "",
        "other_words": items.encode_json(words[1:]),
        "limit": request.limit + 1,
        "offset": request.offset,
    }
    return [key for (key,) in connection.execute(get_sql("item_page"), parameters).fetchall()]


def scan_states(scope: Scope, connection: sqlite3.Connection) -> StateSummary:
    groups, counts = _scan_groups(scope, connection), Counter(scope.job_states.values())
    for group in groups:
        counts[group.state] += group.item_count
    held_keys = _scan_keys(scope, groups, GetItems(state="held", limit=MAX_ROWS), [], connection)[:MAX_ROWS]
    return StateSummary({state: counts[state] for state in get_args(ItemState)}, held_keys)


def _scan_page(scope: Scope, request: GetItems, named_keys: list[str], connection: sqlite3.Connection) -> list[str]:
    return _scan_keys(scope, _scan_groups(scope, connection), request, named_keys, connection)


def _prepare_page_scan(fleet: Fleet, request: GetItems) -> partial[list[str]]:
    named = items.list_matches(fleet, request.search.strip()) if request.search.strip() else []
    return partial(_scan_page, build_scope(fleet, request.tracker), request, [items.get_key(e) for _, e in named])


def _build_page(request: GetItems, keys: list[str], rows: list[ItemRow]) -> ItemPage:
    return ItemPage(items=rows, next=request.offset + request.limit if len(keys) > request.limit else None)


def list_items(fleet: Fleet, request: GetItems) -> ItemPage:
    keys = _prepare_page_scan(fleet, request)(fleet.store.get_reader())
    return _build_page(request, keys, items.build_item_rows(fleet, keys[: request.limit]))


async def fetch_items(fleet: Fleet, request: GetItems) -> ItemPage:
    """As `list_items`, without stalling the event loop."""
    keys = await fleet.store.run_read(_prepare_page_scan(fleet, request))
    return _build_page(request, keys, await build_rows_in_batches(fleet, keys[: request.limit]))


async def build_rows_in_batches(fleet: Fleet, keys: list[str]) -> list[ItemRow]:
    rows: list[ItemRow] = []
    for start in range(0, len(keys), ROW_BATCH_SIZE):
        await anyio.lowlevel.checkpoint()
        rows += items.build_item_rows(fleet, keys[start : start + ROW_BATCH_SIZE])
    return rows
