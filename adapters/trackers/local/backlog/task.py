"""One task file: its parts, and edits that leave the other parts as they are. Each edit returns the new text."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache

from adapters.trackers.local.backlog import comments, sections
from adapters.trackers.local.backlog.comments import Block
from adapters.trackers.local.backlog.sections import COMMENTS, Section
from adapters.trackers.local.comments import normalize_text
from adapters.trackers.local.document import (
    MAX_CACHED_LENGTH,
    MarkdownFile,
    detect_eol,
    locate_front_matter,
    replace_lone_cr,
)
from adapters.trackers.local.front_matter import (
    MalformedFile,
    add_entry,
    format_scalar,
    normalize_key,
    parse_front_matter,
    remove_entries,
    set_value,
)
from runtime.api import Rejected
from runtime.domain.text.formatting import normalize_spaces


class Task(MarkdownFile, frozen=True):
    sections: tuple[Section, ...]
    blocks: tuple[Block, ...]
    """The comments."""
    comments_end: int
    """The offset after the comments, including any that was typed below their end marker. 0 without the section."""
    appendix: str
    """The part of `body` that lists the front matter's links."""
    body: str


def parse_task(text: str) -> Task:
    return _parse_cached(text) if len(text) < MAX_CACHED_LENGTH else _parse_uncached(text)


def _parse_uncached(text: str) -> Task:
    view = replace_lone_cr(text)
    span, offset = locate_front_matter(normalize_spaces(view))
    if span is None:
        raise MalformedFile("has no front matter; put its keys at the top, between two `---` lines")
    front_matter = parse_front_matter(view[slice(*span)])
    if "dependencies" not in front_matter.fields and "dependencies" in map(normalize_key, json.loads(front_matter.raw)):
        raise MalformedFile("has `dependencies` that are not a list of task ids")
    parts, blocks, comments_end = sections.parse_sections(view, offset), list[Block](), 0
    if section := _find_comments(parts):
        blocks, comments_end = comments.parse_blocks(view[section.inner_start : section.inner_end]), section.marker_end
        typed = view[comments_end : section.end].rstrip()
        if typed and any(block.is_from_fleet for block in blocks):
            blocks.append(comments.build_typed_block(typed))
            comments_end = section.marker_end = comments_end + len(typed)
    links = [*front_matter.get_entries("references"), *front_matter.get_entries("documentation")]
    appendix = "\n- ".join(["## References\n", *links]) if links else ""
    body = sections.read_body(view, parts, appendix)
    return Task(text, detect_eol(text), front_matter, span, tuple(parts), tuple(blocks), comments_end, appendix, body)


_parse_cached = lru_cache(maxsize=256)(_parse_uncached)


def _find_comments(parts: Sequence[Section]) -> Section | None:
    return next((section for section in parts if section.family == COMMENTS), None)


def replace_comments(task: Task, blocks: Sequence[Block], *, is_spaced: bool = False) -> str:
    """Return the text with the comments `blocks`. `is_spaced` applies if no comment shows the file's own style."""
    section = _find_comments(task.sections)
    if section and task.blocks:
        is_spaced = "\n\n---\n\n" in normalize_text(task.text[section.inner_start : section.inner_end])
    content = comments.format_blocks(blocks, is_spaced=is_spaced)
    if section:
        lines = filter(None, (content, f"<!-- {COMMENTS}:END -->"))
        return task.replace_range(section.inner_start, task.comments_end, "\n".join(["", *lines]))
    summaries = (each.start for each in task.sections if each.family == "SECTION:FINAL_SUMMARY")
    offset = next(summaries, len(task.text))
    tail = task.text[max(offset - 4, 0) : offset].replace(task.eol, "\n")
    before = "" if tail.endswith("\n\n") else "\n" if tail.endswith("\n") else "\n\n"
    after = "\n" if offset == len(task.text) else "\n\n"
    return task.replace_range(
        offset, offset, before + sections.format_section("## Comments", COMMENTS, content) + after
    )


def replace_body(task: Task, body: str) -> str:
    if task.appendix not in normalize_text(body):
        raise Rejected("The list under `## References` comes from the task's front matter; edit it with Backlog.md.")
    if task.comments_end:  # so that a comment that was typed below the end marker is between the markers
        task = parse_task(replace_comments(task, task.blocks))
    text = sections.replace_body(replace_lone_cr(task.text), task.sections, body, task.appendix)
    start = task.sections[0].start
    separator = "\n" if task.text[start - 1] in "\r\n" else "\n\n"
    return task.replace_range(start, len(task.text), f"{separator}{text}\n")


def set_list(source: str, key: str, entries: Sequence[str], eol: str) -> str:
    """Make `entries` the list at `key` in the front matter `source`. Backlog.md would drop labels that are no list."""
    front_matter = parse_front_matter(source)
    old, field = front_matter.get_entries(key), front_matter.fields.get(key)
    if old == list(entries):
        return source
    if entries and old and field and field.style in ("block", "flow"):
        for entry in entries:
            source = source if entry in old else add_entry(source, key, entry, eol)
        return remove_entries(source, key, lambda entry: entry not in entries, eol)
    indent = " " * front_matter.indent
    value = "".join(f"{eol}{indent}  - {format_scalar(entry)}" for entry in entries) or " []"
    # The key's line is rebuilt, because a list starts on the next line and `[]` on the same one.
    source = set_value(source, key, "[]", eol)
    field = parse_front_matter(source).fields[key]
    head = source[: field.start].rstrip()
    if not head.endswith(":"):  # a YAML comment follows the key
        head, value = source[: field.start].rstrip(" "), value.removeprefix(eol) if entries else f"{indent}  []"
        head += "" if head.endswith("\n") else eol
    return head + value + source[field.end :]


def format_date(time: float, *, has_seconds: bool) -> str:
    """Return `time` as a YAML value. Backlog.md 1 writes minutes, and Backlog.md 2 writes ISO 8601."""
    return datetime.fromtimestamp(time, UTC).strftime("'%Y-%m-%dT%H:%M:%SZ'" if has_seconds else "'%Y-%m-%d %H:%M'")


def format_file_name(task_id: str, title: str) -> str:
    """Return a name like those of Backlog.md, short enough for any file system."""
    words = re.sub(r"""['(),!@#$%^&+=\[\]{};]""", "", title)
    slug = re.sub(r'[\s<>:"/\\|?*\x00-\x1f-]+', "-", words).encode()[:160].decode(errors="ignore")
    return f"{task_id.lower()} - {slug.strip('-') or 'untitled'}.md"
