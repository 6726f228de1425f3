"""Which files are logins, and which content of one is a renewal. No I/O."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePath

KNOWN_LOGINS = tuple(
    map(
        PurePath,
        (
            ".claude/.credentials.json",
            ".codex/auth.json",
            ".gemini/oauth_creds.json",
            ".local/share/opencode/auth.json",
        ),
    )
)
_TOKEN = re.compile(r"(?=.*\d)[\w+/=.~-]{20,}")


def list_login_names(login_files: Sequence[PurePath], home_files: Sequence[PurePath]) -> list[PurePath]:
    """Return `login_files`, and the known agents' logins that `home_files` names or contains."""
    known = (name for name in KNOWN_LOGINS if any(map(name.is_relative_to, home_files)))
    return list(dict.fromkeys((*login_files, *known)))


def is_json(content: bytes) -> bool:
    return _parse_json(content) is not None


def is_complete(content: bytes, current: bytes) -> bool:
    """Return False if `content`, which would replace `current`, looks like a write in progress."""
    return bool(content.strip()) and (is_json(content) or not is_json(current))


def is_renewal(content: bytes, versions: Sequence[bytes]) -> bool:
    """Return True if `content`, which an agent wrote, may replace the last of `versions`.

    An agent whose renewal failed may erase its tokens, and one that holds an old login in memory may write it again.
    """
    if content in versions or not is_complete(content, versions[-1]):
        return False
    values, current = _list_values(content), _list_values(versions[-1])
    retired = {value for version in versions[:-1] for value in _list_values(version)} - current
    if any(map(_TOKEN.fullmatch, values & retired)):
        return False
    return current <= values or bool(values - current - retired)


def _parse_json(content: bytes) -> object:
    """Return None unless `content` is a JSON object or array."""
    try:
        document = json.loads(content)
    except ValueError, RecursionError:
        return None
    return document if isinstance(document, dict | list) else None


def _list_values(content: bytes) -> set[str]:
    """Return the strings of a JSON document, or else the words of a text."""
    if (document := _parse_json(content)) is None:
        return set(re.findall(r"""[^\s"',:=]+""", content.decode(errors="replace")))
    values = [document]
    for value in values:  # the list grows during the loop
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return {value for value in values if value and isinstance(value, str)}
