"""Translates the server's glob syntax, which adds `{a,b}` and backslash escapes, to an `fnmatch` pattern.

`fnmatch` has no alternatives, and several patterns would each need a check. So `{lint,test}` becomes `[lt][ei][ns]t`,
which matches every alternative and few other names.
"""

import glob
import re
from collections.abc import Sequence

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])+\]|.", re.DOTALL)
_Element = frozenset[str] | str
"""A set of literal characters, or `fnmatch` syntax: `*`, `?` or a character class."""


def translate_glob(text: str) -> str | None:
    """Return a pattern that matches at least what `text` matches, or None if a brace is not closed."""
    groups: list[list[list[_Element]]] = [[[]]]  # for each open brace, its alternatives
    for token in _TOKEN.findall(text):
        if token == "{":
            groups.append([[]])
        elif token == "," and len(groups) > 1:
            groups[-1].append([])
        elif token == "}" and len(groups) > 1:
            merged = _merge_alternatives(groups.pop())
            groups[-1][-1] += merged
        else:
            groups[-1][-1].append(_parse_token(token))
    return "".join(map(_format_element, groups[0][0])) if len(groups) == 1 else None


def _parse_token(token: str) -> _Element:
    if token in ("*", "?"):
        return token
    if len(token) == 1 or token.startswith("\\"):
        return frozenset(token[-1])
    return "?" if "\\" in token else token.replace("[^", "[!", 1)


def _merge_alternatives(alternatives: Sequence[Sequence[_Element]]) -> list[_Element]:
    prefix = _merge_prefixes(alternatives)
    reversed_tails = [alternative[len(prefix) :][::-1] for alternative in alternatives]
    return [*prefix, "*", *reversed(_merge_prefixes(reversed_tails))] if any(reversed_tails) else prefix


def _merge_prefixes(alternatives: Sequence[Sequence[_Element]]) -> list[_Element]:
    """Return one element for each index, up to the first `*` or the end of the shortest alternative."""
    merged: list[_Element] = []
    for column in zip(*alternatives, strict=False):
        if "*" in column:
            break
        literals = [element for element in column if isinstance(element, frozenset)]
        merged.append(frozenset[str]().union(*literals) if len(literals) == len(column) else "?")
    return merged


def _format_element(element: _Element) -> str:
    if isinstance(element, str):
        return element
    characters = "".join(sorted(element))
    if len(characters) == 1:
        return glob.escape(characters)
    return "?" if element & set("]!-") else f"[{characters}]"
