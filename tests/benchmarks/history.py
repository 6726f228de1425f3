"""Stores a year of finished work in a state directory: closed items, their runs and decisions, and a transcript."""

import time

from runtime.domain.model.decisions import Decision
from runtime.domain.model.items import Item
from runtime.domain.model.mirror import Entry, Note
from runtime.domain.model.records import Spend
from runtime.domain.model.runs import RunRecord
from runtime.domain.text.search import build_search_text
from runtime.state import transcripts
from runtime.state.history import History
from runtime.state.store import directory
from runtime.state.store.database import open_on_disk
from runtime.state.store.store import open_store

YEAR = 365 * 86400
FIRST_NUMBER = 1_000_000
LONG_RUN = "ab12"
"""The run whose transcript has the maximum size."""


async def store_history(state_directory, board_directory, size):
    """Store `size` closed items with a run each. The first also has 2,000 comments, 500 runs and 500 decisions."""
    (state_directory / "transcripts").mkdir(parents=True)
    now = time.time()
    async with open_on_disk(directory.prepare_database(state_directory)) as database, open_store(database) as store:
        history = History(store)
        for index in (*range(size), *[0] * 500):
            name, at = f"BOARD-{FIRST_NUMBER + index}", now - YEAR * index / size
            key, title = f"main/{name}", f"Überweisung {index} für die Straße prüfen"
            labels = (f"area/{index % 40}", f"team/{index % 49}")
            item = Item(
                id=name,
                identifier=name,
                fingerprints=(),  # as on any local board; otherwise its missing file would look like a restore
                title=title,
                url=(board_directory / f"{name}.md").as_uri(),
                state="Done",
                state_type="completed",
                labels=labels,
                updated_at=at,
            )
            store.items.put(key, Entry(tracker="main", item=item, search_text=build_search_text(name, title)))
            run_id, spend = f"{time.monotonic_ns():x}", Spend(usd=1.5, runs=1)
            history.save_run(
                RunRecord(
                    id=run_id, kind="work", prefix="IMP", key=key, at=at, ended=at, outcome="finished", spend=spend
                )
            )
            history.add_decision(Decision(at=at, key=key, prefix="IMP", what="done", why="the agent called finish"))
            if index % 5000 == 4999:
                await store.flush()
        for number in range(2000):
            note = Note(
                id=str(number), author="ann", source="person", text="Remark. " * 40, position=number, created_at=now
            )
            store.notes.put(f"main/BOARD-{FIRST_NUMBER}", note, note.id)
    line = b'{"at":0,"kind":"tool","text":"%s"}\n' % (b"pytest tests -q " * 10)
    transcripts.get_path(state_directory / "transcripts", LONG_RUN).write_bytes(
        line * (transcripts.MAX_BYTES // len(line))
    )
