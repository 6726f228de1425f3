"""The files in a workspace's attachment directory. Without a sandbox, an agent can change that directory."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from runtime.execution.disk import convert_disk_errors
from runtime.execution.process.files import delete_inside, write_inside


def write_attachment(directory: Path, name: str, content: bytes) -> str:
    with convert_disk_errors("writing the file"):
        write_inside(directory.parent, PurePath(directory.name, name), content, mode=0o444)
    return str(directory / name)


def prune_attachments(directory: Path, prefixes: Sequence[str]) -> dict[str, int]:
    """See `Workspace.prune_attachments`. After an error, the files that are not returned are downloaded again."""
    sizes: dict[str, int] = {}
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in list(entries):
            is_kept = entry.name.startswith(tuple(prefixes)) and entry.name.isprintable()
            if is_kept and entry.is_file(follow_symlinks=False):
                sizes[entry.path] = entry.stat().st_size
            else:
                delete_inside(directory.parent, PurePath(directory.name, entry.name))
    return sizes
