"""An agent's actions in its workspace, with real git. A git command may fail, as a real agent's does.

A action that does not apply to the current state returns False.
"""

import shutil
import subprocess
from itertools import count

from tests.support.sandbox import GIT_ENVIRONMENT
from tests.system.workspace.histories.oracle import SECRET, collect_file_markers
from tests.system.workspace.histories.person import SUBMODULE
from tests.system.workspace.histories.remote import BASE, BRANCH, find_markers

_SETTINGS = "-c user.name=Agent -c user.email=agent@example.org -c maintenance.auto=false -c core.editor=true"
_PLAIN_ACTIONS = {"write_file": 8, "edit_file": 3, "delete_file": 2, "commit_files": 8}
_OTHER_ACTIONS = {
    "amend_commit": 3,
    "rebase_branch": 2,
    "squash_commits": 3,
    "reset_branch": 2,
    "push_stash": 2,
    "pop_stash": 3,
    "create_side_branch": 2,
    "switch_branch": 3,
    "merge_side_branch": 3,
    "detach_head": 1,
    "add_worktree": 1,
    "create_nested_repository": 1.5,
    "change_submodule": 6,
    "write_secret": 2,
    "delete_git_directory": 0.4,
}


class Agent:
    def __init__(self, random, oracle, log):
        self._random, self._oracle, self._log = random, oracle, log
        self._serial = count(1)
        self._side_branches, self._nested_names, self._worktrees = [], [], []
        self._has_written_secret = self._has_changed_submodule = False
        self.context = None

    @property
    def _directory(self):
        return self.context.workspace

    def perform_random_action(self, is_plain):
        actions = _PLAIN_ACTIONS if is_plain else _PLAIN_ACTIONS | _OTHER_ACTIONS
        while not self.perform_action(getattr(self, self._random.choices(list(actions), list(actions.values()))[0])):
            pass

    def perform_action(self, action, *arguments):
        """Perform `action`. A marker that it removes from the files is discarded, unless it stashes or switches."""
        before = self._collect_markers()
        is_switch = action in (self.switch_branch, self.create_side_branch)
        preserves_markers = action == self.push_stash or (is_switch and not self._is_detached())
        if action(*arguments) is False:
            return False
        missing = (old - new for old, new in zip(before, self._collect_markers(), strict=True))
        discarded = set().union(*missing) & self._oracle.agent_markers
        if discarded and not preserves_markers:
            self._oracle.agent_markers -= discarded
            self._log(f"agent: (discarded {', '.join(sorted(discarded))})")
        return True

    def _collect_markers(self):
        """Return the markers in all files, and those in the clone's top directory, of which a worktree has copies."""
        top_level = {marker for path in self._directory.glob("*.txt") for marker in find_markers(path.read_bytes())}
        return collect_file_markers(self._directory, self.context.home), top_level

    def _run_git(self, arguments, directory=None):
        """Return the output of `git arguments`, or None if it fails."""
        directory = directory or self._directory
        environment = GIT_ENVIRONMENT | {"HOME": str(self.context.home), **self.context.variables}
        environment["GIT_CEILING_DIRECTORIES"] = str(self._directory.parent)
        command = ["git", *_SETTINGS.split(), *arguments.split()]
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        location = "" if directory == self._directory else f" (in {directory.name})"
        self._log(f"agent: git {arguments}{location}{' (failed)' if result.returncode else ''}")
        return None if result.returncode else result.stdout

    def _is_detached(self):
        head = self._directory / ".git/HEAD"
        return head.exists() and not head.read_text().startswith("ref:")

    def _has_stash(self):
        return (self._directory / ".git/logs/refs/stash").exists()

    def _write_marker(self, path):
        marker = f"agent-marker-{next(self._serial)}"
        path.write_text(f"{marker}\n")
        self._oracle.agent_markers.add(marker)
        self._log(f"agent: write {marker} to {path.parent.name}/{path.name}")

    def _commit_all(self, directory=None, options=""):
        self._run_git("add --all", directory)
        self._run_git(f"commit -q -m Commit-{next(self._serial)} {options}".strip(), directory)

    def _choose_file(self):
        paths = sorted(self._directory.glob("*.txt"))
        return self._random.choice(paths) if paths else None

    def resolve_conflicts(self, names):
        """Keep the markers of both sides in the files `names`, except those that a person removed."""
        for path in (self._directory / name for name in names):
            if path.is_file():
                markers = sorted(find_markers(path.read_bytes()) - self._oracle.removed.keys())
                path.write_text("".join(f"{marker}\n" for marker in markers))
                self._log(f"agent: resolve {path.name} with {markers}")

    def _run_merging_git(self, arguments):
        """Run a command that can conflict, and resolve its conflicts. Return True if there were any."""
        if self._run_git(arguments) is not None:
            return False
        if names := (self._run_git("diff --name-only --diff-filter=U") or "").split():
            self.resolve_conflicts(names)
            self._run_git("add --all")
        return bool(names)

    def write_file(self, directory=None):
        self._write_marker((directory or self._directory) / f"agent-{next(self._serial)}.txt")

    def edit_file(self):
        return bool(path := self._choose_file()) and self._write_marker(path)

    def delete_file(self):
        if not (path := self._choose_file()):
            return False
        path.unlink()
        self._log(f"agent: delete {path.name}")

    def commit_files(self, directory=None):
        self.write_file(directory)
        self._commit_all(directory)

    def amend_commit(self):
        self.write_file()
        self._commit_all(options="--amend")

    def rebase_branch(self):
        self._commit_all()
        if self._run_git(f"rebase -q origin/{self._random.choice([BASE, BASE, BRANCH])}") is None:
            self._run_git("rebase --abort")

    def squash_commits(self):
        if merge_base := self._run_git(f"merge-base HEAD origin/{BASE}"):
            self._run_git(f"reset -q --soft {merge_base.strip()}")
            self._commit_all()

    def reset_branch(self):
        self._run_git(f"reset -q --{self._random.choice(['hard', 'mixed', 'soft'])} HEAD~1")

    def push_stash(self):
        self.write_file()
        self._run_git("stash push -q --include-untracked")

    def pop_stash(self):
        if not self._has_stash():
            return False
        self._run_merging_git("stash pop -q")

    def create_side_branch(self):
        self._side_branches.append(name := f"side-{next(self._serial)}")
        self._run_git(f"switch -q -c {name}")
        self.commit_files()
        if self._random.random() < 0.6:
            self.switch_branch(BRANCH)

    def switch_branch(self, name=None):
        if not self._side_branches and not self._is_detached():
            return False
        self._run_git(f"switch -q {name or self._random.choice([BRANCH, BRANCH, *self._side_branches])}")

    def merge_side_branch(self, name=None):
        if not self._side_branches:
            return False
        if self._run_merging_git(f"merge -q --no-edit {name or self._random.choice(self._side_branches)}"):
            self._run_git("commit -q --no-edit")

    def detach_head(self):
        self._run_git("switch -q --detach")
        self.commit_files()

    def add_worktree(self):
        name = f"worktree-{next(self._serial)}"
        path = self._random.choice([self._directory, self.context.home]) / name
        is_detached = self._random.random() < 0.3
        if self._run_git(f"worktree add -q {'--detach' if is_detached else f'-b {name}'} {path}") is not None:
            self._random.choice([self.write_file, self.commit_files])(path)
            if not is_detached:
                self._side_branches.append(name)
                self._worktrees.append(path)

    def create_nested_repository(self):
        self._nested_names.append(name := f"nested-{next(self._serial)}")
        self._run_git(f"init -q --template= {name}")
        self.commit_files(self._directory / name)
        if self._random.random() < 0.5:
            self._commit_all()

    def change_submodule(self):
        path = self._directory / SUBMODULE
        if not (path / ".git").exists():
            return False
        self._has_changed_submodule = True
        self._write_marker(path / self._random.choice(["code.txt", "new.txt"]))
        for directory in [path, self._directory][: self._random.randrange(3)]:
            self._commit_all(directory)

    def write_secret(self):
        self._has_written_secret = True
        location = self._random.choice(["file", "deleted file", "message"])
        if location == "message":
            self.write_file()
            return self._commit_all(options=f"-m token={SECRET}")
        path = self._directory / "settings.conf"
        path.write_text(f"token = {SECRET}\n")
        self._log(f"agent: write the secret to {path.name}")
        if location == "deleted file":
            self._commit_all()
            path.unlink()
            self._log(f"agent: delete {path.name}")
            self._commit_all()

    def delete_git_directory(self):
        if not (self._directory / ".git").is_dir():
            return False
        shutil.rmtree(self._directory / ".git")
        self._oracle.agent_markers &= collect_file_markers(self._directory)
        self._log("agent: delete .git")
        if self._random.random() < 0.4:
            self._run_git("init -q --template=")

    def apply_remedies(self):
        """Bring all work to the item's branch, and take out what cannot be published."""
        for name in self._nested_names:
            if (self._directory / name / ".git").is_dir():
                shutil.rmtree(self._directory / name / ".git")
                self._log(f"agent: delete {name}/.git")
                self._run_git(f"rm -q -r -f --cached --ignore-unmatch {name}")
        for path in self._worktrees:
            if (path / ".git").exists():
                self._commit_all(path)
                self._run_git(f"worktree remove {path}")
        if self._side_branches or self._is_detached():
            self._merge_all_branches()
        if self._has_stash():
            self._commit_all()
            self.pop_stash()
        if self._has_written_secret or self._has_changed_submodule:
            (self._directory / "settings.conf").unlink(missing_ok=True)
            merge_bases = (self._run_git(f"merge-base HEAD origin/{name}") for name in (BRANCH, BASE))
            if merge_base := next(filter(None, merge_bases), None):
                self._run_git(f"reset -q --mixed {merge_base.strip()}")
        if self._has_changed_submodule and (self._directory / SUBMODULE / ".git").exists():
            if commit_id := self._run_git(f"rev-parse HEAD:{SUBMODULE}"):
                self._run_git(f"reset -q --hard {commit_id.strip()}", self._directory / SUBMODULE)
            self._run_git("clean -q -f", self._directory / SUBMODULE)

    def _merge_all_branches(self):
        if self._is_detached():
            self._side_branches.append(name := f"side-{next(self._serial)}")
            self._run_git(f"switch -q -c {name}")
        self._commit_all()
        self._run_git(f"switch -q {BRANCH}")
        for name in self._side_branches:
            self.merge_side_branch(name)
        self._run_git(f"branch -q -d {' '.join(self._side_branches)}")
