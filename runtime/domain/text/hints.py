"""Builds the parts of an error message that suggest a fix."""

import json
import re
from collections.abc import Collection
from difflib import get_close_matches


def find_closest_name(word: str, known: Collection[str]) -> str | None:
    spellings = {name.casefold(): name for name in known}
    matches = get_close_matches(word[:100].casefold(), spellings, n=1, cutoff=0.7)
    return spellings[matches[0]] if matches else None


def describe_choices(word: str, known: Collection[str]) -> str:
    if not known:
        return "there are none"
    listed = f"choose from {', '.join(known)}"
    suggestion = find_closest_name(word, known)
    return f"{listed} (did you mean {suggestion}?)" if suggestion else listed


def join_key(table: str, name: str) -> str:
    """Return the dotted TOML key of `name` in `table`, quoting `name` if necessary."""
    part = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"{table}.{part}" if table else part
