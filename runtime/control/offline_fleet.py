"""Builds a `Fleet` from its state directory alone. It needs no credential and no network, and starts no actor."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

import msgspec

from runtime.agent.services import Mode
from runtime.control.fleet import Fleet
from runtime.control.items import encode_json
from runtime.domain.errors import BoardmateError
from runtime.domain.model.items import normalize_name
from runtime.domain.model.settings import Settings, TrackerSettings
from runtime.domain.text.formatting import truncate_to_line
from runtime.state.memory import Memory
from runtime.state.store import directory
from runtime.state.store.database import InProcessDatabase, open_read_only
from runtime.state.store.store import Store
from runtime.tracker.board import Board
from runtime.tracker.connect import create_board


@contextmanager
def open_snapshot(settings: Settings) -> Iterator[Fleet]:
    """Open the store read-only and without a lock, so that a fleet may start meanwhile."""
    path = settings.state_dir / directory.DATABASE
    try:
        with open_read_only(path) as connection:
            yield build_fleet(settings, Store(InProcessDatabase(connection)))
    except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = truncate_to_line(str(error), 200)
        raise BoardmateError(f"{path} cannot be read ({cause}); start the fleet, which repairs it.") from None


def build_fleet(settings: Settings, store: Store) -> Fleet:
    fleet = Fleet(
        settings,
        store,
        Memory(settings.memory.path, watch=False),
        Mode(),
        instance=directory.read_instance_id(settings.state_dir),
        now=time.time,
        random=Random(),
        transcripts=settings.state_dir / "transcripts",
    )
    fleet.boards.by_name |= {name: _load_board(fleet, tracker) for name, tracker in settings.trackers.items()}
    return fleet


def _load_board(fleet: Fleet, tracker: TrackerSettings) -> Board:
    store, name, board = fleet.store, tracker.name, create_board(tracker, fleet.boards.get_dependencies())
    tracking_label = normalize_name(tracker.labels.tracking)
    label_sets = [labels for labels, _, _ in store.iterate_tuples("label_sets", tracker=name, claimed="[]")]
    matching = [labels for labels in label_sets if tracking_label in map(normalize_name, msgspec.json.decode(labels))]
    board.mirror_writer.index_entries(
        store.scan_rows(store.items, "labelled_items", tracker=name, sets=encode_json(matching))
    )
    return board
