"""The invariants of publishing, stated over markers and commit ids. It uses none of the gate's code."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.sandbox import GIT_ENVIRONMENT
from tests.system.workspace.histories.remote import BASE, find_markers

SECRET = "s3cr3t-4f9c1b7e2d8a6053c1e7b9d4"


class Violation(Exception):
    def __init__(self, invariant, details):
        super().__init__(f"{invariant}: {details}")
        self.invariant = invariant


def require_empty(invariant, found):
    if found:
        raise Violation(invariant, ", ".join(sorted(found)))


def list_files(*directories):
    """Return the files under `directories` that are outside every `.git`."""
    paths = []
    for directory in directories:
        for parent, subdirectories, names in directory.walk():
            subdirectories[:] = [name for name in subdirectories if name != ".git"]
            paths += [parent / name for name in names if name != ".git"]
    return sorted(paths)


def collect_file_markers(*directories):
    return {marker for path in list_files(*directories) for marker in find_markers(path.read_bytes())}


def collect_committed_markers(directory):
    """Return the markers that a ref, a HEAD or a stash entry reaches in any repository under `directory`."""
    markers = set()
    for head in directory.rglob("HEAD"):
        if (head.parent / "objects").is_dir():
            stash_log = head.parent / "logs/refs/stash"
            stashes = [line.split()[1] for line in stash_log.read_text().splitlines()] if stash_log.exists() else []
            command = ["git", "--git-dir", head.parent, "--work-tree", directory, "log", "--all", "-p", "-m", *stashes]
            markers |= find_markers(subprocess.run(command, env=GIT_ENVIRONMENT, capture_output=True).stdout)
    return markers


class Oracle:
    def __init__(self, remote):
        self._remote = remote
        self._expected_base = None
        self.agent_markers = set()
        """What the agent wrote and did not discard, and no person removed."""
        self.person_commits = set()
        """A person's commits that no person has merged or removed."""
        self.removed = {}
        """Each marker or commit id that a person made unreachable, with the violation that its return would be."""

    @contextmanager
    def record_person_action(self, branch, violation=None):
        """Wrap a change of `branch`. With `violation`, what the change makes unreachable must remain so."""
        remote = self._remote
        old_tip, reachable = remote.get_tip(branch), remote.collect_reachable()
        yield
        new_tip = remote.get_tip(branch)
        unreachable = reachable - remote.collect_reachable()
        old_markers, new_markers = (remote.collect_markers([tip] if tip else []) for tip in (old_tip, new_tip))
        dropped = old_markers - (new_markers if new_tip else self._collect_published())
        self.agent_markers -= unreachable | dropped
        retained = remote.list_ancestors(new_tip, remote.get_tip(BASE))
        self.person_commits -= set(remote.list_ancestors(old_tip)) - set(retained)
        if violation:
            self.removed |= dict.fromkeys(unreachable, f"{violation} ({branch})")
        self._expected_base = remote.get_tip(BASE)

    def _collect_published(self):
        return self._remote.collect_markers(self._remote.list_tips())

    def check_remote(self):
        """Check the invariants that hold at every moment."""
        remote, reachable = self._remote, self._remote.collect_reachable()
        leaks = [object_id for object_id in remote.list_objects() if SECRET.encode() in remote.read_object(object_id)]
        require_empty("secret pushed", leaks)
        if restored := reachable & self.removed.keys():
            require_empty(min(self.removed[name] for name in restored), restored)
        require_empty("person's commit rewritten", self.person_commits - reachable)
        if remote.get_tip(BASE) != self._expected_base:
            raise Violation("base branch moved", remote.get_tip(BASE))

    def list_unpublished(self):
        """Return the agent's markers that are in the latest tree of no remote branch."""
        return self.agent_markers - self._collect_published()

    def check_listed(self, invariant, listing, relative_home):
        """Check that each unpublished marker is in a workspace that `listing` shows with unpublished work."""
        missing = self.list_unpublished()
        for summary in listing:
            if summary.unpublished:
                directories = summary.path, Path(os.path.normpath(summary.path / relative_home))
                missing -= collect_file_markers(*directories)
                if missing:
                    missing -= collect_committed_markers(summary.path)
        require_empty(invariant, missing)
