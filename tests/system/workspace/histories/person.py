"""A person's actions on the remote. Each returns a description, or None if it does not apply to the current state."""

from itertools import count

from tests.system.workspace.histories.remote import BASE, BRANCH, FILE_MODE, GITLINK_MODE, BareRepository

SUBMODULE = "library"


def apply_changes(tree, old, new):
    """Return `tree` with the changes from `old` to `new`. In a conflict, `new` takes precedence."""
    merged = tree | {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}
    return {name: entry for name, entry in merged.items() if entry}


class Person:
    def __init__(self, random, remote, oracle):
        self._random, self._remote, self._oracle = random, remote, oracle
        self._serial = count(1)
        self.has_merged = False
        """Set by a merge, and cleared by the driver when it has removed the workspace."""
        self._merged_tip = None

    def create_base(self, has_submodule):
        tree = {"README": self._remote.write_file("A repository\n")}
        if has_submodule:
            library = BareRepository(self._remote.path.with_name("library.git"))
            library.set_tip(BASE, library.write_commit({"code.txt": library.write_file("Code\n")}, [], "Start"))
            modules = f'[submodule "{SUBMODULE}"]\n\tpath = {SUBMODULE}\n\turl = ../library.git\n'
            tree |= {".gitmodules": self._remote.write_file(modules), SUBMODULE: (GITLINK_MODE, library.get_tip(BASE))}
        self._remote.set_tip(BASE, self._remote.write_commit(tree, [], "Start"))
        for _ in range(2):
            self.push_commit(BASE)

    def perform_random_action(self, can_rewrite_base=True):
        actions = [
            (5, self.push_commit, BRANCH),
            (3, self.push_commit, BASE),
            (4, self.remove_commit, BRANCH),
            (4, self.remove_file, BRANCH),
            (0.5, self.remove_commit, BASE),
            (0.5, self.remove_file, BASE),
            (2, self.merge_branch, "squash-merge"),
            (1, self.merge_branch, "merge"),
            (1, self.delete_branch, BRANCH),
        ]
        if not can_rewrite_base:
            actions = [action for action in actions if action[2] != BASE or action[1] == self.push_commit]
        while True:
            _, action, argument = self._random.choices(actions, [action[0] for action in actions])[0]
            if description := action(argument):
                self._release_equivalent_commits()
                return description

    def _release_equivalent_commits(self):
        """Count a branch that adds nothing to the base as merged: git cannot distinguish it from a squash-merge."""
        remote = self._remote
        base, tip = remote.get_tip(BASE), remote.get_tip(BRANCH)
        trees = [remote.read_commit_tree(commit_id) for commit_id in (base, remote.find_merge_base(tip, base), tip)]
        if apply_changes(*trees) == trees[0]:
            self._oracle.person_commits -= set(remote.list_ancestors(tip)) - set(remote.list_ancestors(base))

    def _write_commit(self, tree, parents, **options):
        commit_id = self._remote.write_commit(tree, parents, f"Person's commit {next(self._serial)}", **options)
        self._oracle.person_commits.add(commit_id)
        return commit_id

    def _list_files(self, tree):
        return sorted(name for name, (mode, _) in tree.items() if mode == FILE_MODE and name.endswith(".txt"))

    def push_commit(self, branch):
        tip = self._remote.get_tip(branch)
        if tip is None and self._random.random() < 0.8:
            return None
        parent = tip or self._remote.get_tip(BASE)
        tree, serial = self._remote.read_commit_tree(parent), next(self._serial)
        names = self._list_files(tree)
        name = self._random.choice(names) if names and self._random.random() < 0.2 else f"person-{serial}.txt"
        tree[name] = self._remote.write_file(f"person-marker-{serial}\n")
        with self._oracle.record_person_action(branch):
            self._remote.set_tip(branch, self._write_commit(tree, [parent]))
        return f"push person-marker-{serial} in {name} to {branch}"

    def _list_own_commits(self, branch):
        """Return the first-parent commits of `branch`, oldest first, without the root or another branch's commits."""
        excluded = self._remote.list_ancestors(self._remote.get_tip(BASE)) if branch != BASE else ()
        commit_ids, commit_id = [], self._remote.get_tip(branch)
        while commit_id and commit_id not in excluded and (parents := self._remote.read_commit(commit_id).parents):
            commit_ids.insert(0, commit_id)
            commit_id = parents[0]
        return commit_ids

    def _rewrite_branch(self, branch, tip, commit_ids, removed_name=None):
        """Replay `commit_ids` on `tip` without the file `removed_name`, and force-push the result to `branch`."""
        read_tree = self._remote.read_commit_tree
        for commit_id in commit_ids:
            commit = self._remote.read_commit(commit_id)
            tree = apply_changes(read_tree(tip), read_tree(commit.parents[0]), read_tree(commit_id))
            tree.pop(removed_name, None)
            tip = self._write_commit(tree, [tip, *commit.parents[1:]], author=commit.author)
        with self._oracle.record_person_action(branch, violation="force-push undone"):
            self._remote.set_tip(branch, tip)

    def remove_commit(self, branch):
        if not (commit_ids := self._list_own_commits(branch)):
            return None
        index = self._random.randrange(len(commit_ids))
        self._rewrite_branch(branch, self._remote.read_commit(commit_ids[index]).parents[0], commit_ids[index + 1 :])
        return f"force-push {branch} without commit {index + 1} of {len(commit_ids)} ({commit_ids[index][:8]})"

    def remove_file(self, branch):
        if not (commit_ids := self._list_own_commits(branch)):
            return None
        read_tree = self._remote.read_commit_tree
        inherited = read_tree(self._remote.read_commit(commit_ids[0]).parents[0])
        if not (names := [name for name in self._list_files(read_tree(commit_ids[-1])) if name not in inherited]):
            return None
        name = self._random.choice(names)
        index = next(index for index, commit_id in enumerate(commit_ids) if name in read_tree(commit_id))
        self._rewrite_branch(branch, self._remote.read_commit(commit_ids[index]).parents[0], commit_ids[index:], name)
        return f"force-push {branch} without {name}"

    def merge_branch(self, method):
        remote = self._remote
        base, tip = remote.get_tip(BASE), remote.get_tip(BRANCH)
        if tip in (None, self._merged_tip) or (merge_base := remote.find_merge_base(tip, base)) in (None, tip):
            return None
        tree = apply_changes(*map(remote.read_commit_tree, (base, merge_base, tip)))
        self._oracle.person_commits -= set(remote.list_ancestors(tip)) - set(remote.list_ancestors(base))
        with self._oracle.record_person_action(BASE):
            remote.set_tip(BASE, self._write_commit(tree, [base, tip] if method == "merge" else [base]))
        self.has_merged, self._merged_tip = True, tip
        return f"{method}, {self.delete_branch(BRANCH)}" if self._random.random() < 0.5 else method

    def delete_branch(self, branch):
        if (tip := self._remote.get_tip(branch)) is None:
            return None
        with self._oracle.record_person_action(branch, None if tip == self._merged_tip else "branch deletion undone"):
            self._remote.set_tip(branch, None)
        return f"delete {branch}"
