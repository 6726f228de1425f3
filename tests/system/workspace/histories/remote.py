"""Reads and writes the loose objects and refs of a bare repository, so that no assertion or person needs a process.

A tree is a dictionary from each top-level name to its mode and object id.
"""

import hashlib
import re
import zlib
from typing import NamedTuple

BASE, BRANCH = "main", "boardmate/item"
FILE_MODE, TREE_MODE, GITLINK_MODE = "100644", "40000", "160000"
PERSON = "Person <person@example.org> 1700000000 +0000"
_CONFIG = "[core]\nbare = true\nrepositoryformatversion = 0\n[receive]\nunpackLimit = 100000\nautogc = false\n"


def find_markers(data):
    """Return the markers in `data`. A marker is the unique content that one action wrote to one file."""
    return {marker.decode() for marker in re.findall(rb"(?:agent|person)-marker-\d+", data)}


class Commit(NamedTuple):
    tree: str
    parents: tuple[str, ...]
    author: str


class BareRepository:
    def __init__(self, path):
        self.path = path
        self._objects = {}
        for name in ("objects/pack", "refs/heads"):
            (path / name).mkdir(parents=True)
        (path / "HEAD").write_text(f"ref: refs/heads/{BASE}\n")
        (path / "config").write_text(_CONFIG)

    def get_tip(self, branch):
        path = self.path / "refs/heads" / branch
        return path.read_text().strip() if path.exists() else None

    def set_tip(self, branch, commit_id):
        """Move `branch` to `commit_id`, or delete it if `commit_id` is None."""
        path = self.path / "refs/heads" / branch
        if commit_id is None:
            path.unlink()
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{commit_id}\n")

    def list_tips(self):
        return [path.read_text().strip() for path in (self.path / "refs").rglob("*") if path.is_file()]

    def list_objects(self):
        """Return the id of every object, reachable or not."""
        assert not any((self.path / "objects/pack").iterdir()), "the remote has a pack, which this reader cannot open"
        return [path.parent.name + path.name for path in self.path.glob("objects/??/*")]

    def read_object(self, object_id):
        if object_id not in self._objects:
            data = zlib.decompress((self.path / "objects" / object_id[:2] / object_id[2:]).read_bytes())
            self._objects[object_id] = data.partition(b"\0")[2]
        return self._objects[object_id]

    def read_commit(self, commit_id):
        headers = self.read_object(commit_id).partition(b"\n\n")[0].decode()
        (tree,), parents, (author,) = (re.findall(f"(?m)^{key} (.*)", headers) for key in ("tree", "parent", "author"))
        return Commit(tree, tuple(parents), author)

    def read_tree(self, tree_id):
        entries = re.findall(rb"(?s)(\d+) ([^\0]+)\0(.{20})", self.read_object(tree_id))
        return {name.decode(): (mode.decode(), object_id.hex()) for mode, name, object_id in entries}

    def read_commit_tree(self, commit_id):
        return self.read_tree(self.read_commit(commit_id).tree) if commit_id else {}

    def _write_object(self, kind, body):
        data = f"{kind} {len(body)}\0".encode() + body
        object_id = hashlib.sha1(data).hexdigest()
        path = self.path / "objects" / object_id[:2] / object_id[2:]
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(zlib.compress(data))
        return object_id

    def write_file(self, text):
        """Store `text` as a blob and return its tree entry."""
        return FILE_MODE, self._write_object("blob", text.encode())

    def write_commit(self, tree, parents, message, author=PERSON):
        names = sorted(tree, key=lambda name: f"{name}/" if tree[name][0] == TREE_MODE else name)
        entries = (f"{tree[name][0]} {name}\0".encode() + bytes.fromhex(tree[name][1]) for name in names)
        lines = [f"tree {self._write_object('tree', b''.join(entries))}", *(f"parent {parent}" for parent in parents)]
        lines += [f"author {author}", f"committer {PERSON}", "", message, ""]
        return self._write_object("commit", "\n".join(lines).encode())

    def list_ancestors(self, *commit_ids):
        """Return `commit_ids` and their ancestors, each before its parents. None is ignored."""
        ordered = {}

        def visit_commit(commit_id):
            if commit_id and commit_id not in ordered:
                for parent in self.read_commit(commit_id).parents:
                    visit_commit(parent)
                ordered[commit_id] = None

        for commit_id in commit_ids:
            visit_commit(commit_id)
        return list(reversed(ordered))

    def find_merge_base(self, first, second):
        common = set(self.list_ancestors(second))
        return next((commit_id for commit_id in self.list_ancestors(first) if commit_id in common), None)

    def collect_markers(self, commit_ids):
        """Return the markers in the trees of `commit_ids`."""
        markers, pending = set(), [self.read_commit(commit_id).tree for commit_id in commit_ids]
        while pending:
            for mode, object_id in self.read_tree(pending.pop()).values():
                if mode == TREE_MODE:
                    pending.append(object_id)
                elif mode != GITLINK_MODE:
                    markers |= find_markers(self.read_object(object_id))
        return markers

    def collect_reachable(self):
        """Return the id of every reachable commit, and every marker in those commits."""
        commit_ids = self.list_ancestors(*self.list_tips())
        return {*commit_ids, *self.collect_markers(commit_ids)}
