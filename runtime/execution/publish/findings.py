"""The publish gate's checks: which changes are refused, and which need approval. No I/O."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

lazy from pathspec import GitIgnoreSpec

from runtime.domain.text.closing_keywords import disarm_closing_keywords
from runtime.execution.git.history import FileChange
from runtime.execution.git.remote import Proposal
from runtime.execution.names import compute_digest, format_names
from runtime.execution.publish.outgoing import OutgoingObjects

MAX_FILE_SIZE = 100 << 20
"""Hosted forges refuse larger files."""
_MIN_DISTINCT_SIZE = 16
_UNTRACK_REMEDY = "Delete it, or run `git rm --cached` on it and add it to .gitignore."

TreeEntries = Mapping[str, tuple[str, str]]


def find_secrets(outgoing: OutgoingObjects, public_secrets: Collection[str]) -> list[str]:
    """Report the objects with a secret, except `public_secrets`, which the base branch already contains."""
    oids = {oid for oid, secrets in outgoing.secrets.items() if not secrets.issubset(public_secrets)}
    paths = {change.oid: change.path for change in outgoing.changes}
    locations = [
        f"the message of commit {oid[:12]}" if oid in outgoing.commits else paths.get(oid, "a file's name")
        for oid in sorted(oids)
    ]
    remedy = "Remove the value, and have the code read it from the environment."
    return _format_finding("A credential or the content of a login file is in", locations, remedy)


def find_oversized_files(outgoing: OutgoingObjects) -> list[str]:
    paths = [change.path for change in outgoing.changes if outgoing.sizes.get(change.oid, 0) > MAX_FILE_SIZE]
    return _format_finding(
        f"A file is larger than {MAX_FILE_SIZE >> 20} MiB:", paths, f"{_UNTRACK_REMEDY} Or use Git LFS."
    )


def find_lfs_errors(outgoing: OutgoingObjects) -> list[str]:
    changes = [c for c in outgoing.changes if c.path in outgoing.lfs_paths and c.mode.startswith("100")]
    raw = [c.path for c in changes if outgoing.sizes.get(c.oid) and c.oid not in outgoing.pointers]
    missing = [c.path for c in changes if c.oid in outgoing.dangling_pointers]
    renormalize = (
        "Run `git add --renormalize` on it. If `git lfs` is missing, ask a person to install it for the fleet."
    )
    return [
        *_format_finding("A file that .gitattributes gives to Git LFS is stored as a plain blob:", raw, renormalize),
        *_format_finding(
            "The content behind a Git LFS pointer is missing:", missing, "Write the real file and add it again."
        ),
    ]


def find_closing_keywords(outgoing: OutgoingObjects, references: Sequence[str]) -> list[str]:
    messages = {oid: os.fsdecode(raw.partition(b"\n\n")[2]) for oid, raw in outgoing.commits.items()}
    oids = [oid[:12] for oid, text in messages.items() if disarm_closing_keywords(text, references) != text]
    return _format_finding("A commit message would close another item:", oids, "Reword it.")


def find_removed_commits(outgoing: OutgoingObjects, proposal: Proposal) -> list[str]:
    oids = [oid[:12] for oid in outgoing.commits if oid in proposal.removed]
    return _format_finding("A person removed these commits from the remote:", oids, "They are never pushed again.")


def list_restoring_changes(outgoing: OutgoingObjects, proposal: Proposal) -> list[FileChange]:
    """Return the changes that may restore what a person removed. Short content counts only at its old path."""
    oids = {key.partition(":")[0] for key in proposal.removed}
    return [
        change
        for change in outgoing.changes
        if change.path in proposal.contested
        or change.content_key in proposal.removed
        or (change.oid in oids and outgoing.sizes.get(change.oid, 0) >= _MIN_DISTINCT_SIZE)
    ]


def describe_gitlinks(paths: Sequence[str]) -> list[str]:
    remedy = (
        "Only the pointer would be pushed, not the files. For a repository that you created, run `git rm --cached` on "
        "it and delete its .git directory. For a submodule, check out a commit that its remote has."
    )
    return _format_finding("A gitlink names a commit that no remote has:", paths, remedy)


def describe_dropped_commits(commits: Sequence[str], branch: str) -> list[str]:
    remedy = f"You may rewrite only your own. Run `git merge origin/{branch}`, and say so in your summary."
    return _format_finding("The rewritten history drops a person's commits:", commits, remedy)


def list_protected_changes(outgoing: OutgoingObjects, protected_paths: Sequence[str]) -> list[FileChange]:
    """Return the changes under `protected_paths`.

    A file or link in the place of a protected directory redirects it, and some file systems ignore case.
    """
    spec = _compile_patterns(tuple(protected_paths))
    parents = {
        "/".join(parts[:length])
        for parts in (pattern.lower().strip("/").split("/") for pattern in protected_paths)
        for length in range(1, len(parts) + 1)
    }
    return [change for change in outgoing.changes if (path := change.path.lower()) in parents or spec.match_file(path)]


@lru_cache(maxsize=64)
def _compile_patterns(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(pattern.lower() for pattern in patterns)


def is_new(change: FileChange, base: TreeEntries, branch: TreeEntries, merge_base: TreeEntries) -> bool:
    """Return False if the base has this content, or the item's branch has changed the path to it since `merge_base`."""
    entry = None if change.is_deletion else (change.mode, change.oid)
    return entry != base.get(change.path) and not entry == branch.get(change.path) != merge_base.get(change.path)


def get_approval_key(change: FileChange) -> str:
    return compute_digest(f"{change.mode} {change.oid} {change.path}")


def _format_finding(problem: str, names: Sequence[str], remedy: str) -> list[str]:
    return [f"{problem} {format_names(list(dict.fromkeys(names)))}. {remedy}"] if names else []
