"""The `workspaces` command: select workspaces, then list, flatten or remove them."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
lazy from msgspec.structs import replace

from runtime.cli.options import AsJson, FleetFile, Yes, ask_confirmation
from runtime.domain.errors import BoardmateError
lazy from runtime.cli import prepared_results, terminal
lazy from runtime.cli.setup.inventory import (
    WorkspaceRow,
    flatten_workspace,
    list_workspaces,
    remove_workspace,
    select_workspaces,
)
lazy from runtime.domain.model.settings import Settings
lazy from runtime.domain.text import durations
lazy from runtime.domain.text.formatting import format_count, truncate_to_line
lazy from runtime.settings.load import load_settings


def workspaces(
    names: Annotated[list[str] | None, typer.Argument(help="Only these, by item or by directory name.")] = None,
    unused: Annotated[bool, typer.Option("--unused", help="Only those that no job uses.")] = False,
    older_than: Annotated[
        str, typer.Option(metavar="DURATION", help="Only unused ones, unchanged for this long, such as 30d.")
    ] = "",
    prepared: Annotated[
        bool, typer.Option("--prepared", help="The cached results of `setup` instead, named by repository.")
    ] = False,
    state_dir: Annotated[Path | None, typer.Option(help="With --prepared: the --state-dir of a runner.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Delete the selected workspaces, after asking.")] = False,
    flatten: Annotated[
        bool, typer.Option("--flatten", help="Turn the selected overlays into ordinary directories.")
    ] = False,
    yes: Yes = False,
    force: Annotated[
        bool, typer.Option("--force", help="Like --yes, but also delete unpublished work that is not named.")
    ] = False,
    as_json: AsJson = False,
    *,
    fleet: FleetFile,
) -> None:
    """List the directories that agents work in, or remove them."""
    if prepared:
        if unused or older_than:
            raise BoardmateError("--prepared selects by repository name only; leave out --unused and --older-than.")
        if flatten:
            raise BoardmateError("--prepared and --flatten cannot be combined.")
        settings = load_settings(fleet, secrets=False, programs=False)
        return prepared_results.run_command(
            settings, names or (), state_dir, remove=remove, yes=yes or force, as_json=as_json
        )
    if state_dir:
        raise BoardmateError("--state-dir needs --prepared.")
    is_selection = bool(names or unused or older_than)
    if remove and flatten:
        raise BoardmateError("--remove and --flatten cannot be combined.")
    if (remove or flatten) and not is_selection:
        option = "--remove" if remove else "--flatten"
        raise BoardmateError(f"{option} needs a selection: names, --unused, or --older-than DURATION.")
    modified_before = time.time() - _parse_age(older_than) if older_than else None
    settings = load_settings(fleet, secrets=False, programs=False)
    rows = select_workspaces(list_workspaces(settings), names or (), unused=unused, modified_before=modified_before)
    if flatten:
        for row in rows:
            flatten_workspace(row)
        rows = [replace(row, is_overlay=False) for row in rows]
    if remove:
        _remove_selected(settings, rows, yes=yes or force, force=force or (yes and bool(names)), as_json=as_json)
    elif as_json:
        terminal.print_json(rows)
    elif rows:
        _show_table(rows)
    else:
        print("No workspace matches." if is_selection else "There are no workspaces.")


def _parse_age(text: str) -> float:
    try:
        return durations.parse_duration(text)
    except ValueError as error:
        raise BoardmateError(f"--older-than {error}, not {text!r}.") from None


def _show_table(rows: Sequence[WorkspaceRow]) -> None:
    now = time.time()
    cells: list[terminal.Row] = [
        [
            row.name,
            row.in_use or "no",
            f"{terminal.format_age(now - row.modified_at)} ago",
            terminal.render_text(_describe_content(row)),
        ]
        for row in rows
    ]
    terminal.print_parts(terminal.render_table(cells, ("Item", "In use", "Changed", "Path, and unpublished work")))
    if any(row.is_overlay for row in rows):
        print("To open an overlay's path, first run `boardmate workspaces --flatten ITEM`.")


def _describe_content(row: WorkspaceRow) -> str:
    path = f"{row.path} (overlay)" if row.is_overlay else row.path
    return "\n".join([path, *(f"  {truncate_to_line(work, 1000)}" for work in row.unpublished)])


def _remove_selected(
    settings: Settings, rows: Sequence[WorkspaceRow], *, yes: bool, force: bool, as_json: bool
) -> None:
    """Remove `rows`, and exit with 1 if any is kept.

    `yes` confirms the workspaces whose work is all published, and `force` the others.
    """
    if used := next((row for row in rows if row.in_use), None):
        raise BoardmateError(f"{used.name} is in use ({used.in_use}); cancel its item first. Nothing was removed.")
    confirmed, kept = _confirm_removal(rows, yes=yes, force=force)
    # The prompt may have waited for any length of time, so a confirmed row can be outdated.
    current = confirmed if yes else list_workspaces(settings)
    removed = []
    for row in confirmed:
        try:
            if row not in current:
                raise BoardmateError("It changed after it was shown; run the command again.")
            remove_workspace(settings, row)
        except BoardmateError as error:
            kept.append((row, str(error)))
        else:
            removed.append(row)
    if as_json:
        terminal.print_json(
            {"removed": removed, "kept": [{"workspace": row, "reason": reason} for row, reason in kept]}
        )
    else:
        lines = [f"Removed {row.name}." for row in removed] + [f"Kept {row.name}. {reason}" for row, reason in kept]
        terminal.print_parts(
            *(terminal.render_line(line, max_bytes=1000) for line in lines or ["No workspace matches."])
        )
    if kept:
        raise typer.Exit(1)


def _confirm_removal(
    rows: Sequence[WorkspaceRow], *, yes: bool, force: bool
) -> tuple[list[WorkspaceRow], list[tuple[WorkspaceRow, str]]]:
    """Show what `rows` hold. Return the confirmed rows, and the others with the reason for keeping each."""
    confirmed: list[WorkspaceRow] = []
    kept: list[tuple[WorkspaceRow, str]] = []
    groups = (
        ([row for row in rows if not row.unpublished], "no unpublished work", yes),
        ([row for row in rows if row.unpublished], "unpublished work", force),
    )
    for group, content, is_confirmed in groups:
        if not group:
            continue
        lines = [f"{format_count(len(group), 'workspace')} with {content}:"]
        for row in group:
            lines.append(f"  {truncate_to_line(row.name, 300)}  {truncate_to_line(row.path, 1000)}")
            lines += [f"    {truncate_to_line(work, 1000)}" for work in row.unpublished]
        typer.echo("\n".join(lines), err=True)
        if is_confirmed or (not yes and ask_confirmation(f"Permanently delete {lines[0].removesuffix(':')}?")):
            confirmed += group
        else:
            reason = "It holds unpublished work; --force deletes it." if yes else "Its removal was declined."
            kept += [(row, reason) for row in group]
    return confirmed, kept
