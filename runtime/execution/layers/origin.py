"""The path at which set-up ran. Bubblewrap shows a workspace there, so that every absolute path refers to its files.

Rewriting files cannot do as much: binaries hold paths too, and Poetry names an environment by a hash of the path.
"""

from pathlib import Path

from runtime.domain.ports.executor import Launcher, MountingLauncher

_ORIGIN_NAME = "origin"


def can_mount(launcher: Launcher) -> bool:
    return isinstance(launcher, MountingLauncher) and launcher.can_mount


def write_origin(directory: Path, origin: Path) -> None:
    """`origin` is a sibling of the workspace's `directory`. Only its name is stored, since both may be moved."""
    (directory / _ORIGIN_NAME).write_text(origin.name)


def read_origin(directory: Path) -> Path | None:
    """Return the path of the workspace's `directory` in a sandbox, or None if that is `directory` itself."""
    try:
        return directory.with_name((directory / _ORIGIN_NAME).read_text())
    except OSError, ValueError:
        return None
