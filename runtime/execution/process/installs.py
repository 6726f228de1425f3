"""Finds the hidden files that a program needs in order to start."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
_MAX_LINKS = 40


class RequiredPaths:
    """Collects the real paths to make visible in the sandbox, and the links that lead to them.

    No `hidden` path is made visible as a whole. Nothing at or under an `untrusted` path is read, since an agent could
    create a link there to expose any file.
    """

    def __init__(self, hidden: Iterable[Path], untrusted: Iterable[Path]) -> None:
        self.visible: set[Path] = set()
        self.links: dict[Path, str] = {}
        self._hidden = frozenset(hidden)
        self._never_visible = {ancestor for root in self._hidden for ancestor in (root, *root.parents)}
        self._untrusted = frozenset(untrusted)
        self._visited: set[Path] = set()

    def is_hidden(self, path: Path) -> bool:
        return not self._hidden.isdisjoint((path, *path.parents))

    def resolve_path(self, path: Path) -> Path | None:
        """Return the real path of `path` and record each link in it. Return None if it is missing or untrusted."""
        if not path.is_absolute():
            return None
        real, remaining_parts, link_count = Path("/"), list(reversed(path.parts[1:])), 0
        while remaining_parts:
            part = remaining_parts.pop()
            real = real.parent if part == ".." else real / part
            if real in self._untrusted or link_count > _MAX_LINKS:
                return None
            with suppress(OSError, ValueError):
                self.links[real] = target = os.readlink(real)
                real, link_count = real.parent, link_count + 1
                remaining_parts += reversed(Path(target).parts)
        return real if os.path.exists(real) else None

    def add_path(self, path: Path) -> None:
        real = self.resolve_path(path)
        if real and real not in self._never_visible and self.is_hidden(real):
            self.visible.add(real)

    def add_search_directory(self, path: Path) -> None:
        """Add a directory on PATH, and what the programs in it need."""
        real = self.resolve_path(path)
        if real is None or real in self._never_visible or not self.is_hidden(real):
            return
        self.add_path(real)
        self._add_installation(real)
        with suppress(OSError), os.scandir(real) as entries:
            for entry in entries:
                if entry.is_file() and os.access(entry, os.X_OK):
                    self.add_program(Path(entry.path))

    def add_program(self, path: Path) -> None:
        """Add a program or script, its installation and its interpreter."""
        real = self.resolve_path(path)
        if real is None or not real.is_file():
            return
        # A virtual environment's python is a link out of it, so both ends count.
        self._add_installation(self.resolve_path(path.parent) or real.parent)
        if real in self._visited or real in self._hidden:
            return
        self._visited.add(real)
        self.add_path(real)
        self._add_installation(real.parent)
        with suppress(OSError, IndexError), real.open("rb") as file:
            if (line := file.readline(512)).startswith(b"#!"):
                self.add_program(Path(os.fsdecode(line[2:].split()[0])))

    def add_library_directory(self, path: Path) -> None:
        """Add a directory that Python imports from. If it cannot be visible as a whole, add only its packages."""
        real = self.resolve_path(path)
        if real in self._never_visible and real:
            for marker in real.glob("*/__init__.py"):
                self.add_path(marker.parent)
        else:
            self.add_path(path)

    def _add_installation(self, directory: Path) -> None:
        if directory in self._visited:
            return
        self._visited.add(directory)
        prefix = directory.parent
        if "node_modules" in directory.parts:
            self.add_path(Path(*directory.parts[: directory.parts.index("node_modules") + 1]))
        elif directory.name == "shims":  # pyenv, rbenv, asdf and mise keep every version beside these
            self.add_path(prefix if prefix.name != ".local" else directory)
        elif directory.name == "bin":
            is_venv = os.path.exists(prefix / "pyvenv.cfg")
            # Not the whole prefix: ~/.cargo and ~/.local/share hold logins.
            if is_venv or (prefix not in self._never_visible and self.is_hidden(prefix)):
                for part in _PREFIX_PARTS if prefix.name == ".local" else (*_PREFIX_PARTS, "share", "ssl"):
                    self.add_path(prefix / part)
            if is_venv:
                self.add_program(directory / "python")
                self._add_editable_installs(prefix)

    def _add_editable_installs(self, venv: Path) -> None:
        for file in venv.glob("lib/python*/site-packages/*.pth"):
            with suppress(OSError):
                for line in os.fsdecode(file.read_bytes()).splitlines():
                    if line.startswith("/"):
                        self.add_library_directory(Path(line))
