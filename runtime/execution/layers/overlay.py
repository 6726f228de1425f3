"""The files of a workspace that is an overlay on a prepared result.

    work, home       links into `overlay/view`, which resolve only while the overlay is mounted
    README.txt       tells a person how to get at the files
    overlay/result   a relative link to the prepared result
    overlay/upper    what the workspace has changed, in the kernel's format
    overlay/view     a link to `overlay/merged` in the mount namespace of the process that holds the mount

An unmounted workspace thus has no partial tree in which git would report deletions.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal

from runtime.execution.layers.errors import FilesMissing
from runtime.execution.layers.origin import read_origin
from runtime.execution.layers.results import FILES_NAME, TREE_NAMES, check_files

type Namespace = Literal["trusted", "user"]
"""Of the extended attributes in which the kernel records replaced and renamed directories."""

_NAMESPACES: tuple[Namespace, ...] = ("trusted", "user")
_NOTE = """\
This workspace is an overlay on a prepared result, so `work` and `home` lead nowhere unless Boardmate is using them.
To turn them into ordinary directories, run this where the fleet file is:

    boardmate workspaces --flatten NAME

NAME is the name of this directory. To copy or move the workspace first, take the whole state directory, with a program
that keeps extended attributes and device files, such as `cp -a`.

If the prepared result has been deleted, the files that were added or changed are still in overlay/upper/work. Copy them
from there into another clone. Do not run git there: it would report every unchanged file as deleted.
"""


class Overlay:
    def __init__(self, directory: Path) -> None:
        """`directory` is the workspace's."""
        self.directory = directory
        self.path = directory / "overlay"
        self.note = directory / "README.txt"
        self.flattened = directory / "flattened"
        """The complete ordinary directories, from when they replace the overlay until they have their final names."""
        self.upper, self.view, self.result = self.path / "upper", self.path / "view", self.path / "result"
        self.lower = self.result / FILES_NAME
        self._marker = self.path / "marker"
        """A whiteout. A copy that drops it, or the attribute of `path`, has dropped those in `upper` too."""

    def create(self, result: Path) -> None:
        for path in (self.path, self.upper, self.path / "scratch", self.path / "merged"):
            path.mkdir()
        self.result.symlink_to(os.path.relpath(result, self.path))
        os.mknod(self._marker, stat.S_IFCHR | 0o600, 0)
        try:
            os.setxattr(self.path, "trusted.boardmate", b"1")
        except PermissionError:
            os.setxattr(self.path, "user.boardmate", b"1")
        self.note.write_text(_NOTE)
        for name in TREE_NAMES:
            (self.directory / name).symlink_to(self.view.relative_to(self.directory) / name)

    def find_namespace(self) -> Namespace | None:
        """Return None if the attribute from `create` is gone, or this user may not read it."""
        for namespace in _NAMESPACES:
            with suppress(OSError, AttributeError):  # only Linux has `getxattr`
                os.getxattr(self.path, f"{namespace}.boardmate")
                return namespace
        return None

    def check_layers(self) -> Namespace:
        """Raise `FilesMissing` unless both layers are complete."""
        remedy = f"The files that were added or changed are in {self.upper / 'work'}."
        namespace = self.find_namespace()
        if namespace is None or not self._marker.is_char_device():
            raise FilesMissing(
                "the workspace was copied without its extended attributes or device files, or was created by root and "
                f"is now read by another user, so its deleted and renamed files are unknown. {remedy}"
            )
        try:
            check_files(Path(os.path.realpath(self.result)), read_origin(self.directory))
        except FilesMissing as error:
            raise FilesMissing(f"{error} {remedy}") from None
        return namespace


def is_overlay(directory: Path) -> bool:
    """Return True if the workspace in `directory` has its files only while it is mounted."""
    return os.path.lexists(f"{directory}/overlay/result")


def get_changed_files(tree: Path) -> Path:
    """Return a directory that needs no mount, and has every file that was written to `tree`: `work` or `home`."""
    return Overlay(tree.parent).upper / tree.name if is_overlay(tree.parent) else tree


def can_rename_directories(directory: Path) -> bool:
    """Return False if renaming a directory of the prepared result fails with EXDEV in the workspace `directory`."""
    return not is_overlay(directory) or Overlay(directory).find_namespace() == "trusted"


def list_required_results(root: Path) -> set[Path]:
    """Return the paths of the results that the workspaces under `root` still read their files from.

    Raise `OSError` if `root` or a workspace cannot be read, since any result may then be required.
    """
    results = set()
    for directory in root.iterdir() if os.path.lexists(root) else ():
        if not directory.name.startswith("."):
            with suppress(FileNotFoundError, NotADirectoryError):  # it is not an overlay
                link = Overlay(directory).result
                results.add(Path(os.path.normpath(link.parent / link.readlink())))
    return results
