"""What an executor contributes to the result of `setup`, and what it must not leave there."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from runtime.domain.model.settings import ExecutorSettings
from runtime.execution.gateway.providers import redirect_environment
from runtime.execution.process.files import delete_inside

_TERMINAL_VARIABLES = ("TERM", "NO_COLOR")
"""They differ between a service and `boardmate work`, and change nothing that is installed."""


def compute_environment_digest(settings: ExecutorSettings, variables: Mapping[str, str]) -> str:
    """Return a digest of the sandbox, of the `variables` that set-up gets, and of the host's programs.

    Installing or upgrading a program changes the mtime of its directory in PATH. The content of `home_files` does not
    count, since an agent's own settings change all the time.
    """
    visible = redirect_environment(variables, None)
    parts = (
        (settings.sandbox, settings.readable, settings.home_files, settings.is_network_restricted),
        sorted(settings.allow_hosts),
        sorted(entry for entry in visible.items() if entry[0] not in _TERMINAL_VARIABLES),
        [_read_version(directory) for directory in variables["PATH"].split(os.pathsep) if os.path.isabs(directory)],
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _read_version(directory: str) -> tuple[str, int] | None:
    try:
        return os.path.realpath(directory), os.stat(directory).st_mtime_ns
    except OSError:
        return None


def delete_home_copies(source: Path, home: Path, names: Sequence[PurePath]) -> None:
    """Delete from `home` each file that `source` has under `names`, whether or not set-up has changed the copy."""
    for name in names:
        for file in [source / name, *(source / name).rglob("*")]:
            if file.is_file():
                with suppress(NotADirectoryError):  # set-up has replaced a parent directory
                    delete_inside(home, file.relative_to(source))
