"""`boardmate workspaces --prepared`: lists or discards the prepared results of `setup` on this host."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import anyio
from msgspec import Struct

from runtime.cli import terminal
from runtime.cli.options import ask_confirmation
from runtime.control.workspaces import get_workspace_root
from runtime.domain.errors import BoardmateError
from runtime.domain.model.settings import Settings
from runtime.domain.rules.setup_cache import is_usable
from runtime.domain.text.formatting import format_count
from runtime.domain.text.sizes import format_size
from runtime.execution.workspace.setup_cache.store import ResultStore

_NESTED_STATE = ("runner", "work")
"""The state directories, inside the fleet's, of a runner without `--state-dir` and of `boardmate work`."""


class ResultRow(Struct, frozen=True):
    repo: str
    base: str
    commit: str
    path: str
    size: int
    hit_count: int
    setup_at: float
    used_at: float
    is_usable: bool
    """False if it is discarded or has expired."""
    is_required: bool
    """A workspace reads its files from it."""


def run_command(
    settings: Settings, repos: Sequence[str], runner_directory: Path | None, *, remove: bool, yes: bool, as_json: bool
) -> None:
    """`repos` selects by repository; if it is empty, all are selected. `runner_directory` is from `--state-dir`."""
    stores = [ResultStore(root) for root in _list_roots(settings, runner_directory)]
    rows = _list_rows(stores, repos)
    if missing := [name for name in repos if all(row.repo.casefold() != name.casefold() for row in rows)]:
        raise BoardmateError(f"{missing[0]!r} has no prepared result; `boardmate workspaces --prepared` lists them.")
    if remove and rows:
        return _discard_rows(settings, stores, rows, yes=yes, as_json=as_json)
    if as_json:
        terminal.print_json({"removed": [], "kept": []} if remove else rows)
    elif rows:
        _show_table(rows)
    else:
        hint = "" if runner_directory else " For a runner that has a --state-dir, give the same here."
        print(f"There are no prepared results.{hint}")


def _list_roots(settings: Settings, runner_directory: Path | None) -> list[Path]:
    if runner_directory is None:
        return [get_workspace_root(settings), *(settings.state_dir / name / "workspaces" for name in _NESTED_STATE)]
    try:
        os.listdir(runner_directory)
    except OSError as error:
        raise BoardmateError(f"--state-dir: {runner_directory} cannot be read ({error.strerror}).") from None
    return [runner_directory / "workspaces"]


def _list_rows(stores: Sequence[ResultStore], repos: Sequence[str]) -> list[ResultRow]:
    rows: list[ResultRow] = []
    for store in stores:
        required_ids = store.list_required_ids()
        rows += (
            ResultRow(
                repo=entry.repo,
                base=entry.base,
                commit=entry.commit,
                path=str(store.get_path(entry.id)),
                size=entry.size,
                hit_count=entry.hit_count,
                setup_at=entry.setup_at,
                used_at=entry.used_at,
                is_usable=is_usable(entry, time.time()),
                is_required=entry.id in required_ids,
            )
            for entry in store.list_entries()
            if not repos or entry.repo.casefold() in map(str.casefold, repos)
        )
    return sorted(rows, key=lambda row: (row.repo, row.setup_at))


def _show_table(rows: Sequence[ResultRow]) -> None:
    now = time.time()
    cells: list[terminal.Row] = [
        [
            row.repo,
            f"{row.base} at {row.commit[:12]}",
            format_size(row.size),
            f"{row.hit_count:,}",
            f"{terminal.format_age(now - row.setup_at)} ago",
            ("available" if row.is_usable else "outdated") + (", in use" if row.is_required else ""),
        ]
        for row in rows
    ]
    terminal.print_parts(terminal.render_table(cells, ("Repository", "Base", "Size", "Hits", "Set up", "State")))


def _discard_rows(
    settings: Settings, stores: Sequence[ResultStore], rows: Sequence[ResultRow], *, yes: bool, as_json: bool
) -> None:
    question = f"Discard {format_count(len(rows), 'prepared result')}, so that `setup` runs again?"
    if not (yes or ask_confirmation(question)):
        raise BoardmateError("Nothing was discarded.")
    paths = {row.path for row in rows}
    try:
        for store in stores:
            for entry in store.list_entries():
                if str(store.get_path(entry.id)) in paths:
                    store.discard_result(entry.id)
            anyio.run(store.evict_results, settings.setup_cache_size)
    except OSError as error:
        raise BoardmateError(f"{error.filename} cannot be written ({error.strerror}).") from None
    kept = [row for row in rows if Path(row.path).exists()]
    if as_json:
        terminal.print_json({"removed": [row for row in rows if row not in kept], "kept": kept})
    else:
        note = f" The files of {len(kept):,} stay until no workspace uses them." if kept else ""
        print(f"Discarded {format_count(len(rows), 'prepared result')}.{note}")
