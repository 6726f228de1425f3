"""The command line that confines a process with bubblewrap."""

import os
import pwd
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from runtime.domain.model.settings import ExecutorSettings
from runtime.domain.ports.executor import ProcessContext
from runtime.execution.process.files import get_file_version
from runtime.execution.process.installs import RequiredPaths
from runtime.tls import CERTIFICATE_VARIABLES

# No --new-session: the launcher has already left the terminal's session.
_ISOLATION_OPTIONS = (
    *("--unshare-pid", "--unshare-ipc", "--die-with-parent", "--cap-drop", "ALL"),
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
)
_PRIVATE_DIRECTORIES = ("/tmp", "/var/tmp", "/run", "/var/run")
_ROOT_SECRETS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssl/private")
_SYSTEM_PATHS = frozenset(
    map(Path, ("/", "/etc", "/usr", "/usr/local", "/usr/bin", "/usr/sbin", "/bin", "/sbin", "/dev", "/dev/null"))
)
"""Every program needs these, so they stay visible even if one is a home or the fleet file's directory."""

_READ_ONLY, _TMPFS, _MASK, _READ_WRITE, _SYMLINK = "--ro-bind-try", "--tmpfs", "--ro-bind", "--bind", "--symlink"

Mounts = dict[str, tuple[str, ...]]
"""The bubblewrap arguments that precede each mount point, by path."""


class Bubblewrap:
    def __init__(self, hidden: Sequence[Path], settings: ExecutorSettings) -> None:
        root_secrets = _ROOT_SECRETS if os.geteuid() == 0 else ()
        names: list[str | Path] = [*hidden, *_PRIVATE_DIRECTORIES, Path.home(), *root_secrets]
        with suppress(KeyError):
            names.append(pwd.getpwuid(os.geteuid()).pw_dir)
        self._fleet_real_paths = [os.path.realpath(path) for path in hidden]
        self._hidden = {Path(os.path.realpath(name)) for name in names} - _SYSTEM_PATHS
        self._fleet_paths, self._readable = hidden, settings.readable
        self._is_network_restricted = settings.is_network_restricted
        self._get_program_mounts = lru_cache(maxsize=64)(self._list_program_mounts)

    def build_arguments(
        self,
        command: Sequence[str],
        context: ProcessContext,
        environment: Mapping[str, str],
        origin: Path | None = None,
    ) -> list[str]:
        """Return bubblewrap's arguments for `command`, whose first element is an absolute path.

        With `origin`, a sibling of their parent, the workspace and the home appear there. Their own paths are links.
        """
        # The fleet file may be a link whose target has changed since start-up.
        self._hidden |= {Path(os.path.realpath(path)) for path in self._fleet_paths} - _SYSTEM_PATHS
        writable = [os.path.realpath(path) for path in (context.workspace, context.home)]
        state_directory = self._find_state_directory(writable[0])
        programs = tuple(
            name for name in (*command, *context.programs) if name.startswith("/") and os.path.isfile(name)
        )
        variables = tuple(environment.get(name, "") for name in ("PATH", "PYTHONPATH", *CERTIFICATE_VARIABLES))
        versions = tuple(map(get_file_version, (*programs, *variables[0].split(os.pathsep))))
        untrusted = frozenset(
            state_directory if state_directory and path.startswith(f"{state_directory}/") else path for path in writable
        )

        # Later entries take precedence: an operator may make a hidden directory readable, but not a hidden file.
        mounts = dict(self._get_program_mounts(programs, variables, untrusted, versions))
        mounts |= {str(path): (_TMPFS,) for path in self._hidden if os.path.isdir(path)}
        for path in (*self._readable, *context.readable):
            if (real := os.path.realpath(path)) != state_directory:
                mounts |= self._list_link_mounts(path, real) | {real: (_READ_ONLY, real)}
        mounts |= {str(path): (_MASK, os.devnull) for path in self._hidden if os.path.isfile(path)}
        if self._is_network_restricted:
            mounts |= dict.fromkeys(self._list_visible_sockets(), (_MASK, os.devnull))
        for path, real in zip((context.workspace, context.home), writable, strict=True):
            if origin:
                mounts |= {str(path): (_SYMLINK, str(origin / path.name)), str(origin / path.name): (_READ_WRITE, real)}
            else:
                mounts |= self._list_link_mounts(path, real) | {real: (_READ_WRITE, real)}
        # A write beside the workspace, as by `git worktree add ../name`, must fail: it would vanish with the process.
        parent = os.path.dirname(writable[0])
        read_only_parent = parent if state_directory and parent.startswith(f"{state_directory}/") else None
        directory = context.workspace
        if origin:
            read_only_parent, directory = str(origin.parent), origin / directory.name
        isolation = (*_ISOLATION_OPTIONS, *(["--unshare-net"] if self._is_network_restricted else []))
        options = [*isolation, *_format_mounts(mounts, read_only_parent), "--chdir", str(directory)]
        return [*options, "--", *command]

    def _list_visible_sockets(self) -> list[str]:
        """Return the Unix sockets to mask, which a network namespace does not hide. Those under `readable` stay."""
        skipped = tuple(f"{path}/" for path in ("/dev", *self._hidden, *map(os.path.realpath, self._readable)))
        with open("/proc/net/unix", errors="surrogateescape") as table:
            names = {line.rstrip("\n").split(maxsplit=7)[-1] for line in table}
        paths = {os.path.realpath(name) for name in names if name.startswith("/") and not name.startswith(skipped)}
        return [path for path in paths if not f"{path}/".startswith(skipped) and Path(path).is_socket()]

    def _find_state_directory(self, workspace: str) -> str | None:
        """Return the innermost hidden ancestor of `workspace`, or None if it also contains the fleet file."""
        paths = self._fleet_real_paths
        ancestor = max((path for path in paths if workspace.startswith(f"{path}/")), key=len, default=None)
        return None if any(os.path.dirname(path) == ancestor and os.path.isfile(path) for path in paths) else ancestor

    def _list_link_mounts(self, path: Path, real: str) -> Mounts:
        if str(path) == real:
            return {}
        required = RequiredPaths(self._hidden, ())
        required.resolve_path(path)
        return _build_mounts(required)

    def _list_program_mounts(
        self, programs: tuple[str, ...], variables: tuple[str, ...], untrusted: frozenset[str], versions: object
    ) -> Mounts:
        """Return the mounts that `programs` need. `versions` is only a cache key: an upgrade may change them."""
        required = RequiredPaths(self._hidden, map(Path, untrusted))
        search_path, python_path, *certificates = variables
        for name in programs:
            required.add_program(Path(name))
        for path in search_path.split(os.pathsep):
            required.add_search_directory(Path(path))
        for path in python_path.split(os.pathsep):
            required.add_library_directory(Path(path))
        for name in ("/etc/resolv.conf", *certificates):
            required.add_path(Path(name))
        return _build_mounts(required)


def _build_mounts(required: RequiredPaths) -> Mounts:
    links: Mounts = {str(path): (_SYMLINK, target) for path, target in required.links.items()}
    return links | {str(path): (_READ_ONLY, str(path)) for path in required.visible}


def _format_mounts(mounts: Mounts, read_only_parent: str | None) -> list[str]:
    """Return the arguments for `mounts`, outer paths first, omitting those without effect.

    `read_only_parent` becomes an empty read-only directory.
    """
    mounts = mounts | ({read_only_parent: (_TMPFS,)} if read_only_parent else {})
    arguments: list[str] = []
    ancestors = [("/", True)]
    for path in sorted(mounts, key=lambda path: path.split("/")):
        while not path.startswith(ancestors[-1][0]):
            ancestors.pop()
        option, is_visible = mounts[path][0], ancestors[-1][1]
        if option == _READ_WRITE or path == read_only_parent or is_visible == (option in (_TMPFS, _MASK)):
            arguments += [*mounts[path], path]
            ancestors.append((f"{path}/", option != _TMPFS))
    return [*arguments, "--remount-ro", read_only_parent] if read_only_parent else arguments
