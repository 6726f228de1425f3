"""Builds branch and directory names from arbitrary text, and formats lists of names for messages."""

import hashlib
import re
from collections.abc import Sequence

BRANCH_PREFIX = "boardmate/"
PULL_ALIAS_PREFIX = f"{BRANCH_PREFIX}pull/"
"""Starts a workspace's name for the head of a pull request, if that is not a branch of the repository."""


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _slugify(text: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9]+", text))[:48].rstrip("-") or "item"


def build_directory_name(text: str) -> str:
    return f"{_slugify(text)}-{compute_digest(text)[:12]}"


def build_branch_name(tracker: str, identifier: str) -> str:
    """Return a name like `boardmate/main-12`. Append a digest if it could collide, even case-insensitively."""
    name = f"{tracker}-{identifier}"
    if len(name) <= 64 and re.fullmatch(r"[a-z0-9_]+", tracker) and re.fullmatch(r"[A-Z0-9]+(-[A-Z0-9]+)*", identifier):
        return BRANCH_PREFIX + name
    return f"{BRANCH_PREFIX}{_slugify(name)}--{compute_digest(f'{len(tracker)}:{name}')}"


def build_pull_alias(pull_id: str) -> str:
    return PULL_ALIAS_PREFIX + (pull_id if re.fullmatch(r"[0-9]{1,20}", pull_id) else compute_digest(pull_id))


def format_names(names: Sequence[str]) -> str:
    """Return the first 20 of `names` as text that can be stored and sent, whatever bytes a path contains."""
    text = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    return text.encode(errors="backslashreplace").decode()
