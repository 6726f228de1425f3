"""The sections below a task's front matter, and their conversion to and from one description.

A section starts at a `## ` heading. Backlog.md encloses the content of its own sections in a pair of markers, such as
`<!-- AC:BEGIN -->` and `<!-- AC:END -->`, and a heading between them starts none.
"""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from adapters.trackers.local.comments import find_outside_code, normalize_text
from adapters.trackers.local.front_matter import MalformedFile

COMMENTS = "COMMENTS"
DESCRIPTION = "SECTION:DESCRIPTION"
_MARKER = r"<!-- (?P<family>SECTION:[A-Z][A-Z0-9_]*|COMMENTS|AC|DOD):(?P<edge>BEGIN|END) -->[ \t]*(?=\r?$)"
_TOKEN = re.compile(rf"^(?:{_MARKER}|(?P<heading>## .*)| {{0,3}}(?P<fence>`{{3,}}(?!.*`)|~{{3,}}))", re.M)
_MARKER_LINE = re.compile(rf"^{_MARKER}\n?", re.M)
_TITLES = (
    "description|acceptance criteria|definition of done|implementation (?:plan|notes)|notes|comments|final summary"
)
# A second space hides a heading from Backlog.md, and does not change how it is rendered.
_HEADING = rf" *(?:{_TITLES}|questions & answers)\b"
_RESERVED = r"\\*\s*(?:COMMENTS?:|SECTION:|AC:|DOD:|edited )"
_ESCAPES = (
    (re.compile(rf"^## (?={_HEADING})", re.I | re.M), "##  "),
    (re.compile(rf"<!--(?={_RESERVED})", re.I), r"<!--\\"),
)
_UNESCAPES = (
    (re.compile(rf"^##  (?={_HEADING})", re.I | re.M), "## "),
    (re.compile(rf"<!--\\(?={_RESERVED})", re.I), "<!--"),
)
_SIGNATURE = re.compile(r"(?:\A|\n\n)((?:— 🤖 /\S+ )?<!-- boardmate:1 .* -->)\Z")


class Section(Struct):
    heading: str
    """The whole line. It is empty for the text above the first heading."""
    start: int
    end: int = 0
    family: str | None = None
    """The name in its markers, if it has them."""
    inner_start: int = 0
    inner_end: int = 0
    """`inner_start` and `inner_end` delimit the text between the markers."""
    marker_end: int = 0

    @property
    def is_description(self) -> bool:
        if self.family:
            return self.family == DESCRIPTION
        return self.heading.lower() in ("", "## description")


def escape_markers(text: str) -> str:
    """Return `text` with nothing that Backlog.md would take for a marker or for the heading of one of its sections."""
    text = normalize_text(text)
    for pattern, replacement in _ESCAPES:
        text = pattern.sub(replacement, text)
    return text


def unescape_markers(text: str) -> str:
    for pattern, replacement in _UNESCAPES:
        text = pattern.sub(replacement, text)
    return text


def parse_sections(text: str, start: int) -> list[Section]:
    """Return the sections of `text` from the offset `start` on. They cover all of it."""
    sections, offset = [Section("", start)], start
    while token := _TOKEN.search(text, offset):
        offset = token.end()
        if token["fence"]:
            offset = _skip_fence(text, token)
        elif token["heading"]:
            sections.append(Section(token[0].rstrip(), token.start()))
        elif token["edge"] == "BEGIN" and (closing := _find_end_marker(text, token)):
            if sections[-1].family:
                sections.append(Section("", token.start()))
            section, offset = sections[-1], closing.end()
            section.family, section.inner_start, section.inner_end = token["family"], token.end(), closing.start()
            section.marker_end = offset
        elif token["family"] == COMMENTS:
            raise MalformedFile(f"has `{token[0].rstrip()}` without its counterpart; restore that line")
    for section, end in zip(sections, [*(each.start for each in sections[1:]), len(text)], strict=True):
        section.end = end
    if sum(section.family == COMMENTS for section in sections) > 1:
        raise MalformedFile("has two sections with `<!-- COMMENTS:BEGIN -->`; merge them")
    return sections


def _skip_fence(text: str, opening: re.Match[str]) -> int:
    """Return the end of the code block. An unclosed fence is ignored, as is one that hides the fleet's comments."""
    fence = opening["fence"]
    closing = re.compile(rf"^ {{0,3}}{fence}{fence[0]}*[ \t\r]*$", re.M).search(text, opening.end())
    if closing is None or "\nauthor: boardmate" in text[opening.end() : closing.start()]:
        return opening.end()
    return closing.end()


def _find_end_marker(text: str, opening: re.Match[str]) -> re.Match[str] | None:
    """A section may quote a complete pair of its own markers. If they are unbalanced, the first end marker counts."""
    depth, first = 1, None
    for marker in re.compile(rf"\n(<!-- {opening['family']}:(BEGIN|END) -->[ \t]*)(?=\r?$)", re.M).finditer(
        text, opening.end()
    ):
        depth += 1 if marker[2] == "BEGIN" else -1
        if marker[2] == "END" and (first is None or depth == 0):
            first = marker
        if depth == 0:
            break
    return _TOKEN.match(text, first.start(1)) if first else None


def _read_content(text: str, section: Section) -> str:
    """Return the text of `section`, without its heading and markers."""
    start = section.start + len(section.heading)
    if not section.family:
        return normalize_text(text[start : section.end])
    before, after = text[start : section.inner_start], text[section.marker_end : section.end]
    inner = text[section.inner_start : section.inner_end]
    if section.family == COMMENTS:
        inner = ""
    return "\n\n".join(filter(None, map(normalize_text, (_MARKER_LINE.sub("", before), inner, after))))


def _iterate_details(text: str, sections: Sequence[Section]) -> Iterator[tuple[Section, str]]:
    """Yield each section other than the description that has content, with its text in the body."""
    for section in sections:
        if not section.is_description and (content := _read_content(text, section)):
            heading = "" if section.family == COMMENTS else section.heading
            yield section, f"{heading}\n\n{unescape_markers(content)}".lstrip("\n")


def _split_signature(text: str) -> tuple[str, str]:
    match = _SIGNATURE.search(text) if text.endswith("-->") else None
    return (text[: match.start()], match[1]) if match else (text, "")


def _join_blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def read_body(text: str, sections: Sequence[Section], appendix: str) -> str:
    """Return the description, the other sections and `appendix`, without markers and comments.

    The signature of a description that the fleet wrote stays at the end, where alone its record is valid.
    """
    description, signature = _split_signature(
        _join_blocks(*(_read_content(text, section) for section in sections if section.is_description))
    )
    details = (shown for _, shown in _iterate_details(text, sections))
    return _join_blocks(unescape_markers(description), *details, appendix, signature)


def format_section(heading: str, family: str, content: str) -> str:
    """`content` must be escaped."""
    separator = "\n" if family in ("AC", "DOD") else "\n\n"  # as Backlog.md writes its checklists
    lines = filter(None, (f"<!-- {family}:BEGIN -->", content, f"<!-- {family}:END -->"))
    return (heading and heading + separator) + "\n".join(lines)


def replace_body(text: str, sections: Sequence[Section], body: str, appendix: str) -> str:
    """Return the text of all sections, with `body`, an edit of the result of `read_body`, distributed over them.

    A section whose text is unchanged is kept as it is, and one whose heading is not in `body` is removed.
    """
    rest, signature = _split_signature(normalize_text(body))
    rest, blocks = rest.removesuffix(appendix).rstrip(), dict[int, str]()
    for section, shown in reversed(list(_iterate_details(text, sections))):
        if f"\n{rest}".endswith(f"\n{shown}"):
            rest = rest.removesuffix(shown).rstrip()
            continue
        if section.family == COMMENTS:
            blocks[section.start] = text[section.start : section.marker_end]
            continue
        pattern = re.compile(rf"^{re.escape(section.heading)}[ \t]*$", re.M)
        blocks[section.start] = ""
        if section.heading and (matches := list(find_outside_code(pattern, rest, 0, len(rest)))):
            rest, content = rest[: matches[-1].start()].rstrip(), escape_markers(rest[matches[-1].end() :])
            blocks[section.start] = (
                format_section(section.heading, section.family, content)
                if section.family
                else _join_blocks(section.heading, content)
            )
    description = format_section("## Description", DESCRIPTION, _join_blocks(escape_markers(rest), signature))
    others = (blocks.get(each.start, text[each.start : each.end]) for each in sections if not each.is_description)
    return _join_blocks(description, *map(normalize_text, others))
