"""Signs and signs off the unpublished commits of the fleet and its agent. It writes objects only, and no ref."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from runtime.domain.ports.workspace import SignCommit
from runtime.execution.git.command import FLEET_EMAIL, Git, Signatories, is_fleet_committer

_TRAILER = re.compile(r"[A-Za-z][\w-]*: .+|\(cherry picked from commit \w+\)")
_SHA256_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class Attribution:
    signatories: Signatories
    sign_off: bool
    sign_commit: SignCommit | None
    edit_message: Callable[[str], str]

    async def rewrite_commits(
        self, git: Git, head: str, known: Sequence[str], signed: Collection[str]
    ) -> dict[str, str]:
        """Return the id that each commit of the fleet's, reachable from `head` and not from `known`, has from now on.

        `signed` are the results of an earlier call. A person's commit keeps its id, and so its ancestors do too.
        """
        lines = await git.list_commits([head], known, "--no-commit-header", "--format=%H%x00%cn%x00%ce")
        rows = (line.split("\0") for line in lines if line.count("\0") == 2)
        foreign = [commit for commit, name, email in rows if not is_fleet_committer(name, email)]
        copies: dict[str, str] = {}
        for line in await git.list_commits([head], [*known, *foreign], "--reverse", "--topo-order", "--parents"):
            commit, *parents = line.split()
            new_parents = [copies.get(parent, parent) for parent in parents]
            copies[commit] = await self._copy_commit(git, commit, parents, new_parents, is_signed=commit in signed)
        return copies

    async def _copy_commit(
        self, git: Git, commit: str, parents: Sequence[str], new_parents: Sequence[str], *, is_signed: bool
    ) -> str:
        header, _, message = os.fsdecode((await git.run("cat-file", "commit", commit)).data).partition("\n\n")
        new_message = self.edit_message(message)
        if self.sign_off:
            new_message = add_sign_off(new_message, self.signatories.author)
        if (new_parents, new_message) == (parents, message) and (is_signed or not self.sign_commit):
            return commit
        lines = [header.partition("\n")[0], *(f"parent {parent}" for parent in new_parents)]
        for role, identity, date in re.findall(r"^(author|committer) (.*>)(.*)", header, re.MULTILINE):
            own = self.signatories.author if role == "author" else self.signatories.committer
            is_own = role == "committer" or identity.endswith(f"<{FLEET_EMAIL}>")
            lines.append(f"{role} {own if is_own else identity}{date}")
        lines += re.findall(r"^encoding .*", header, re.MULTILINE)
        if self.sign_commit:
            signature = os.fsdecode(await self.sign_commit(_format_commit(lines, new_message)))
            name = "gpgsig-sha256" if len(commit) == _SHA256_LENGTH else "gpgsig"
            lines.append(f"{name} {signature.strip().replace('\n', '\n ')}")
        raw = _format_commit(lines, new_message)
        return (await git.run("hash-object", "-t", "commit", "-w", "--stdin", stdin=[raw])).text


def add_sign_off(message: str, identity: str) -> str:
    """Return `message` with a `Signed-off-by` trailer for `identity` among the trailers of its last paragraph."""
    trailer, (start, _, last) = f"Signed-off-by: {identity}", message.rstrip().rpartition("\n\n")
    has_trailers = bool(start) and all(map(_TRAILER.fullmatch, last.splitlines()))
    if has_trailers and trailer in last.splitlines():
        return message
    return f"{message.rstrip()}{'\n' if has_trailers else '\n\n'}{trailer}\n"


def _format_commit(header_lines: Sequence[str], message: str) -> bytes:
    return os.fsencode("\n".join([*header_lines, "", message]))
