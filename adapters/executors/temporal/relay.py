"""Git for a runner, which has no credential: the coordinator reads the remote, and pushes through its own gate."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, BinaryIO

from msgspec.structs import replace

from adapters.executors.temporal import messages
from adapters.executors.temporal.link import Link, replace_surrogates
from adapters.executors.temporal.messages import GitRequest, PrepareLfsObject, PreparePack, ReadChunk
from runtime.domain.errors import RemoteUnavailable, WorkspaceError
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.execution.git import lfs
from runtime.execution.git.cache import RepositoryCache
from runtime.execution.git.command import Git, join_lines
from runtime.execution.git.failures import BranchMoved
from runtime.execution.git.pull_remote import create_direct_remote
from runtime.execution.git.remote import Proposal, Remote, get_pinned_ref
from runtime.execution.git.submodules import fetch_submodules, find_submodule
from runtime.execution.publish.gate import PublishGate
from runtime.execution.publish.outgoing import receive_pack, write_pack

CHUNK_SIZE = 256 << 10
MAX_PUSH_BYTES = 2 << 30
_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class ObjectSender:
    """Streams git objects to the peer, which reads them with `ReadChunk`, in constant memory."""

    def __init__(self) -> None:
        self._chunks: Iterator[bytes] = iter(())

    async def prepare_pack(self, git_dir: Path, head: str, known: Sequence[str]) -> None:
        git, stdin = Git.for_fleet(git_dir), join_lines(map(_check_id, known))
        checked = await git.run("cat-file", "--batch-check=%(objectname)", stdin=stdin)
        file = tempfile.TemporaryFile(dir=git_dir)  # noqa: SIM115 - the reader closes it
        await write_pack(git, _check_id(head), list(filter(_OBJECT_ID.fullmatch, checked.text.split("\n"))), file)
        self._chunks = _read_and_close(file)

    def prepare_lfs_object(self, git_dir: Path, oid: str) -> None:
        self._chunks = iter(())
        with suppress(FileNotFoundError):
            self._chunks = _read_and_close((git_dir / lfs.get_object_path(_check_id(oid))).open("rb"))

    def read_chunk(self) -> bytes:
        return next(self._chunks, b"")


def _read_and_close(file: BinaryIO) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(lambda: file.read(CHUNK_SIZE), b"")


async def _receive_file(link: Link, file: IO[bytes], limit: int | None = None) -> None:
    while data := await link.call(ReadChunk(), bytes):
        file.write(data)
        if limit and file.tell() > limit:
            raise WorkspaceError("the work is larger than 2 GB, the limit for one push from a runner.")


class GitRelay:
    """The coordinator's end, for one workspace. It is the `ObjectSource` of the coordinator's gate."""

    def __init__(self, link: Link, spec: WorkspaceSpec, cache: RepositoryCache) -> None:
        assert spec.repo is not None
        self.allowed: Callable[[], bool] | None = None
        """Set only while the coordinator itself asks for a push."""
        self.has_pushed = False
        self._link, self._repo, self._branch, self._cache = link, spec.repo, spec.branch, cache
        self._remote, self._sender = create_direct_remote(spec, cache.path), ObjectSender()
        self._gate = PublishGate(
            cache=cache, remote=self._remote, repo=spec.repo, branch=spec.branch, policy=spec.policy
        )

    async def handle_request(self, request: GitRequest) -> object:
        match request:
            case messages.ListRefs():
                return replace_surrogates(await self._remote.list_refs())
            case messages.FetchBranch(branch, known):
                tips = await self._cache.sync(self._remote, self._repo, self._branch)
                if not (commit := {tips.base: tips.base_commit, self._branch: tips.branch_commit}.get(branch)):
                    raise RemoteUnavailable(f"the branch {branch} was deleted from the remote during the fetch.")
                return await self._prepare_commit(self._cache, commit, known)
            case messages.FetchCommit(submodule, commit, known):
                cache, remote, _ = await self._locate_repository(submodule)
                is_found = bool(submodule) and await cache.fetch_commit(remote, _check_id(commit))
                return await self._prepare_commit(cache, commit, known) if is_found else ("", "")
            case messages.FetchLfs(submodule, commit):
                cache, remote, base = await self._locate_repository(submodule)
                await cache.fetch_lfs_objects(remote, _check_id(commit), base)
                listing = await cache.git("lfs", "ls-files", "-l", commit)
                return [line.partition(" ")[0] for line in listing.splitlines()]
            case PrepareLfsObject(oid, submodule):
                cache = (await self._locate_repository(submodule))[0] if submodule else self._cache
                self._sender.prepare_lfs_object(cache.path, oid)
                return None
            case messages.Push():
                return await self._push_proposal(request.proposal)
        return self._sender.read_chunk()

    async def _locate_repository(self, submodule: str) -> tuple[RepositoryCache, Remote, str]:
        """Return the cache, remote and base commit of the repository, or of the base branch's submodule at a path."""
        base = (await self._cache.sync(self._remote, self._repo, self._branch, max_age=5)).base_commit
        if not submodule:
            return self._cache, self._remote, base
        if (found := find_submodule(await fetch_submodules(self._cache, self._remote, base), submodule)) is None:
            raise WorkspaceError(f"the base branch has no submodule {submodule}.")
        return found.cache, found.remote, found.commit

    async def _prepare_commit(self, cache: RepositoryCache, commit: str, known: Sequence[str]) -> tuple[str, str]:
        await self._sender.prepare_pack(cache.path, commit, known)
        shallow = cache.path / "shallow"
        return commit, shallow.read_text() if shallow.exists() else ""

    async def _push_proposal(self, proposal: Proposal) -> bool:
        if (allowed := self.allowed) is None:
            return False
        tips = await self._cache.sync(self._remote, self._repo, self._branch)
        if tips.branch_commit != proposal.expected:
            raise BranchMoved(f"{self._branch} has changed on the remote.")
        _check_id(proposal.head)
        self.has_pushed = await self._gate.push(self, proposal, tips, lambda: self.allowed is allowed and allowed())
        return self.has_pushed

    async def write_pack(self, head: str, known: Sequence[str], file: BinaryIO) -> None:
        await self._link.call(PreparePack(head, list(known)), object)
        await _receive_file(self._link, file, MAX_PUSH_BYTES)

    async def write_lfs_object(self, oid: str, file: BinaryIO) -> None:
        await self._link.call(PrepareLfsObject(oid), object)
        await _receive_file(self._link, file, MAX_PUSH_BYTES)


class RelayedRemote:
    """The runner's end. It implements `Remote`, so a workspace on a runner needs no code of its own."""

    def __init__(self, get_link: Callable[[], Link], git_dir: Path, submodule: str = "") -> None:
        self.git_dir, self._get_link, self._submodule = git_dir, get_link, submodule
        self._git = Git.for_fleet(git_dir)

    async def list_refs(self) -> str:
        return await self._get_link().call(messages.ListRefs(), str)

    async def fetch_branch(self, branch: str, ref: str) -> None:
        await self._fetch_ref(messages.FetchBranch(branch, await self._list_tips()), ref)

    async def fetch_commit(self, commit: str) -> None:
        request = messages.FetchCommit(self._submodule, commit, await self._list_tips())
        await self._fetch_ref(request, get_pinned_ref(commit))

    async def _list_tips(self) -> list[str]:
        return (await self._git("for-each-ref", "--format=%(objectname)")).split()

    async def _fetch_ref(self, request: GitRequest, ref: str) -> None:
        link = self._get_link()
        commit, shallow = await link.call(request, tuple[str, str])
        if shallow:
            (self.git_dir / "shallow").write_text(shallow)
        if commit:
            with tempfile.TemporaryFile(dir=self.git_dir) as file:
                await _receive_file(link, file)
                await receive_pack(self._git, file)
            await self._git("update-ref", ref, _check_id(commit))

    async def fetch_lfs_objects(self, commit: str, lfs_url: str) -> None:
        link = self._get_link()
        for oid in set(await link.call(messages.FetchLfs(self._submodule, commit), list[str])):
            if not (path := self.git_dir / lfs.get_object_path(_check_id(oid))).exists():
                await link.call(PrepareLfsObject(oid, self._submodule), object)
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
                    await _receive_file(link, file.file)
                    if file.tell():
                        file.close()
                        Path(file.name).replace(path)

    def get_submodule(self, path: str, url: str, git_dir: Path) -> Remote:
        return RelayedRemote(self._get_link, git_dir, replace_surrogates(path))

    async def push(
        self, branch: str, proposal: Proposal, lfs_oids: Sequence[str], lfs_url: str, allowed: Callable[[], bool]
    ) -> bool:
        proposal = replace(proposal, contested=frozenset(map(replace_surrogates, proposal.contested)))
        return await self._get_link().call(messages.Push(proposal), bool)


def _check_id(name: str) -> str:
    if not _OBJECT_ID.fullmatch(name):
        raise WorkspaceError(f"{name!r:.80} is not an object id.")
    return name
