"""Which workspace directories are in use. Nothing here runs git or reads an agent's files."""

import os
from pathlib import Path

from runtime.control.fleet import Fleet
from runtime.control.views import MAX_ROWS, SetupCacheSummary, SetupWaitRow
from runtime.domain.model.settings import Settings
from runtime.domain.rules.setup_cache import describe_wait
from runtime.execution.names import build_directory_name
from runtime.execution.workspace.directory import WorkspaceDirectory
from runtime.execution.workspace.setup_cache.store import ResultStore


def get_workspace_root(settings: Settings) -> Path:
    return settings.state_dir / "workspaces"


def get_workspace_users(fleet: Fleet) -> dict[str, str]:
    """Map the name of each directory that a job, a pending reply or a schedule uses to a description of that user."""
    users = {job.key: f"{job.prefix}, {job.phase}" for job in fleet.jobs}
    users |= {f"{pending.key} reply {pending.prefix}": pending.prefix for pending in fleet.store.pending}
    users |= {f"schedule {prefix}": prefix for prefix, agent in fleet.settings.agents.items() if agent.schedule}
    return {build_directory_name(name): user for name, user in users.items()}


def count_unused_workspaces(fleet: Fleet) -> int:
    """Return the number of rows in `boardmate workspaces --unused`, or 0 if the root directory cannot be read."""
    root = get_workspace_root(fleet.settings)
    try:
        names = {name for name in os.listdir(root) if not name.startswith(".")}
    except OSError:
        return 0
    return sum(WorkspaceDirectory(root / name).is_ready() for name in names - get_workspace_users(fleet).keys())


def summarize_setup_cache(fleet: Fleet) -> SetupCacheSummary:
    entries = ResultStore(get_workspace_root(fleet.settings)).list_entries()
    waits = [
        SetupWaitRow(
            agent=wait.agent,
            item=wait.item_key and fleet.boards.get_reference(wait.item_key),
            activity=describe_wait(wait),
            since=wait.since,
        )
        for wait in fleet.setup_waits.values()
    ]
    return SetupCacheSummary(
        result_count=len(entries),
        size=sum(entry.size for entry in entries),
        max_size=int(fleet.settings.setup_cache_size),
        hit_count=sum(entry.hit_count for entry in entries),
        waits=waits[:MAX_ROWS],
    )
