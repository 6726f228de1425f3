"""The `local` tracker: a directory of Markdown files, one for each item.

It owns two file formats (`plain`, with `document`, `fields` and `comments`; and `backlog`), file access (`directory`,
`files`, `linux`, `attachments`) and the change feed. It may import `runtime`, and no other adapter.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from msgspec import Struct

from adapters.trackers.local.attachments import AttachmentStore
from adapters.trackers.local.backlog.client import BacklogClient
from adapters.trackers.local.backlog.directory import BacklogDirectory
from adapters.trackers.local.backlog.project import find_project, recognise_project
from adapters.trackers.local.client import LocalClient
from adapters.trackers.local.plain import PlainDirectory
from runtime.api import Client, Connection, Quota, SettingsError, TrackerProvider, Traits
from runtime.state.file_watcher import open_subscription


class Options(Struct, frozen=True, kw_only=True):
    path: str = "board"
    id_prefix: str = "BOARD-"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?:\w[\w-]*)?(?<!\d)", self.id_prefix):
            raise ValueError("id_prefix must be letters, digits, - and _, and not end with a digit, such as BOARD-")


def _get_board_path(connection: Connection[Options]) -> Path:
    return (connection.folder / Path(connection.options.path).expanduser()).absolute()


@asynccontextmanager
async def connect(connection: Connection[Options]) -> AsyncIterator[Client]:
    path = _get_board_path(connection)
    if not connection.read_only:
        try:
            path.mkdir(exist_ok=True)
        except OSError as error:
            key = f"trackers.{connection.name}.path"
            raise SettingsError(f"{key}: the directory {path} cannot be created: {error.strerror}.") from error
    async with open_subscription() as subscription:
        prefix, observer = connection.options.id_prefix, connection.observer
        if project := find_project(path, prefix):
            with closing(BacklogDirectory(project, connection.labels.tracking, observer, subscription)) as tasks:
                yield BacklogClient(tasks, connection)
        else:
            with closing(PlainDirectory(path, prefix, observer, subscription)) as directory:
                yield LocalClient(directory, AttachmentStore(path, [path], connection.folder), connection)


provider = TrackerProvider(
    kind="local",
    connect=connect,
    options=Options,
    traits=Traits(parallel_writes=8, own_board=True, relations=("blocks", "blocked-by")),
    quota=Quota(note="These are reads and writes of files, which have no limit."),
    project_url=lambda connection: _get_board_path(connection).as_uri(),
    recognise_directory=recognise_project,
)
