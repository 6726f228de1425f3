"""Parses YAML front matter with the offsets of each value, and edits it without changing any other character."""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import yaml
from msgspec import Struct

from runtime.api import remove_invisible_characters
from runtime.domain.text.formatting import normalize_spaces

MAX_CHARS = 64_000
MAX_DEPTH = 20
MAX_VALUES = 10_000

KEYS = ("status", "labels", "assignee", "priority", "blocked_by", "title")
LINK_KEYS = ("dependencies", "parent", "parent_task_id", "references", "documentation")
METADATA_KEYS = ("id", "created_date", "updated_date", "ordinal")
"""These and `LINK_KEYS` have a meaning in only one file format, so no value of theirs makes a file malformed."""
_ALIASES = {"label": "labels", "assignees": "assignee"}
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_SCALAR = re.compile(r"(?!(?:true|false|null|yes|no|on|off)$)[a-z](?:[\w /.-]*\w)?", re.I | re.A)
# People write `@ann` and `#7`, which YAML takes for an error and a comment.
_SIGILS = re.compile(r"^(assignees?|reporter|blocked[-_ ]by)[ \t]*:.*(?:\n[ \t]*-.*)*", re.I | re.M)
_CURLY_QUOTED = re.compile("[“”„«»]([^“”„«»]*)[“”«»\"]|[‘’‚](.*)[‘’']")
_STRAY_QUOTE = re.compile("^[“”„«»‘‚]|^[^“„«]*”$")


class MalformedFile(Exception):
    """A file cannot be parsed. The message is a predicate that follows the file's name."""


class Value(Struct, frozen=True):
    text: str
    start: int
    end: int
    is_quoted: bool

    @property
    def entry(self) -> str:
        """The value as an entry of a list."""
        return self.text.strip() if self.is_quoted else _unquote(self.text)


class Field(Struct, frozen=True):
    style: str
    """`flow` or `block` for a list; for one value, `plain` or `quoted`."""
    start: int
    end: int
    values: tuple[Value, ...]

    @property
    def text(self) -> str:
        return ", ".join(value.text for value in self.values)

    @property
    def entries(self) -> list[str]:
        if self.style == "plain":
            return list(filter(None, map(_unquote, self.text.split(","))))
        return list(filter(None, (value.entry for value in self.values)))


class FrontMatter(Struct, frozen=True):
    fields: Mapping[str, Field]
    """Those of `KEYS` that are present, and those of `LINK_KEYS` and `METADATA_KEYS` that are text or lists of text."""
    raw: bytes = b"{}"
    indent: int = 0

    def get_text(self, key: str) -> str:
        return self.fields[key].text.strip() if key in self.fields else ""

    def get_entries(self, key: str) -> list[str]:
        return self.fields[key].entries if key in self.fields else []


@lru_cache(maxsize=256)
def parse_front_matter(source: str) -> FrontMatter:
    if len(source) > MAX_CHARS:
        raise MalformedFile(f"has more than {MAX_CHARS:,} characters of front matter")
    events = _iterate_events(_SIGILS.sub(_blank_sigils, normalize_spaces(source)))
    root = next(events, None)
    if root is None:
        return FrontMatter({})
    if not isinstance(root, yaml.MappingStartEvent) or root.flow_style:
        raise MalformedFile("has front matter that is not `key: value` lines")
    fields: dict[str, Field] = {}
    raw = {}
    while not isinstance(key := next(events), yaml.MappingEndEvent):
        name, value_events = str(_read_value(key, events, [])), list[Any]()
        raw[name] = _read_value(next(events), events, value_events)
        if (name := normalize_key(name)) in KEYS and name in fields:
            raise MalformedFile(f"has `{name}` twice")
        if name in KEYS:
            fields[name] = _build_field(name, value_events)
        elif name in LINK_KEYS or name in METADATA_KEYS:
            with suppress(MalformedFile):
                fields[name] = _build_field(name, value_events)
    if next(events, None):
        raise MalformedFile("has more than one YAML document in its front matter")
    if "labels" not in fields and (misspelled := difflib.get_close_matches("labels", map(normalize_key, raw), 1, 0.8)):
        raise MalformedFile(f"has the key {misspelled[0]!r} and no `labels`; correct it, or add `labels: []`")
    return FrontMatter(fields, json.dumps(raw).encode(), root.start_mark.column if root.start_mark else 0)


def normalize_key(key: str) -> str:
    """Return the spelling of `key` that `KEYS` uses."""
    name = re.sub("[- ]", "_", _unquote(key).lower())
    return _ALIASES.get(name, name)


def _unquote(text: str) -> str:
    """Remove what a word processor adds to an unquoted YAML value: invisible characters and curly quotes around it."""
    text = remove_invisible_characters(text).strip()
    quoted = _CURLY_QUOTED.fullmatch(text)
    return (quoted[1] or quoted[2] or "").strip() if quoted else text


def _blank_sigils(match: re.Match[str]) -> str:
    sigil = "@" if match[1][0] in "aArR" else r"#(?=\d+[ \t\r]*(?:[,\]]|$))"
    return re.sub(rf"(?<=[ \t\[,]){sigil}", " ", match[0], flags=re.M)


def _iterate_events(source: str) -> Iterator[Any]:
    """Yield the YAML node events, enforcing the limits. An alias counts at its expanded size, but is not expanded."""
    count, sizes, open_collections = 0, dict[str, int](), list[tuple[str, int]]()
    event: Any
    try:
        for event in yaml.parse(source, yaml.CSafeLoader):
            if isinstance(event, yaml.CollectionEndEvent):
                anchor, start_count = open_collections.pop()
                sizes[anchor] = count - start_count
            elif not isinstance(event, yaml.NodeEvent):
                continue
            elif isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor or "", count))
            count += sizes.get(event.anchor or "", 1) if isinstance(event, yaml.AliasEvent) else 1
            if count > MAX_VALUES or len(open_collections) > MAX_DEPTH:
                raise MalformedFile(f"has front matter with more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
            yield event
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 2 if error.problem_mark else 2
        raise MalformedFile(f"has invalid YAML on or before line {line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise MalformedFile("has a control character in its front matter") from error


def _read_value(event: Any, events: Iterator[Any], consumed: list[Any]) -> Any:
    """Return the value that starts at `event`, with every scalar as a string. Append its events to `consumed`."""
    consumed.append(event)
    if isinstance(event, yaml.ScalarEvent):
        return event.value
    if isinstance(event, yaml.AliasEvent):
        return f"*{event.anchor}"
    parts = []
    while not isinstance(part := next(events), yaml.CollectionEndEvent):
        parts.append(_read_value(part, events, consumed))
    consumed.append(part)
    if isinstance(event, yaml.SequenceStartEvent):
        return parts
    return dict(zip(map(str, parts[::2]), parts[1::2], strict=True))


def _build_field(name: str, events: list[Any]) -> Field:
    first, scalars = events[0], events[1:-1] if isinstance(events[0], yaml.SequenceStartEvent) else events
    if first.anchor or not all(isinstance(event, yaml.ScalarEvent) and not event.anchor for event in scalars):
        raise MalformedFile(f"has a `{name}` that is not text or a list of texts, written out with no YAML anchor")
    values = tuple(
        Value(event.value, event.start_mark.index, event.end_mark.index, is_quoted=bool(event.style))
        for event in scalars
        if event.style or event.value not in _NULLS
    )
    if isinstance(first, yaml.ScalarEvent):
        style = "quoted" if first.style else "plain"
    else:
        style = "flow" if first.flow_style else "block"
    end = (scalars if style == "block" else events)[-1].end_mark.index
    field = Field(style, first.start_mark.index, end, values)
    if name in ("labels", "assignee"):
        _reject_ambiguous_entries(name, field)
    return field


def _reject_ambiguous_entries(key: str, field: Field) -> None:
    """Raise `MalformedFile` for an entry that is probably several. Read as one, it could hide an offer or a hold."""
    unquoted = (
        field.entries if field.style == "plain" else [value.entry for value in field.values if not value.is_quoted]
    )
    suspects = [text for text in unquoted if _STRAY_QUOTE.search(text) or re.search("[;；，、]", text)]
    if key == "labels" and field.style == "quoted" and "," in field.text:
        suspects.append(field.text)
    if suspects:
        raise MalformedFile(
            f'has {suspects[0]!r:.60} in `{key}`; write a list with straight quotes, such as ["a", "b"]'
        )


def format_scalar(text: str) -> str:
    if _PLAIN_SCALAR.fullmatch(text):
        return text
    escaped = (char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}" for char in text)
    return f'"{"".join(escaped)}"'


def format_flow_list(texts: list[str]) -> str:
    return f"[{', '.join(map(format_scalar, texts))}]"


def set_value(source: str, key: str, value: str, eol: str) -> str:
    """Set `key` to the YAML `value`, replacing the old value or appending a line."""
    front_matter = parse_front_matter(source)
    field = front_matter.fields.get(key)
    if field is None:
        return f"{source}{' ' * front_matter.indent}{key}: {value}{eol}"
    before = source[: field.start]
    if field.style == "block":
        value = " " + value  # the dash may be in the same column as the key
    elif before.endswith(":"):
        before += " "
    elif key in ("assignee", "blocked_by"):
        before = before.rstrip("@#")
    return before + value + source[len(source[: field.end].rstrip()) :]


def add_entry(source: str, key: str, text: str, eol: str) -> str:
    """Append `text` to the list at `key`, keeping the list's style."""
    field = parse_front_matter(source).fields.get(key)
    if field is None or not field.values:
        return set_value(source, key, format_flow_list([text]), eol)
    last = field.values[-1]
    if field.style == "block":
        offset = source.index("\n", last.end - 1) + 1
        indent = " " * (source.index("-", field.start) - source.rfind("\n", 0, field.start) - 1)
        return f"{source[:offset]}{indent}- {format_scalar(text)}{eol}{source[offset:]}"
    if field.style == "flow" or (field.style == "plain" and format_scalar(text) == text):
        return f"{source[: last.end]}, {format_scalar(text)}{source[last.end :]}"
    return set_value(source, key, format_flow_list([*field.entries, text]), eol)


def remove_entries(source: str, key: str, should_remove: Callable[[str], bool], eol: str) -> str:
    """Remove the entries at `key` that match `should_remove`. Adjacent YAML comments are kept."""
    while (field := parse_front_matter(source).fields.get(key)) and any(map(should_remove, field.entries)):
        if field.style in ("plain", "quoted"):
            remaining = [text for text in field.entries if not should_remove(text)]
            is_plain = remaining and all(format_scalar(text) == text for text in remaining)
            return set_value(source, key, ", ".join(remaining) if is_plain else format_flow_list(remaining), eol)
        value = next(value for value in field.values if should_remove(value.entry))
        before, after = source[: value.start], source[len(source[: value.end].rstrip()) :]
        if field.style == "block":
            before, after = before[: before.rindex("-")], after.lstrip(" \t")
        elif comma := re.match(r"((?:\s|#.*\n)*),[ \t]*", after):
            after = comma[1] + after[comma.end() :]
        elif before.rstrip(" ").endswith(","):
            before = before.rstrip(" ")[:-1]
        if before.rstrip(" ").endswith("\n") and after[0] in "\r\n":
            before, after = before.rstrip(" "), after.partition("\n")[2]
        elif after[0] == "#" and not before[-1].isspace():
            before += " "
        source = before + after
    return source
