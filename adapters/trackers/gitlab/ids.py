"""The ids of a project's items. Issues and merge requests are numbered separately, so one iid can mean both.

| Kind | `Item.id` and `Pull.id` | `Item.identifier` | GitLab's reference |
| --- | --- | --- | --- |
| Issue | `12` | `12` | `#12` |
| Merge request | `MR12` | `!12` | `!12` |
"""

from adapters.forge.repository import parse_number
from runtime.api import NotFound, PullNumbering

_PULL_PREFIX = "MR"
PULL_NUMBERING = PullNumbering(_PULL_PREFIX, "!")


def build_pull_id(iid: int | str) -> str:
    return f"{_PULL_PREFIX}{iid}"


def is_pull_id(item_id: str) -> bool:
    return item_id.startswith(_PULL_PREFIX)


def parse_pull_id(pull_id: str) -> int:
    """Return the iid of the merge request `pull_id`. Raise `NotFound` for any other id."""
    if not is_pull_id(pull_id):
        raise NotFound(f"{pull_id[:40]!r} is not the id of a merge request.")
    return parse_number(pull_id.removeprefix(_PULL_PREFIX))


def build_item_path(item_id: str) -> str:
    """Return the API path of `item_id`, relative to its project. Raise `NotFound` if it is not an id."""
    return f"merge_requests/{parse_pull_id(item_id)}" if is_pull_id(item_id) else f"issues/{parse_number(item_id)}"


def format_reference(item_id: str) -> str:
    return f"!{item_id.removeprefix(_PULL_PREFIX)}" if is_pull_id(item_id) else f"#{item_id}"
