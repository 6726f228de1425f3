"""Finds a draft's conflict, which the server does not report, by merging the files that both branches changed.

A conflict beyond the limits, or in a renamed, deleted or binary file, is found when the draft is marked as ready.
"""

import os
import subprocess
from collections.abc import Sequence

import anyio
from msgspec import Struct

from adapters.forge.payloads import decode_rows
from adapters.trackers.forgejo.api import ForgejoApi
from adapters.trackers.forgejo.paging import PAGE_SIZE
from adapters.trackers.forgejo.payloads import ForgejoPull
from runtime.api import build_path

MAX_MERGED_FILES = 10
MAX_FILE_BYTES = 1 << 20
MERGE_TIMEOUT = 30


class _File(Struct):
    filename: str


class _Commit(Struct):
    files: list[_File] | None = None


async def has_text_conflict(versions: Sequence[bytes]) -> bool:
    """Return True if git cannot merge a file's `versions`, which are ours, the common ancestor's and theirs."""
    names = ("ours", "ancestor", "theirs")
    async with anyio.TemporaryDirectory() as directory:
        for name, content in zip(names, versions, strict=True):
            await anyio.Path(directory, name).write_bytes(content)
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_CEILING_DIRECTORIES": os.path.dirname(directory),
        }
        with anyio.move_on_after(MERGE_TIMEOUT):
            command = ["git", "merge-file", "--quiet", *names]
            result = await anyio.run_process(
                command, cwd=directory, env=environment, stdin=subprocess.DEVNULL, check=False
            )
            return 0 < result.returncode < 128  # the number of conflicts; a higher code is an error
    return False


class DraftConflicts(ForgejoApi):
    async def has_conflicting_file(self, pull: ForgejoPull) -> bool:
        for path in (await self._list_shared_paths(pull))[:MAX_MERGED_FILES]:
            commits = pull.head.sha, pull.merge_base, pull.base.sha
            ours, ancestor, theirs = [await self._read_file(path, commit) for commit in commits]
            if ours is None or theirs is None:
                continue
            versions = ours, ancestor or b"", theirs
            if max(map(len, versions)) <= MAX_FILE_BYTES and await has_text_conflict(versions):
                return True
        return False

    async def _list_shared_paths(self, pull: ForgejoPull) -> list[str]:
        """Return the paths on the first page of the files of `pull` that the base's latest commits also changed."""
        page: dict[str, str | int] = {"page": 1, "limit": PAGE_SIZE}
        query = page | {"sha": pull.base.sha, "not": pull.head.sha, "stat": "false", "verification": "false"}
        commits = decode_rows(await self.request_repo("GET", "commits", params=query), _Commit)
        if not (base_paths := {file.filename for commit in commits for file in commit.files or ()}):
            return []
        files = decode_rows(await self.request_repo("GET", f"pulls/{pull.number}/files", params=page), _File)
        return [file.filename for file in files if file.filename in base_paths]

    async def _read_file(self, path: str, commit: str) -> bytes | None:
        """Return at most one byte more than `MAX_FILE_BYTES`, or None if `commit` lacks the file."""
        target, headers = f"{self.repo_path}/raw/{build_path(*path.split('/'))}", {"range": f"bytes=0-{MAX_FILE_BYTES}"}
        reply = await self.http.request(
            "GET", target, params={"ref": commit}, headers=headers, allow=(404, 416), max_bytes=MAX_FILE_BYTES + 1
        )
        return None if reply.status == 404 else b"" if reply.status == 416 else reply.body
