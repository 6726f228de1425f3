"""Translates between task files and items."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Raw

from adapters.trackers.local import fields
from adapters.trackers.local.backlog import comments, sections
from adapters.trackers.local.backlog.project import Config
from adapters.trackers.local.backlog.task import Task, format_date, parse_task, replace_body, replace_comments, set_list
from adapters.trackers.local.backlog.workflow import ARCHIVED, Workflow
from adapters.trackers.local.comments import ACCOUNT, normalize_text
from adapters.trackers.local.document import collapse_whitespace, edit_front_matter
from adapters.trackers.local.file_format import find_claimed_uid
from adapters.trackers.local.front_matter import MalformedFile, format_scalar, set_value
from runtime.api import Blocker, Change, Draft, Item, Rejected, Thread, normalize_name
from runtime.domain.rules.item_identity import make_fingerprints

Location = Literal["tasks", "completed", "archive", "status"]
STATUS_PREFIX = "STATUS_"
"""Begins the id of a status issue. Backlog.md's own prefixes end with a hyphen, so no task can have such an id."""
NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9}){0,9}"


class TaskFormat:
    parse_document = staticmethod(parse_task)

    def __init__(self, prefix: str) -> None:
        """`prefix` is in upper case, and ends with the hyphen."""
        self._prefix = prefix
        self._id_pattern = re.compile(rf"#?({re.escape(prefix)}|{STATUS_PREFIX})?({NUMBER})", re.I)
        self.set_config(Config())

    def set_config(self, config: Config) -> None:
        self.config, self.workflow = config, Workflow(config)

    def normalize_id(self, text: str) -> str | None:
        """Return the id `text` in upper case, with its prefix and no zero padding. Return None if it is not an id."""
        if (match := self._id_pattern.fullmatch(text)) is None:
            return None
        return (match[1] or self._prefix).upper() + ".".join(str(int(part)) for part in match[2].split("."))

    def find_state(self, name: str) -> str:
        return self.workflow.get_status(name)

    def validate_fields(self, task: Task) -> None:
        if not task.front_matter.get_text("id"):
            raise MalformedFile("has no `id` in its front matter")

    def seal_comments(self, task: Task, time: float) -> Task:
        """Return `task`. Typed text is a block already, and is delimited when the comments are next written."""
        return task

    def add_comment(self, task: Task, body: str, now: float) -> str:
        blocks = [*task.blocks, comments.build_new_block(task.blocks, body, now)]
        return replace_comments(task, blocks, is_spaced=bool(self.config.backlog_data_version))

    def replace_comment(self, task: Task, comment_id: str, body: str | None, now: float) -> str:
        if comment_id not in (ids := comments.list_comment_ids(task.blocks)):
            return task.text
        blocks, index = list(task.blocks), ids.index(comment_id)
        blocks[index : index + 1] = [] if body is None else [comments.build_edited_block(blocks[index], body, now)]
        return replace_comments(task, blocks)

    def apply_change(self, task: Task, change: Change, item_id: str) -> str:
        if change.body is not None and normalize_text(change.body) != task.body:
            task = parse_task(replace_body(task, change.body))
        front_matter = task.front_matter
        values: dict[str, str] = {}
        if change.title is not None and collapse_whitespace(change.title) != self._read_title(task):
            values["title"] = collapse_whitespace(change.title)
        old_status = self._read_status(task)
        status = self.workflow.select_status(old_status, change)
        if status == ARCHIVED and not item_id.startswith(STATUS_PREFIX) and status not in self.config.statuses:
            # The file's location records this. With a final status, an archived task would count as completed.
            status = self.workflow.default_status if self.workflow.get_type(old_status) == "completed" else old_status
        if status != old_status:
            values["status"] = status
        lists = {"labels": _change_labels(front_matter.get_entries("labels"), change)}
        if change.assignees is not None and change.assignees != fields.read_assignees(front_matter):
            lists["assignee"] = [f"@{name.removeprefix('@')}" for name in change.assignees]

        def edit_source(source: str, eol: str) -> str:
            for key, value in values.items():
                source = set_value(source, key, format_scalar(value), eol)
            if "assignee" in lists:
                source = set_list(source, "assignee", [], eol)
            for key, entries in lists.items():
                source = set_list(source, key, entries, eol)
            return source

        return edit_front_matter(task, edit_source)

    def add_blocker(self, task: Task, blocker: Item) -> str:
        _reject_status_issue(blocker.id)
        entries = task.front_matter.get_entries("dependencies")
        if blocker.id in map(self.normalize_id, entries):
            return task.text
        entries.append(blocker.identifier)
        return edit_front_matter(task, lambda source, eol: set_list(source, "dependencies", entries, eol))

    def remove_blocker(self, task: Task, blocker_id: str) -> str:
        entries = task.front_matter.get_entries("dependencies")
        kept = [entry for entry in entries if self._get_blocker_id(entry) != blocker_id]
        if kept == entries:
            return task.text
        return edit_front_matter(task, lambda source, eol: set_list(source, "dependencies", kept, eol))

    def _get_blocker_id(self, entry: str) -> str:
        return self.normalize_id(entry) or entry.upper()

    def set_parent(self, task: Task, parent: Item) -> str:
        """Raise `Rejected` if `task` has another parent."""
        _reject_status_issue(parent.id)
        if old_parent := task.front_matter.get_text("parent_task_id"):
            if self.normalize_id(old_parent) != parent.id:
                raise Rejected(f"{task.front_matter.get_text('id')} is already a subtask of {old_parent}.")
            return task.text
        value = format_scalar(parent.identifier)
        return edit_front_matter(task, lambda source, eol: set_value(source, "parent_task_id", value, eol))

    def set_updated_date(self, text: str, now: float) -> str:
        date = format_date(now, has_seconds=bool(self.config.backlog_data_version))
        return edit_front_matter(parse_task(text), lambda source, eol: set_value(source, "updated_date", date, eol))

    def format_new_task(self, draft: Draft, task_id: str, now: float) -> str:
        has_seconds = bool(self.config.backlog_data_version) or task_id.startswith(STATUS_PREFIX)
        source = (
            f"id: {task_id}\ntitle: {format_scalar(collapse_whitespace(draft.title))}\n"
            f"status: {format_scalar(self.workflow.default_status)}\nassignee: []\n"
            f"created_date: {format_date(now, has_seconds=has_seconds)}\nlabels: []\ndependencies: []\n"
        )
        description = sections.format_section(
            "## Description", sections.DESCRIPTION, sections.escape_markers(draft.body)
        )
        change = Change(add_labels=draft.labels, assignees=draft.assignees)
        return self.apply_change(parse_task(f"---\n{source}---\n\n{description}\n"), change, task_id)

    def build_thread(self, text: str, item_id: str, location: Location, url: str, mtime: float) -> Thread:
        """Raise `MalformedFile` if `text` is not a valid task with the id `item_id`."""
        task = parse_task(text)
        self.validate_fields(task)
        front_matter = task.front_matter
        if self.normalize_id(written_id := front_matter.get_text("id")) != item_id:
            raise MalformedFile(f"has the id {written_id!r:.60}, but its name says {item_id}; make them agree")
        status = self._read_status(task)
        if location in ("completed", "archive") and self.workflow.get_type(status) not in ("completed", "canceled"):
            status = self.workflow.final_status if location == "completed" else ARCHIVED
        item_comments = comments.build_comments(task.blocks, item_id, url, mtime)
        created_at = comments.parse_time(front_matter.get_text("created_date"))
        if created_at is None:
            created_at = min(mtime, item_comments[0].created_at) if item_comments else mtime
        blocker_ids = map(self._get_blocker_id, front_matter.get_entries("dependencies"))
        item = Item(
            id=item_id,
            identifier=written_id.upper() if written_id[0].isalpha() else item_id,
            uid=find_claimed_uid(item_comments),
            fingerprints=make_fingerprints(each.created_at for each in item_comments if not each.id.startswith("p")),
            title=self._read_title(task) or item_id,
            body=task.body,
            state=status,
            state_type=self.workflow.get_type(status),
            labels=tuple(front_matter.get_entries("labels")),
            assignees=fields.read_assignees(front_matter),
            author=ACCOUNT,
            author_can_write=True,
            priority=self.workflow.get_priority(", ".join(front_matter.get_entries("priority"))),
            sort_order=_parse_ordinal(front_matter.get_text("ordinal")),
            blocked_by=tuple(map(Blocker, dict.fromkeys(blocker_ids))),
            comment_count=len(item_comments),
            created_at=created_at,
            updated_at=mtime,
            url=url,
            raw=Raw(front_matter.raw),
        )
        return Thread(item, item_comments)

    def _read_title(self, task: Task) -> str:
        return collapse_whitespace(task.front_matter.get_text("title"))

    def _read_status(self, task: Task) -> str:
        return self.workflow.get_status(", ".join(task.front_matter.get_entries("status")))


def _change_labels(labels: Sequence[str], change: Change) -> list[str]:
    result, removed = list(labels), set(map(normalize_name, change.remove_labels))
    for label in filter(None, map(str.strip, change.add_labels)):
        if normalize_name(label) not in map(normalize_name, result):
            result.append(label)
    return [label for label in result if normalize_name(label) not in removed]


def _parse_ordinal(text: str) -> float | None:
    with suppress(ValueError):
        return value if math.isfinite(value := float(text)) else None
    return None


def _reject_status_issue(item_id: str) -> None:
    if item_id.startswith(STATUS_PREFIX):
        raise Rejected(f"{item_id} is a status issue, which Backlog.md does not know, so no task can refer to it.")
