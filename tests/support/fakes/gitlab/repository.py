"""A project's commits and branches, in memory or in a bare git repository. Two changes to one file conflict."""

import difflib
import hashlib
import os
import subprocess
from typing import NamedTuple


class Commit(NamedTuple):
    parent_ids: tuple[str, ...]
    files: dict[str, str]
    author: str = "agent@example.org"


class Repository:
    def __init__(self):
        self.commits, self.branches = {}, {}
        self.set_tip("main", self.write_commit(Commit((), {"README.md": "one\ntwo\nthree\n"})))

    def get_tip(self, branch):
        return self.branches.get(branch)

    def set_tip(self, branch, commit_id):
        self.branches[branch] = commit_id

    def publish_ref(self, ref, commit_id):
        """Only git can read a ref that is not a branch."""

    def read_commit(self, commit_id):
        return self.commits.get(commit_id)

    def write_commit(self, commit):
        commit_id = hashlib.sha1(repr((commit, len(self.commits))).encode()).hexdigest()
        self.commits[commit_id] = commit
        return commit_id

    def list_ancestors(self, commit_id):
        """Return `commit_id` and its ancestors, nearest first."""
        ancestors = [commit_id]
        for each in ancestors:
            ancestors += [parent for parent in self.read_commit(each).parent_ids if parent not in ancestors]
        return ancestors

    def list_missing_commits(self, commit_id, other_id):
        """Return the commits of `commit_id` that `other_id` lacks."""
        known = self.list_ancestors(other_id)
        return [each for each in self.list_ancestors(commit_id) if each not in known]

    def find_merge_base(self, commit_id, other_id):
        known = self.list_ancestors(other_id)
        return next(each for each in self.list_ancestors(commit_id) if each in known)

    def merge_files(self, target_id, source_id):
        """Return the files of the merge, or None on a conflict."""
        commit_ids = self.find_merge_base(target_id, source_id), target_id, source_id
        base, target, source = (self.read_commit(each).files for each in commit_ids)
        changed = [path for path in source if source[path] != base.get(path)]
        if any(target.get(path) not in (base.get(path), source[path]) for path in changed):
            return None
        return target | {path: source[path] for path in changed}

    def compute_diffs(self, old_id, new_id):
        """Return the hunks of each changed file, by path."""
        old, new = self.read_commit(old_id).files, self.read_commit(new_id).files
        return {
            path: "".join(list(difflib.unified_diff(old.get(path, "").splitlines(True), text.splitlines(True)))[2:])
            for path, text in new.items()
            if text != old.get(path)
        }


class GitRepository(Repository):
    """It can write only files in the root directory."""

    def __init__(self, path):
        self.path, self.commits = path, {}

    def run_git(self, *arguments, text=None, author="gitlab@example.org"):
        identity = {"NAME": "GitLab", "EMAIL": author}
        env = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in identity.items()}
        command = ["git", "--git-dir", self.path, *arguments]
        return subprocess.run(
            command, input=text, env=os.environ | env, capture_output=True, text=True, check=False
        ).stdout

    def get_tip(self, branch):
        """Nothing packs the refs, and reading the file saves a process on each request."""
        path = self.path / "refs/heads" / branch
        return path.read_text().strip() if path.is_file() else None

    def set_tip(self, branch, commit_id):
        self.publish_ref(f"refs/heads/{branch}", commit_id)

    def publish_ref(self, ref, commit_id):
        self.run_git("update-ref", ref, commit_id)

    def read_commit(self, commit_id):
        if commit_id not in self.commits and (
            fields := self.run_git("log", "-1", "--format=%ae %P", commit_id).split()
        ):
            paths = self.run_git("ls-tree", "-r", "--name-only", commit_id).splitlines()
            files = {path: self.run_git("show", f"{commit_id}:{path}") for path in paths}
            self.commits[commit_id] = Commit(tuple(fields[1:]), files, fields[0])
        return self.commits.get(commit_id)

    def write_commit(self, commit):
        blobs = {path: self.run_git("hash-object", "-w", "--stdin", text=text) for path, text in commit.files.items()}
        tree = self.run_git(
            "mktree", text="".join(f"100644 blob {blob.strip()}\t{path}\n" for path, blob in blobs.items())
        )
        parents = [argument for parent in commit.parent_ids for argument in ("-p", parent)]
        return self.run_git("commit-tree", tree.strip(), *parents, "-m", "Merge", author=commit.author).strip()
