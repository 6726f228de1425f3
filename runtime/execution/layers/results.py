"""A prepared result on disk: `files/work`, `files/home` and a manifest. Nothing under `files` ever changes."""

import json
import os
import secrets
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

import anyio.to_thread
import msgspec
from msgspec import Struct

from runtime.domain.ports.executor import Launcher
from runtime.execution.disk import convert_disk_errors
from runtime.execution.layers.errors import FilesMissing
from runtime.execution.layers.origin import can_mount
from runtime.execution.layers.programs import sync_file_system
from runtime.execution.layers.relocation import classify_reference, make_writable

SETUP_PREFIX = ".setup-"
"""Of the directories from `get_setup_directory`. One that an earlier process left may be deleted."""
TREE_NAMES = ("work", "home")
FILES_NAME = "files"
_MANIFEST_NAME, _CONTENTS_NAME = "manifest.json", "contents.json"
_HASHED_ENVIRONMENT_FILES = ("poetry.lock", "Pipfile.lock")
"""Unless there is a `.venv`, these tools keep an environment elsewhere, under a hash of the project's path."""


class Manifest(Struct):
    origin: str
    """The directory in which set-up ran. It no longer exists."""
    size: int = 0
    text_references: list[str] = []
    """The text files and links that name `origin`."""
    relocation_obstacle: str = ""
    """A file that depends on `origin` and cannot be rewritten, if there is one."""


class _Contents(Struct):
    origin: str
    directories: dict[str, tuple[int, int]] = {}
    """The mtime and the number of entries of each directory in `work`."""


class PreparedResult(Struct, frozen=True):
    path: Path
    manifest: Manifest

    @property
    def size(self) -> int:
        """The bytes of disk space that the result takes."""
        return self.manifest.size

    def is_usable_with(self, launcher: Launcher) -> bool:
        """Return False if the result's absolute paths would not work in the sandbox of `launcher`."""
        return can_mount(launcher) or not self.manifest.relocation_obstacle


def get_setup_directory(root: Path) -> Path:
    """Return a new path for set-up to run in. `root` is the directory of the workspaces that will start from it."""
    return root / f"{SETUP_PREFIX}{secrets.token_hex(6)}"


def read_result(path: Path) -> PreparedResult | None:
    """Return the result at `path`, or None if there is none."""
    try:
        return PreparedResult(path, msgspec.convert(json.loads((path / _MANIFEST_NAME).read_bytes()), Manifest))
    except OSError, ValueError:
        return None


async def seal_directory(directory: Path, target: Path) -> PreparedResult:
    """Make a result of `work` and `home` in `directory`, and atomically rename `directory` to `target`.

    `target` must not exist. Other files in `directory`, such as a record, move with it and remain the caller's.
    """
    with convert_disk_errors("storing the prepared workspace"):
        manifest = await anyio.to_thread.run_sync(store_result, directory)
        await sync_file_system(directory)  # a power failure must not leave a result with empty files
        target.parent.mkdir(parents=True, exist_ok=True)
        directory.rename(target)
    return PreparedResult(target, manifest)


def check_files(path: Path, origin: Path | None) -> None:
    """Raise `FilesMissing` unless the result at `path` is the one made at `origin`, and `work` has all its files."""
    try:
        contents = msgspec.convert(json.loads((path / _CONTENTS_NAME).read_bytes()), _Contents)
        if origin is None or contents.origin != origin.name:
            raise FilesMissing(f"the prepared result {path} has been replaced by another.")
        for name, (mtime, entry_count) in contents.directories.items():
            directory = f"{path}/{FILES_NAME}/{name}"
            if os.lstat(directory).st_mtime_ns != mtime and len(os.listdir(directory)) < entry_count:
                raise FilesMissing(f"files have been deleted from the prepared result, in {directory}.")
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise FilesMissing(f"the prepared result {path} has been deleted, or a part of it.") from error


def store_result(directory: Path) -> Manifest:
    """Move the trees of `directory` to `files`, delete their sockets and FIFOs, and describe the rest."""
    files, manifest, contents = directory / FILES_NAME, Manifest(str(directory)), _Contents(directory.name)
    files.mkdir()
    (directory / "home").mkdir(0o700, exist_ok=True)
    for name in TREE_NAMES:
        if not stat.S_ISDIR((directory / name).lstat().st_mode):
            raise OSError(f"set-up replaced the directory {directory / name}")
        (directory / name).rename(files / name)
    pending, hard_links = list(TREE_NAMES), dict[int, list[Path]]()
    while pending:
        name = pending.pop()
        status = os.lstat(path := f"{files}/{name}")
        if status.st_ino not in hard_links:
            manifest.size += status.st_blocks * 512
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            hard_links.setdefault(status.st_ino, []).append(Path(path))
        if stat.S_ISDIR(status.st_mode):
            add_permissions(path, status, stat.S_IRUSR | stat.S_IXUSR)
            entries = _delete_special_files(path)
            pending += (f"{name}/{entry}" for entry in entries)
            if name.partition("/")[0] == "work":
                contents.directories[name] = status.st_mtime_ns, len(entries)
        else:
            add_permissions(path, status, stat.S_IRUSR)
            if (kind := classify_reference(path, status, directory)) == "text":
                manifest.text_references.append(name)
            elif kind:
                manifest.relocation_obstacle = name
    for paths in hard_links.values():
        if paths[0].lstat().st_nlink > len(paths):
            _replace_inode(paths, directory / "copy")
    for name in _HASHED_ENVIRONMENT_FILES:
        if os.path.lexists(files / "work" / name) and not os.path.lexists(files / "work/.venv"):
            manifest.relocation_obstacle = f"work/{name}"
    for name, value in ((_CONTENTS_NAME, contents), (_MANIFEST_NAME, manifest)):
        (directory / name).write_text(
            json.dumps(msgspec.to_builtins(value))
        )  # msgspec refuses paths that are not UTF-8
    return manifest


def _replace_inode(paths: Sequence[Path], temporary_path: Path) -> None:
    """Link `paths`, which name one file, to a copy of it, so that a write through any other name does not reach them.

    Without a sandbox, uv and pnpm link to a cache in the operator's home, and so does an agent's later installation.
    """
    shutil.copy2(paths[0], temporary_path)
    for path in paths:
        with make_writable(path.parent):
            path.unlink()
            path.hardlink_to(temporary_path)
    temporary_path.unlink()


def _delete_special_files(directory: str) -> list[str]:
    """Delete the sockets, FIFOs and devices in `directory`, and return the names of its other entries."""
    names = []
    for entry in list(os.scandir(directory)):
        if entry.is_symlink() or entry.is_file() or entry.is_dir():
            names.append(entry.name)
        else:
            with make_writable(Path(directory)):
                os.unlink(entry)
    return names


def add_permissions(path: str, status: os.stat_result, permissions: int) -> None:
    if status.st_mode & permissions != permissions and not stat.S_ISLNK(status.st_mode):
        os.chmod(path, stat.S_IMODE(status.st_mode) | permissions)
