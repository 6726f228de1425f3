"""Turns a directory in which set-up ran into an immutable prepared result, and starts workspaces from one.

    directory = get_setup_directory(root)         # the caller creates `work` and `home` there, and runs set-up
    result = await seal_directory(directory, path)
    if result.is_usable_with(launcher):           # otherwise, set-up must run in the workspace itself
        await start_from_result(result, workspace_directory, launcher)

The workspace may be an overlay, so code outside a sandbox reads its `work` and `home` only within `use_files`.

A result may be deleted, by renaming it and then calling `delete_tree`, unless `start_from_result` is reading it or
`list_required_results` names it. This package decides nothing about what is cached, or for how long.
"""

from runtime.execution.layers.errors import FilesMissing
from runtime.execution.layers.flattening import flatten_overlay, recover_files
from runtime.execution.layers.modes import Support, detect_support
from runtime.execution.layers.mounts import build_entry_command, release_mount, use_files
from runtime.execution.layers.origin import can_mount, read_origin
from runtime.execution.layers.overlay import (
    can_rename_directories,
    get_changed_files,
    is_overlay,
    list_required_results,
)
from runtime.execution.layers.results import (
    SETUP_PREFIX,
    PreparedResult,
    get_setup_directory,
    read_result,
    seal_directory,
)
from runtime.execution.layers.start import copy_trees, start_from_result

__all__ = [
    "SETUP_PREFIX",
    "FilesMissing",
    "PreparedResult",
    "Support",
    "build_entry_command",
    "can_mount",
    "can_rename_directories",
    "copy_trees",
    "detect_support",
    "flatten_overlay",
    "get_changed_files",
    "get_setup_directory",
    "is_overlay",
    "list_required_results",
    "read_origin",
    "read_result",
    "recover_files",
    "release_mount",
    "seal_directory",
    "start_from_result",
    "use_files",
]
