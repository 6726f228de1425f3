"""Computes new commits and trees for the item's branch. It writes objects only: no ref, index or working tree."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from runtime.domain.text.closing_keywords import disarm_closing_keywords
from runtime.execution.git.command import Git, MergeResult

_MAX_REPLAYED_COMMITS = 100
"""More are squashed into one."""


class Snapshot(NamedTuple):
    """The state of a clone whose changes are staged."""

    head: str
    tree: str
    """The index."""
    merge_head: str
    commit: str
    """`head` if nothing is uncommitted, otherwise a commit of `tree` that no ref points to."""


class CheckoutUpdate(NamedTuple):
    """The target state of a clone."""

    head: str
    files: MergeResult
    merge_head: str = ""
    staged: MergeResult | None = None
    """The index, if it differs from `files`."""


async def take_snapshot(git: Git, head: str, tree: str, merge_head: str = "") -> Snapshot:
    has_changes = merge_head or (tree != await git.resolve_tree(head) if head else await git("ls-tree", tree))
    commit = await git.commit_tree(tree, [head, merge_head], "Save work in progress") if has_changes else head
    return Snapshot(head, tree, merge_head, commit)


async def merge_commit(git: Git, snapshot: Snapshot, other: str, name: str) -> CheckoutUpdate:
    """Merge the commit `other`. Uncommitted changes stay uncommitted, and an unfinished merge unfinished."""
    if not await git.contains_commit(other, snapshot.head):
        if (merged := await git.merge_commits(snapshot.head, other)).stages:
            # Uncommitted changes stay out of the index, so that `git merge --abort` does not discard them.
            return CheckoutUpdate(snapshot.head, await git.merge_commits(snapshot.commit, other), other, merged)
        other = await git.commit_tree(merged.tree, [snapshot.head, other], f"Merge {name}")
    return (await _move_uncommitted(git, snapshot, other))._replace(merge_head=snapshot.merge_head)


async def create_reset_target(git: Git, head: str, known: Sequence[str]) -> str | None:
    """Return a commit that has the published ancestors of `head` and none of its new work."""
    if not (boundaries := await git.list_boundaries(head, known)):
        return None
    target, *others = (await git("merge-base", "--independent", *boundaries)).split()
    for other in others:
        merged = await git.merge_commits(target, other)
        tree = f"{target}^{{tree}}" if merged.stages else merged.tree
        target = await git.commit_tree(tree, [target, other], "Merge the base branch")
    return target


async def replay_work(
    git: Git, snapshot: Snapshot, target: str, known: Sequence[str], base: str, rewritten: str | None
) -> CheckoutUpdate:
    """Put the work that is not reachable from `known` on top of `target`.

    `rewritten` is a published commit that the agent has replaced: its content is not new work either. Commits of
    `base` that the agent merged stay merged. With a conflict, all the work is left as uncommitted changes.
    """
    boundaries = await git.list_boundaries(snapshot.commit, known) if snapshot.commit else []
    bases = [*boundaries, *filter(None, [rewritten])]
    for commit in boundaries:
        if await git.contains_commit(base, commit) and not await git.contains_commit(target, commit):
            merged = await git.merge_commits(target, commit)
            if not merged.stages:
                target = await git.commit_tree(merged.tree, [target, commit], "Merge the base branch")
    if not snapshot.merge_head and snapshot.head:
        commits = [line.split() for line in await git.list_commits([snapshot.head], known, "--reverse", "--parents")]
        is_linear = not rewritten and len(commits) <= _MAX_REPLAYED_COMMITS and all(len(c) == 2 for c in commits)
        head = await _cherry_pick(git, commits, target) if is_linear else None
        if (head := head or await _squash_commits(git, snapshot.head, target, known, bases)) is not None:
            return await _move_uncommitted(git, snapshot, head)
    return CheckoutUpdate(target, await git.merge_trees(bases, snapshot.tree, target))


async def _cherry_pick(git: Git, commits: Sequence[Sequence[str]], head: str) -> str | None:
    for commit, parent in commits:
        if (merged := await git.merge_trees([parent], commit, head)).stages:
            return None
        if merged.tree != await git.resolve_tree(head):
            head = await _copy_commit(git, commit, [head], tree=merged.tree)
    return head


async def _squash_commits(git: Git, head: str, target: str, known: Sequence[str], bases: Sequence[str]) -> str | None:
    if (merged := await git.merge_trees(bases, head, target)).stages:
        return None
    if merged.tree == await git.resolve_tree(target):
        return target
    options = ("--reverse", "--no-merges", "--no-commit-header", "--format=%B")
    return await git.commit_tree(merged.tree, [target], "\n".join(await git.list_commits([head], known, *options)))


async def _move_uncommitted(git: Git, snapshot: Snapshot, head: str) -> CheckoutUpdate:
    if snapshot.commit == snapshot.head:
        return CheckoutUpdate(head, MergeResult(await git.resolve_tree(head), []))
    return CheckoutUpdate(head, await git.merge_trees([snapshot.head], snapshot.tree, head))


async def neutralize_closing_keywords(git: Git, head: str, known: Sequence[str], references: Sequence[str]) -> str:
    """Return `head`, rewritten so that no commit outside `known` closes another item. The trees are unchanged."""
    lines = await git.list_commits([head], known, "--reverse", "--topo-order", "--parents", "--format=%B%x00")
    copies: dict[str, str] = {}
    for entry in "\n".join(lines).split("\0")[:-1]:
        header, _, message = entry.lstrip("\n").partition("\n")
        _, commit, *parents = header.split()
        if any(parent in copies for parent in parents) or disarm_closing_keywords(message, references) != message:
            new_parents = [copies.get(parent, parent) for parent in parents]
            copies[commit] = await _copy_commit(git, commit, new_parents, references=references)
    return copies.get(head, head)


async def _copy_commit(
    git: Git, commit: str, parents: Sequence[str], tree: str | None = None, references: Sequence[str] | None = None
) -> str:
    """Return an unsigned copy of `commit` with the same author and dates, so that the result is deterministic."""
    header, _, message = os.fsdecode((await git.run("cat-file", "commit", commit)).data).partition("\n\n")
    lines = [f"tree {tree}" if tree else header.partition("\n")[0], *(f"parent {p}" for p in dict.fromkeys(parents))]
    lines += re.findall(r"^(?:author|committer|encoding) .*", header, re.MULTILINE)
    message = message if references is None else disarm_closing_keywords(message, references)
    raw = os.fsencode("\n".join([*lines, "", message]))
    return (await git.run("hash-object", "-t", "commit", "-w", "--stdin", stdin=[raw])).text
