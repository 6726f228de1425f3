"""The repositories of a forge, and the item ids that tell them apart.

An item of the coordination repository has its number as its id, as it would if that were the tracker's only
repository. Any other item's id is `<number>@<repository id>`, which a rename keeps.
"""

from msgspec import Struct

COORDINATION_ID = ""
"""The id of the repository that holds status issues and announcements, which may be the only one."""
_SEPARATOR = "@"


class Repository(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    """Never changes. It is `COORDINATION_ID`, or else the server's own id."""
    name: str
    """As an identifier shows it: `site` in `site#12`. It includes the owner if the tracker has several."""
    full_name: str
    """Such as `acme/site`."""
    url: str
    """The address that git clones over HTTP."""
    is_private: bool = False
    """True unless anyone who can reach the server may read it."""
    skip_reason: str | None = None
    """Why the fleet cannot work in it, as a clause such as "it is archived". The feed omits its items meanwhile."""
    former_names: tuple[str, ...] = ()
    """The full names that it had before, newest first. The core keeps them, and adds those that an adapter gives."""


class PullNumbering(Struct, frozen=True):
    """How a forge that numbers its pull requests apart from its issues tells them apart."""

    id_prefix: str
    """`MR` in the id `MR12`. It consists of letters."""
    sigil: str
    """`!` in the identifiers `!12` and `site!12`, where an issue has `#`."""


def build_item_id(number: str, repository_id: str) -> str:
    return f"{number}{_SEPARATOR}{repository_id}" if repository_id else number


def split_item_id(item_id: str) -> tuple[str, str]:
    """Return the item's number in its repository, and that repository's id."""
    number, _, repository_id = item_id.partition(_SEPARATOR)
    return number, repository_id


def get_repository_id(item_id: str) -> str:
    return split_item_id(item_id)[1]
