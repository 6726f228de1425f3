"""Git LFS: pointers, attributes and the layout of its object store."""

import re
import shutil
from pathlib import PurePath

from runtime.execution.git.command import Git
from runtime.execution.git.history import read_config

MAX_POINTER_SIZE = 1024
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\r?\n")
_FILTER_CONFIG = """\
[filter "lfs"]
clean = git-lfs clean -- %f
smudge = git-lfs smudge -- %f
process = git-lfs filter-process
required = true
[lfs]
skipDownloadErrors = true
"""


def is_installed() -> bool:
    return shutil.which("git-lfs") is not None


def get_filter_config() -> bytes:
    """Return the git configuration of a workspace. git-lfs finds objects beside the clone's alternates."""
    return _FILTER_CONFIG.encode() if is_installed() else b""


def parse_pointer(data: bytes) -> str | None:
    """Return the id of the object that `data` points to."""
    return match[1].decode() if (match := _POINTER.match(data)) else None


def get_object_path(oid: str) -> PurePath:
    """Return the path of an object relative to a git directory."""
    return PurePath("lfs/objects", oid[:2], oid[2:4], oid)


async def is_used(git: Git, commit: str) -> bool:
    """Return True if a `.gitattributes` file in `commit` assigns any path to Git LFS."""
    search = ("grep", "--quiet", "--fixed-strings", "filter=lfs", commit, "--", "*.gitattributes")
    return (await git.with_options("--no-literal-pathspecs").run(*search, ok_codes=(0, 1))).code == 0


async def read_url(git: Git, commit: str) -> str:
    """Return the server that `.lfsconfig` names in `commit`, or an empty string for the remote's own."""
    return (await read_config(git, commit, ".lfsconfig")).get("lfs.url", "")
