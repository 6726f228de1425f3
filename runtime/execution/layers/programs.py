"""Runs the system's own programs, such as `cp`, outside any sandbox."""

import os
import shutil
from pathlib import Path

from runtime.execution.process.output import TailBuffer, communicate, summarize_output
from runtime.execution.process.session import open_session_leader


def get_environment() -> dict[str, str]:
    """The fleet's own PATH may list only the directories that agents need."""
    return {"PATH": os.pathsep.join(filter(None, (os.environ.get("PATH"), os.defpath))), "LC_ALL": "C"}


def find_program(name: str) -> str | None:
    return shutil.which(name, path=get_environment()["PATH"])


async def run_program(*command: str | Path) -> None:
    """Raise `OSError` with the program's output if `command` fails."""
    output = TailBuffer()
    async with open_session_leader(list(map(str, command)), Path("/"), get_environment()) as process:
        code = await communicate(process, output, output)
    if code != 0:
        raise OSError(summarize_output(str(output)) or f"{command[0]} exited with {code}")


async def sync_file_system(path: Path) -> None:
    """Write the file system of `path` to disk, which is much faster than an `fsync` for each of many files."""
    await run_program("sync", "-f", path)
