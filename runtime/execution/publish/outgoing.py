"""Reads everything that a push would send, from a quarantine that no workspace can see."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

import anyio.to_thread

from runtime.execution.concurrency import run_both
from runtime.execution.git import history, lfs
from runtime.execution.git.cache import RemoteTips, RepositoryCache
from runtime.execution.git.command import Git, format_revisions, join_lines
from runtime.execution.git.history import FileChange
from runtime.execution.publish.credentials import SecretScanner

QUARANTINE_PREFIX = "quarantine-"
_CHUNK_SIZE = 1 << 18
_MAX_COMMIT_SIZE = 1 << 20


class ObjectSource(Protocol):
    """Supplies the objects of a proposal: a workspace or a runner. Its output is verified."""

    async def write_pack(self, head: str, known: Sequence[str], file: BinaryIO) -> None:
        """Write the objects that are reachable from `head` and not from `known`."""

    async def write_lfs_object(self, oid: str, file: BinaryIO) -> None:
        """Write the content of a Git LFS object, or nothing if there is no such object."""


@dataclass
class OutgoingObjects:
    commits: dict[str, bytes] = field(default_factory=dict)
    """The raw object of each commit that the remote lacks."""
    parents: dict[str, list[str]] = field(default_factory=dict)
    """Of each of `commits`."""
    changes: list[FileChange] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """By object id, as are the next two."""
    secrets: dict[str, set[str]] = field(default_factory=dict)
    """Those in a Git LFS object are listed under its pointer."""
    pointers: dict[str, str] = field(default_factory=dict)
    lfs_paths: set[str] = field(default_factory=set)
    """The changed paths that `.gitattributes` assigns to Git LFS."""
    lfs_oids: set[str] = field(default_factory=set)
    """The objects of `pointers` whose content is available."""
    dangling_pointers: set[str] = field(default_factory=set)
    """The other `pointers`, except those that the remote has had, as after a revert."""

    def list_boundaries(self) -> set[str]:
        """Return the commits of the remote that `commits` are built on."""
        return {parent for parents in self.parents.values() for parent in parents if parent not in self.parents}


class _ObjectReader:
    """A sink for `cat-file --batch` that fills in an `OutgoingObjects`, in constant memory for each blob."""

    def __init__(self, outgoing: OutgoingObjects, scanner: SecretScanner) -> None:
        self._outgoing, self._scanner = outgoing, scanner
        self._header, self._content = b"", b""
        self._oid, self._type, self._remaining = "", "", 0

    def __call__(self, chunk: bytes) -> None:
        index = 0
        while index < len(chunk):
            index = self._read_content(chunk, index) if self._remaining else self._read_header(chunk, index)

    def _read_header(self, chunk: bytes, index: int) -> int:
        end = chunk.find(b"\n", index) + 1 or len(chunk)
        self._header += chunk[index:end]
        if self._header.endswith(b"\n"):
            self._oid, self._type, size = self._header.decode().split()
            self._outgoing.sizes[self._oid] = int(size)
            self._header, self._content, self._remaining = b"", b"", int(size) + 1  # a newline follows the content
        return end

    def _read_content(self, chunk: bytes, index: int) -> int:
        part, outgoing = chunk[index : index + self._remaining], self._outgoing
        self._remaining -= len(part)
        self._scanner.feed(part)
        if len(self._content) < (_MAX_COMMIT_SIZE if self._type == "commit" else lfs.MAX_POINTER_SIZE):
            self._content += part
        if not self._remaining:
            if found := self._scanner.finish():
                outgoing.secrets[self._oid] = found
            if self._type == "commit":
                outgoing.commits[self._oid] = self._content[:-1]
            elif outgoing.sizes[self._oid] < lfs.MAX_POINTER_SIZE and (oid := lfs.parse_pointer(self._content)):
                outgoing.pointers[self._oid] = oid
        return index + len(part)


class Quarantine:
    """A temporary object directory on top of the cache's. Refused objects are deleted with it."""

    def __init__(self, cache: RepositoryCache, directory: Path) -> None:
        self._cache, self._directory = cache, directory
        for name in ("objects/info", "objects/pack", "lfs"):
            (directory / name).mkdir(parents=True)
        (directory / "objects/info/alternates").write_text("../../objects\n")
        variables = {"GIT_OBJECT_DIRECTORY": str(directory / "objects"), "GIT_INDEX_FILE": str(directory / "index")}
        self.git = Git.for_fleet(cache.path, variables)

    async def read_outgoing(
        self, source: ObjectSource, head: str, tips: RemoteTips, secrets: Iterable[str]
    ) -> OutgoingObjects:
        known = tips.list_commits()
        with tempfile.TemporaryFile(dir=self._directory) as pack:
            await source.write_pack(head, known, pack)
            await receive_pack(self.git, pack, "--strict")
        outgoing, scanner = OutgoingObjects(), SecretScanner(secrets)
        options = ("--objects", "--no-object-names", "--no-commit-header", "--format=%H:%P")
        rows = [line.partition(":") for line in await self.git.list_commits([head], known, *options)]
        outgoing.parents = {oid: parents.split() for oid, is_commit, parents in rows if is_commit}
        stdin, reader = join_lines(oid for oid, _, _ in rows), _ObjectReader(outgoing, scanner)
        _, outgoing.changes = await run_both(
            partial(self.git.run, "cat-file", "--batch", stdin=stdin, stdout=reader),
            partial(self._list_changes, outgoing.parents, head, tips.base_commit),
        )
        if outgoing.changes and await self._uses_lfs(outgoing, head):
            outgoing.lfs_paths = await self._list_lfs_paths(head, {change.path for change in outgoing.changes})
        for pointer, oid in outgoing.pointers.items():
            if await self._receive_lfs_object(source, oid, scanner):
                outgoing.lfs_oids.add(oid)
            elif (await self._cache.git.try_run("cat-file", "-e", pointer)).code:
                outgoing.dangling_pointers.add(pointer)
            if found := scanner.finish():
                outgoing.secrets[pointer] = found
        return outgoing

    async def _list_changes(self, parents: Mapping[str, Sequence[str]], head: str, base: str) -> list[FileChange]:
        comparisons = list(parents)
        if any(len(commits) > 1 for commits in parents.values()):
            # A merge that keeps one parent's version of a file shows no change, yet can revert the other parent's.
            comparisons.append(f"{head} {await self.git.find_merge_base(head, base)}".strip())
        return await history.list_changes(self.git, comparisons)

    async def _uses_lfs(self, outgoing: OutgoingObjects, head: str) -> bool:
        """Each file of `head` is among the changes or in a boundary commit, for which the cache has the answer."""
        if any(change.path.endswith(".gitattributes") for change in outgoing.changes):
            return await lfs.is_used(self.git, head)
        return any([await self._cache.uses_lfs(commit) for commit in outgoing.list_boundaries()])

    async def _list_lfs_paths(self, head: str, paths: Iterable[str]) -> set[str]:
        await self.git("read-tree", head)
        result = await self.git.run("check-attr", "--cached", "--stdin", "-z", "filter", stdin=join_lines(paths, "\0"))
        fields = result.text.split("\0")
        return {path for path, value in zip(fields[::3], fields[2::3], strict=False) if value == "lfs"}

    async def _receive_lfs_object(self, source: ObjectSource, oid: str, scanner: SecretScanner) -> bool:
        if (self._cache.path / lfs.get_object_path(oid)).exists():  # it was downloaded, or has passed the gate
            return True
        path = self._directory / "lfs" / oid
        with path.open("w+b") as file:
            await source.write_lfs_object(oid, file)
            if await anyio.to_thread.run_sync(_scan_file, file, scanner) == oid:
                return True
        path.unlink()
        return False

    def move_to_cache(self) -> None:
        # Git finds a pack by its index, so that is moved last.
        for path in sorted((self._directory / "objects/pack").iterdir(), key=lambda path: path.suffix == ".idx"):
            path.replace(self._cache.path / "objects/pack" / path.name)
        for path in (self._directory / "lfs").iterdir():
            os.renames(path, self._cache.path / lfs.get_object_path(path.name))


@contextmanager
def open_quarantine(cache: RepositoryCache) -> Iterator[Quarantine]:
    with tempfile.TemporaryDirectory(prefix=QUARANTINE_PREFIX, dir=cache.path) as directory:
        yield Quarantine(cache, Path(directory))


async def write_pack(git: Git, head: str, known: Sequence[str], file: BinaryIO) -> None:
    options = ("--revs", "--stdout", "-q", "--window=0")  # existing deltas are reused; the push computes the rest
    await git.run("pack-objects", *options, stdin=format_revisions([head], known), stdout=file.write)


async def receive_pack(git: Git, file: BinaryIO, *options: str) -> None:
    await git.run("index-pack", "--stdin", *options, stdin=_read_chunks(file))


def _read_chunks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_CHUNK_SIZE), b"")


def _scan_file(file: BinaryIO, scanner: SecretScanner) -> str:
    """Feed `file` to `scanner`, and return its SHA-256 digest."""
    checksum = hashlib.sha256()
    for chunk in _read_chunks(file):
        checksum.update(chunk)
        scanner.feed(chunk)
    return checksum.hexdigest()
