"""Commits the index without `git commit`, which reads the whole working tree, where the result is the same."""

import os
import re

from runtime.execution.workspace.checkout import Checkout
from runtime.execution.workspace.rewriting import Snapshot

_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "post-index-change", "reference-transaction")
_STATE_PATHS = (
    *("MERGE_HEAD", "MERGE_MSG", "MERGE_AUTOSTASH", "MERGE_RR", "SQUASH_MSG"),
    *("CHERRY_PICK_HEAD", "REVERT_HEAD", "sequencer", "commondir"),
)
"""`git commit` concludes the operation that these record; `commondir` moves the hooks."""


async def needs_git_commit(checkout: Checkout) -> bool:
    """Return True if `git commit` might run a hook, or conclude a merge, a cherry-pick or a revert."""
    if os.path.islink(checkout.work / ".git/hooks"):  # it may resolve differently in the sandbox
        return True
    if checkout.has_git_path(*_STATE_PATHS, *(f"hooks/{name}" for name in _HOOKS)):
        return True
    # The fleet's own command line sets `core.hooksPath` once. Git 2.54 also reads hooks from `hook.*` keys.
    settings = await checkout.git.try_run("config", "--name-only", "--get-regexp", r"^(core\.hookspath$|hook\.)")
    return settings.text != "core.hookspath"


async def create_commit(checkout: Checkout, snapshot: Snapshot, message: str) -> str:
    """Return a new commit of `snapshot`, with `message` as `git commit --cleanup=whitespace` would store it."""
    message = re.sub(r"\n{3,}", "\n\n", re.sub(r"[ \t\r]+$", "", message, flags=re.MULTILINE))
    return await checkout.git.commit_tree(snapshot.tree, [snapshot.head], message)
