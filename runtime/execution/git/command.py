"""Runs git, either as the fleet in a cache or as the agent in a workspace."""

import io
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import Process

from runtime.domain.errors import AgentError, WorkspaceError
from runtime.domain.ports.executor import Launcher, ProcessContext
from runtime.execution.process.output import Sink, TailBuffer, communicate
from runtime.execution.process.session import open_session_leader
from runtime.execution.process.shell import Shell
from runtime.tls import get_bundle_path, list_extra_authorities

ProcessFactory = Callable[[Sequence[str]], AbstractAsyncContextManager[Process]]

FLEET_EMAIL = "agent@boardmate.invalid"
"""The address in the commits of a fleet that has no account on a forge."""
_COMMITTER_SUFFIX = " (Boardmate)"
GITLINK_MODE = "160000"
_TIMEOUT = 3600
_MAX_OUTPUT_SIZE = 64 << 20
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "commit.gpgSign": "false",
    "merge.verifySignatures": "false",
    "rerere.enabled": "false",
    "submodule.recurse": "false",
    "color.ui": "false",
    "log.showSignature": "false",
    "gc.autoPackLimit": "500",  # each push adds a pack to the cache
}
_INHERITED_PREFIXES = ("GIT_SSH", "GIT_SSL", "GIT_PROXY", "GIT_ASKPASS", "GIT_EXEC_PATH", "GIT_CONFIG_")
"""The operator's other GIT_ variables would point git at another repository, or trace a credential."""
_FIXED_VARIABLES = {
    "LC_ALL": "C",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_EDITOR": "true",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_NOT_STARTED_CODES = (126, 127)
_open_shell: ContextVar[tuple[ProcessFactory, Shell] | None] = ContextVar("open_shell", default=None)
"""The shell of the enclosing `Git.share_sandbox` block, and what started it."""


class Signatories(NamedTuple):
    """The author and the committer of the fleet's and its agents' commits."""

    name: str
    email: str

    @classmethod
    def from_text(cls, name: str, email: str = "") -> Signatories:
        """Remove the characters that git would remove."""
        name, email = (" ".join(re.sub("[\0<>]", "", text).split()).strip(".,:;\"\\' ") for text in (name, email))
        return cls(name or "Boardmate", email or FLEET_EMAIL)

    @property
    def committer_name(self) -> str:
        return self.name if is_fleet_committer(self.name, self.email) else self.name + _COMMITTER_SUFFIX

    @property
    def author(self) -> str:
        return f"{self.name} <{self.email}>"

    @property
    def committer(self) -> str:
        return f"{self.committer_name} <{self.email}>"

    def build_variables(self) -> dict[str, str]:
        names = {"GIT_AUTHOR_NAME": self.name, "GIT_COMMITTER_NAME": self.committer_name}
        return names | dict.fromkeys(("GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"), self.email)


def is_fleet_committer(name: str, email: str) -> bool:
    """An account's address does not identify the fleet, which may share that account with a person."""
    return email == FLEET_EMAIL or name.endswith(_COMMITTER_SUFFIX)


def join_lines(lines: Iterable[str], terminator: str = "\n") -> list[bytes]:
    """Return `lines` as the `stdin` of a command."""
    return [os.fsencode("".join(line + terminator for line in lines))]


def format_revisions(included: Iterable[str], excluded: Iterable[str]) -> list[bytes]:
    """Return the `stdin` that selects the commits reachable from `included` and not from `excluded`."""
    return join_lines([*filter(None, included), *(f"^{commit}" for commit in excluded if commit)])


@dataclass(frozen=True)
class GitResult:
    code: int
    data: bytes
    errors: str

    @property
    def text(self) -> str:
        return os.fsdecode(self.data).rstrip("\n")

    @property
    def error_summary(self) -> str:
        lines = f"{self.errors}\n{self.data[-1000:].decode(errors='replace')}".splitlines()
        return " ".join(" ".join(line for line in lines if not line.startswith("hint:")).split())[-1000:]


class MergeResult(NamedTuple):
    tree: str
    """It contains conflict markers if there are `stages`."""
    stages: Sequence[str]
    """The index entries of the paths in conflict, as `update-index --index-info` reads them."""

    @property
    def conflicts(self) -> list[str]:
        return list(dict.fromkeys(entry.partition("\t")[2] for entry in self.stages))


class Git:
    def __init__(self, spawn: ProcessFactory, options: Sequence[str] = ()) -> None:
        self._spawn, self._options = spawn, options

    def with_options(self, *options: str) -> Git:
        """Return a copy that passes `options`, such as `-C`, before the name of each command."""
        return Git(self._spawn, (*self._options, *options))

    @classmethod
    def for_fleet(cls, git_dir: Path, variables: Mapping[str, str] | None = None) -> Git:
        names = [name for name in os.environ if not name.startswith("GIT_") or name.startswith(_INHERITED_PREFIXES)]
        environment = {name: os.environ[name] for name in names} | _FIXED_VARIABLES
        if list_extra_authorities() and not os.environ.get("GIT_SSL_CAINFO"):  # git does not read SSL_CERT_FILE
            environment["GIT_SSL_CAINFO"] = get_bundle_path()
        environment |= {**Signatories.from_text("").build_variables(), "GIT_DIR": str(git_dir), **(variables or {})}
        return cls(lambda command: open_session_leader(command, Path("/"), environment))

    @classmethod
    def for_agent(cls, launcher: Launcher, context: ProcessContext) -> Git:
        """Return a `Git` that runs in the agent's sandbox, so that anything in `.git` has only the agent's rights."""
        # Setting both variables prevents git from discovering a repository above the workspace.
        variables = {**context.variables, **_FIXED_VARIABLES, "GIT_DIR": ".git", "GIT_WORK_TREE": "."}
        context = replace(context, variables=variables)
        return cls(lambda command: launcher.spawn(command, context))

    @asynccontextmanager
    async def share_sandbox(self) -> AsyncIterator[None]:
        """Run the commands of the block and its child tasks, also those of `with_options` copies, in one sandbox."""
        if self._get_shell():
            yield
            return
        failure = None
        try:
            async with self._spawn(["/bin/sh"]) as process:
                shell = Shell(process)
                with _open_shell.set((self._spawn, shell)):
                    try:
                        yield
                    except Exception as error:  # it must not pass for a failure to start the shell
                        failure = error
                await shell.close()
        except* (OSError, AgentError) as group:
            raise WorkspaceError(f"git could not run: {group.exceptions[0]}") from None
        if failure:
            raise failure

    def _get_shell(self) -> Shell | None:
        entry = _open_shell.get()
        return entry[1] if entry and entry[0] is self._spawn else None

    async def _run_process(self, command: Sequence[str], stdout: Sink, stderr: Sink, stdin: Iterable[bytes]) -> int:
        shell = self._get_shell()
        if shell and (code := await shell.run_command(command, stdout, stderr, stdin)) is not None:
            if code in _NOT_STARTED_CODES:
                raise OSError(f"exit code {code}")
            return code
        async with self._spawn(command) as process:
            return await communicate(process, stdout, stderr, stdin)

    async def try_run(self, *arguments: str, stdin: Iterable[bytes] = (), stdout: Sink | None = None) -> GitResult:
        """Run git and return its result, whatever the exit code. With `stdout`, the output is not collected."""
        output, errors = io.BytesIO(), TailBuffer()
        settings = (part for key, value in _SETTINGS.items() for part in ("-c", f"{key}={value}"))
        command, code = ["git", *settings, *self._options, *arguments], None
        with anyio.move_on_after(_TIMEOUT) as scope:

            def collect_output(chunk: bytes) -> None:
                output.write(chunk)
                if output.tell() > _MAX_OUTPUT_SIZE:
                    scope.cancel()

            try:
                code = await self._run_process(command, stdout or collect_output, errors, stdin)
            except* (OSError, AgentError) as group:
                cause = f"{group.exceptions[0]} ({errors})" if str(errors) else group.exceptions[0]
                raise WorkspaceError(f"git {arguments[0]} could not run: {cause}") from None
        if code is None or output.tell() > _MAX_OUTPUT_SIZE:
            raise WorkspaceError(f"git {arguments[0]} took over an hour or printed more than 64 MB.")
        return GitResult(code, output.getvalue(), str(errors))

    async def run(
        self, *arguments: str, stdin: Iterable[bytes] = (), stdout: Sink | None = None, ok_codes: Sequence[int] = (0,)
    ) -> GitResult:
        result = await self.try_run(*arguments, stdin=stdin, stdout=stdout)
        if result.code not in ok_codes:
            raise WorkspaceError(f"git {arguments[0]} failed: {result.error_summary}")
        return result

    async def __call__(self, *arguments: str) -> str:
        return (await self.run(*arguments)).text

    async def list_paths(self, name: str, *arguments: str) -> list[str]:
        return list(dict.fromkeys((await self.run(name, "-z", *arguments, ok_codes=(0, 1))).text.split("\0")[:-1]))

    async def resolve_revision(self, revision: str) -> str:
        """Return the object id of `revision`, or an empty id if it does not exist."""
        return (await self.run("rev-parse", "--quiet", "--verify", revision, ok_codes=(0, 1))).text

    async def contains_commit(self, commit: str, ancestor: str) -> bool:
        """Return True if `ancestor` is reachable from `commit`. The empty id is an ancestor of every commit."""
        if ancestor in ("", commit) or not commit:
            return ancestor in ("", commit)
        return (await self.run("merge-base", "--is-ancestor", ancestor, commit, ok_codes=(0, 1))).code == 0

    async def find_merge_base(self, first: str, second: str) -> str:
        return (await self.run("merge-base", first, second, ok_codes=(0, 1))).text if first and second else ""

    async def list_commits(self, included: Iterable[str], excluded: Iterable[str], *options: str) -> list[str]:
        """Return the output lines of `rev-list`."""
        stdin = format_revisions(included, excluded)
        return (await self.run("rev-list", *options, "--stdin", "--", stdin=stdin)).text.splitlines()

    async def list_boundaries(self, head: str, known: Iterable[str]) -> list[str]:
        """Return the commits reachable from `known` on which the other commits of `head` are built."""
        lines = await self.list_commits([head], known, "--boundary")
        return [line[1:] for line in lines if line.startswith("-")] if lines else [head]

    async def merge_commits(self, ours: str, theirs: str) -> MergeResult:
        """Merge without an index or a working tree."""
        options = ("--write-tree", "-z", "--no-messages", "--allow-unrelated-histories")
        result = await self.run("merge-tree", *options, ours, theirs, ok_codes=(0, 1))
        if not result.data:
            raise WorkspaceError(f"git merge-tree failed: {result.error_summary}")
        tree, *stages = filter(None, result.text.split("\0"))
        return MergeResult(tree, stages)

    async def merge_trees(self, bases: Sequence[str], ours: str, theirs: str) -> MergeResult:
        """Apply the difference between the commits `bases` and `ours` to `theirs`, whatever their histories are."""
        sides = [await self.commit_tree(f"{side}^{{tree}}", bases, "Merge input") for side in (ours, theirs)]
        return await self.merge_commits(*sides)

    async def resolve_tree(self, commit: str) -> str:
        return await self.resolve_revision(f"{commit}^{{tree}}")

    async def commit_tree(self, tree: str, parents: Iterable[str], message: str) -> str:
        options = [part for parent in dict.fromkeys(parents) if parent for part in ("-p", parent)]
        text = (message.replace("\0", "").strip() or "Save work") + "\n"
        return (await self.run("commit-tree", tree, *options, stdin=[text.encode(errors="replace")])).text
