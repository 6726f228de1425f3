"""Drivers that act on each kind of tracker as a trusted user. The fakes define their own; the rest are here."""

import re
from contextlib import contextmanager
from importlib import import_module

import yaml

from runtime.domain.model.labels import Labels
from runtime.testing.memory import BOARDS
from tests.support import backlog
from tests.support.fakes import jira
from tests.support.fakes.chat.harness import open_chat_harness
from tests.support.fleets import build_tracker_table

ISSUE_TRACKERS = ("forgejo", "github", "gitlab", "linear", "jira", "jira-mcp", "local", "memory")
CHATS = ("slack", "discord")
JIRA_DATA_CENTER = "jira-data-center"
"""Not a kind: `jira` detects it."""
LABELS = Labels()


class LabelDriver:
    """Implements the scenario's actions with a subclass's methods for creating, closing and labelling items."""

    violations = ()

    def offer_item(self, title):
        return self.create_item(title, LABELS.ready)

    def hold_item(self, identifier):
        self.add_label(identifier, LABELS.hold)

    def release_item(self, identifier):
        self.remove_label(identifier, LABELS.hold)

    def post_blocker(self):
        return self.create_item("[OPS] Announce: CI is down", LABELS.tracking, LABELS.ci_blocker)

    def close_blocker(self, identifier):
        self.close_item(identifier)

    def is_parked(self, identifier):
        return LABELS.needs_input in self.get_labels(identifier)


class GiteaDriver(LabelDriver):
    def __init__(self, repo, proxy):
        self.tracker, self.requests, self._repo = build_tracker_table(repo, endpoint=proxy.url), proxy.requests, repo
        self.close_item, self.add_label, self.remove_label, self.get_labels = (
            repo.close_issue,
            repo.add_labels,
            repo.remove_label,
            repo.get_labels,
        )
        self.add_comment, self.is_done, self.list_comments = repo.add_comment, repo.is_closed, repo.list_comments

    def create_item(self, title, *labels):
        return str(self._repo.create_issue(title, labels))


class MemoryDriver(LabelDriver):
    def __init__(self, name):
        self.tracker, self._board = {"kind": "memory", "board": name, "reviewer": "reviewer"}, BOARDS[name]
        board = self._board
        self.close_item, self.add_label, self.remove_label, self.add_comment = (
            board.close,
            board.label,
            board.unlabel,
            board.say,
        )

    @property
    def requests(self):
        return list(self._board.requests.elements())

    def create_item(self, title, *labels):
        return self._board.create(title, labels=labels).id

    def get_labels(self, identifier):
        return self._board.item(identifier).labels

    def is_done(self, identifier):
        return not self._board.item(identifier).open

    def list_comments(self, identifier):
        return [comment.body for comment in self._board.comments(identifier)]


class LocalDriver(LabelDriver):
    """Edits the files directly. The scenario edits a file only while the fleet has no write pending for it."""

    requests = ()

    def __init__(self, directory):
        self.tracker, self._directory = {"kind": "local", "path": str(directory)}, directory

    def _get_path(self, identifier):
        return self._directory / f"{identifier}.md"

    def _read_file(self, identifier):
        return self._get_path(identifier).read_text()

    def _write_file(self, identifier, text):
        (temporary_path := self._directory / ".draft").write_text(text)
        temporary_path.replace(self._get_path(identifier))

    def _set_field(self, identifier, key, value):
        self._write_file(
            identifier, re.sub(rf"(?m)^{key}:.*(\n  - .*)*", f"{key}: {value}", self._read_file(identifier), count=1)
        )

    def create_item(self, title, *labels):
        identifier = f"BOARD-{len(list(self._directory.glob('*.md'))) + 10}"
        self._write_file(identifier, f"---\nstatus: Todo\nlabels: [{', '.join(labels)}]\n---\n# {title}\n")
        return identifier

    def close_item(self, identifier):
        self._set_field(identifier, "status", "Done")

    def get_labels(self, identifier):
        return re.search(r"(?m)^labels: \[(.*)\]", self._read_file(identifier))[1].split(", ")

    def add_label(self, identifier, name):
        self._set_field(identifier, "labels", f"[{', '.join([*self.get_labels(identifier), name])}]")

    def remove_label(self, identifier, name):
        self._set_field(identifier, "labels", f"[{', '.join(x for x in self.get_labels(identifier) if x != name)}]")

    def add_comment(self, identifier, text):
        self._write_file(identifier, f"{self._read_file(identifier)}\n{text}\n")

    def is_done(self, identifier):
        return "\nstatus: Done\n" in self._read_file(identifier)

    def list_comments(self, identifier):
        return self._read_file(identifier).split("<!-- comment ")[1:]


class BacklogDriver(LocalDriver):
    """A local board in the format of Backlog.md."""

    def __init__(self, directory):
        super().__init__(directory)
        (directory / "tasks").mkdir(parents=True)
        (directory / "config.yml").write_text(backlog.CONFIG)

    def _get_path(self, identifier):
        stem = f"tasks/{identifier.lower()}"
        return next(self._directory.glob(f"{stem} - *"), self._directory / f"{stem} - Task.md")

    def create_item(self, title, *labels):
        number = len(list(self._directory.glob("tasks/*.md"))) + 10
        self._write_file(f"TASK-{number}", backlog.format_task(number, title=repr(title), labels=list(labels)))
        return f"TASK-{number}"

    def get_labels(self, identifier):
        return yaml.safe_load(self._read_file(identifier).split("---\n")[1])["labels"]

    def list_comments(self, identifier):
        return self._read_file(identifier).split("author: boardmate\n")[1:]


@contextmanager
def open_tracker_driver(kind, request):
    get_fixture = request.getfixturevalue
    if kind == "forgejo":
        yield GiteaDriver(get_fixture("repo"), get_fixture("proxy"))
    elif kind == "local":
        yield LocalDriver(get_fixture("tmp_path") / "board")
    elif kind == "backlog-md":
        yield BacklogDriver(get_fixture("tmp_path") / "backlog")
    elif kind == "memory":
        yield MemoryDriver(request.node.nodeid)
    elif kind == JIRA_DATA_CENTER:
        with jira.open_data_center_driver() as driver:
            yield driver
    elif kind in CHATS:
        with open_chat_harness(kind, get_fixture("monkeypatch")) as chat:
            yield chat.driver
    else:
        with (
            jira.open_driver(mcp=True)
            if kind == "jira-mcp"
            else import_module(f"tests.support.fakes.{kind}").open_driver() as driver
        ):
            yield driver
