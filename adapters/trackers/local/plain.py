"""Boardmate's own format: one directory, with files named like `BOARD-7.md`."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from msgspec import Raw

from adapters.trackers.local import comments, document, fields, files
from adapters.trackers.local.directory import BoardDirectory, is_content_name
from adapters.trackers.local.document import Document
from adapters.trackers.local.file_format import find_claimed_uid
from adapters.trackers.local.files import Snapshot
from adapters.trackers.local.front_matter import (
    MalformedFile,
    add_entry,
    format_scalar,
    normalize_key,
    remove_entries,
    set_value,
)
from runtime.api import Blocker, Change, Comment, Draft, Item, Observer, Rejected, Thread
from runtime.domain.rules.item_identity import make_fingerprints
from runtime.state.file_watcher import Subscription


class PlainFormat:
    parse_document = staticmethod(document.parse_document)
    seal_comments = staticmethod(document.seal_comments)
    add_comment = staticmethod(document.add_comment)
    replace_comment = staticmethod(document.replace_comment)

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def find_state(self, name: str) -> str | None:
        return fields.find_state(name)

    def validate_fields(self, parsed: Document) -> None:
        fields.read_state(parsed.front_matter)
        fields.read_priority(parsed.front_matter)
        fields.read_blockers(parsed.front_matter, self._prefix)

    def apply_change(self, parsed: Document, change: Change, item_id: str) -> str:
        return document.apply_change(parsed, change, item_id)

    def add_blocker(self, parsed: Document, blocker: Item) -> str:
        if int(blocker.id[len(self._prefix) :]) in fields.read_blockers(parsed.front_matter, self._prefix):
            return parsed.text
        return document.edit_front_matter(parsed, lambda source, eol: add_entry(source, "blocked_by", blocker.id, eol))

    def set_parent(self, parsed: Document, parent: Item) -> str:
        if "parent" not in map(normalize_key, json.loads(parsed.front_matter.raw)):
            value = format_scalar(parent.id)
            return document.edit_front_matter(parsed, lambda source, eol: set_value(source, "parent", value, eol))
        old_parent = parsed.front_matter.get_text("parent")
        if fields.parse_reference(old_parent, self._prefix) != fields.parse_reference(parent.id, self._prefix):
            raise Rejected(f"The item already has another `parent` than {parent.id}.")
        return parsed.text

    def remove_blocker(self, parsed: Document, blocker_id: str) -> str:
        number = fields.parse_reference(blocker_id, self._prefix)
        if number not in fields.read_blockers(parsed.front_matter, self._prefix):
            return parsed.text

        def is_match(entry: str) -> bool:
            return fields.parse_reference(entry, self._prefix) == number

        return document.edit_front_matter(
            parsed, lambda source, eol: remove_entries(source, "blocked_by", is_match, eol)
        )


class PlainDirectory(BoardDirectory):
    """An item's name is its file's name."""

    def __init__(self, path: Path, prefix: str, observer: Observer, subscription: Subscription) -> None:
        super().__init__(path, prefix, observer, subscription)
        self.format = PlainFormat(prefix)
        self._names: dict[int, set[str]] = defaultdict(set)
        """The file names for each item number."""
        self._highest_number = 0
        self._name_pattern = re.compile(
            rf"{re.escape(prefix)}([0-9]{{1,9}})(?![0-9])(?:\.md|(.*\.(?:md|md\.txt|markdown)))", re.I | re.S
        )
        self._url = Path(self.path).as_uri()

    def parse_number(self, name: str) -> int | None:
        match = self._name_pattern.fullmatch(name)
        return int(match[1]) if match and not match[2] else None

    def find_file_name(self, item_id: str) -> str | None:
        number = self.parse_number(f"{item_id}.md")
        if number is None:
            return None
        return next((name for name in self._names.get(number, ()) if name[:-3] == item_id), f"{item_id}.md")

    def get_path(self, name: str) -> str:
        return f"{self.path}/{name}"

    def count_files(self, name: str) -> int:
        return len(self._names.get(self.parse_number(name) or 0, ()))

    def record_change(self, file_name: str) -> None:
        if self._name_pattern.fullmatch(file_name):
            self._record_file(file_name, exists=os.path.lexists(self.get_path(file_name)))

    def _record_file(self, file_name: str, *, exists: bool) -> None:
        if (match := self._name_pattern.fullmatch(file_name)) is None:
            return
        if match[2]:
            message = f"{file_name} is ignored: an item is named like {self.prefix}7.md."
            self.report_problem(file_name, message if exists else None)
            return
        number = int(match[1])
        self.dirty_names.update(self._names[number], [file_name])
        if exists:
            self._names[number].add(file_name)
            self._highest_number = max(self._highest_number, number)
        else:
            self._names[number].discard(file_name)

    def _apply_listing(self) -> None:
        known, listed = set[str]().union(*self._names.values()), set(os.listdir(self.path))
        for name in (listed ^ known) | (self._problems.keys() - known):
            self._record_file(name, exists=name in listed)

    def _find_ignored_files(self, *, has_work_item: bool) -> tuple[list[str], str]:
        listed = [] if has_work_item else os.listdir(self.path)
        reason = (
            f"an item is a file named like {self.prefix}7.md; correct the names, `id_prefix` or `path`. A Backlog.md "
            "directory is recognised at start-up, if it has no file with such a name"
        )
        # `record_change` reports each name that is almost an item's.
        return [name for name in listed if is_content_name(name) and not self._name_pattern.fullmatch(name)], reason

    def check_unique(self, name: str) -> None:
        others = self._names.get(self.parse_number(name) or 0, set()) - {name}
        if duplicates := sorted(other for other in others if os.path.lexists(self.get_path(other))):
            os.lstat(self.get_path(name))
            raise MalformedFile(f"has the same number as {', '.join(duplicates)}; rename one of them")

    def prepare_creation(self, draft: Draft, now: float) -> tuple[str, Callable[[], tuple[str, Snapshot]]]:
        text = files.replace_nul(document.format_new_item(draft))
        names = map(self.format_name, itertools.count(self._highest_number + 1))
        return text, lambda: files.create_file(self.path, names, text)

    def _find_blocker_name(self, blocker_id: str) -> tuple[str, bool]:
        names = self._names.get(int(blocker_id))
        return (min(names), True) if names else (self.format_name(int(blocker_id)), False)

    def _build_thread(self, name: str, path: str, text: str, mtime: float) -> Thread:
        """The blockers' ids are bare numbers."""
        parsed = document.parse_document(text)
        item_id, url, state = name[:-3], f"{self._url}/{quote(name)}", fields.read_state(parsed.front_matter)
        item_comments = tuple(
            Comment(
                id=span.id,
                item_id=item_id,
                author=span.author,
                body=span.body,
                position=comments.get_number(span.id),
                created_at=mtime if span.created_at is None else span.created_at,
                updated_at=mtime if span.updated_at is None else span.updated_at,
                author_can_write=True,
                url=url,
            )
            for span in parsed.comment_spans
        )
        item = Item(
            id=item_id,
            identifier=item_id,
            uid=find_claimed_uid(item_comments),
            fingerprints=make_fingerprints(
                span.created_at for span in parsed.comment_spans if span.created_at is not None
            ),
            title=parsed.title or item_id,
            body=parsed.body,
            state=state,
            state_type=fields.STATES[state],
            labels=tuple(parsed.front_matter.get_entries("labels")),
            assignees=fields.read_assignees(parsed.front_matter),
            author=comments.ACCOUNT,
            author_can_write=True,
            priority=fields.read_priority(parsed.front_matter),
            blocked_by=tuple(Blocker(str(number)) for number in fields.read_blockers(parsed.front_matter, self.prefix)),
            comment_count=len(item_comments),
            created_at=min(mtime, item_comments[0].created_at) if item_comments else mtime,
            updated_at=mtime,
            url=url,
            raw=Raw(parsed.front_matter.raw),
        )
        return Thread(item, item_comments)
