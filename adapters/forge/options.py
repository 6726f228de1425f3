"""The keys `repo` and `coordination_repo`, which select the repositories of a tracker."""

import re
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct, structs

from runtime.api import Connection, normalize_name

MAX_ENTRIES = 1000
_ENTRY = re.compile(r"\w[\w.-]*/(?:\*|(?!\.\.?$)[\w.-]+)", re.ASCII)


def get_owner(full_name: str) -> str:
    return full_name.partition("/")[0]


def get_namespace(full_name: str) -> str:
    """Return all but the last segment. That is the owner, unless the forge nests groups."""
    return full_name.rpartition("/")[0]


def list_namespaces(full_name: str) -> list[str]:
    """Return every namespace that contains `full_name`, outermost first."""
    return [full_name[:index] for index, character in enumerate(full_name) if character == "/"]


class Selection(NamedTuple):
    coordination: str
    """The full name of the coordination repository, which may be the only one."""
    names: tuple[str, ...]
    """The other repositories that are named."""
    wildcard_owners: tuple[str, ...]

    @property
    def is_organisation(self) -> bool:
        return bool(self.names or self.wildcard_owners)

    @property
    def has_several_owners(self) -> bool:
        entries = (self.coordination, *self.names, *self.wildcard_owners)
        return len({normalize_name(get_owner(entry)) for entry in entries}) > 1


class RepoOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of a forge adapter's options."""

    entry_pattern: ClassVar[re.Pattern[str]] = _ENTRY
    repo: str | tuple[str, ...]
    coordination_repo: str = ""

    def __post_init__(self) -> None:
        self.parse_selection()

    def is_full_name(self, text: str) -> bool:
        return bool(self.entry_pattern.fullmatch(text)) and not text.endswith("*")

    def parse_selection(self) -> Selection:
        """Raise `ValueError`, which starts with the name of the key, if a key is invalid."""
        entries = [entry.strip(" ") for entry in ((self.repo,) if isinstance(self.repo, str) else self.repo)]
        _validate_entries(entries, self.entry_pattern)
        coordination = self.coordination_repo.strip(" ")
        if not coordination and (len(entries) > 1 or entries[0].endswith("*")):
            example = entries[0].replace("*", "app")
            raise ValueError(
                "coordination_repo is required with several repositories; name the one that holds status issues and "
                f'announcements, such as "{example}"'
            )
        coordination = coordination or entries[0]
        if not self.is_full_name(coordination):
            raise ValueError('coordination_repo must be an owner and a name, such as "acme/app"')
        others = [entry for entry in entries if normalize_name(entry) != normalize_name(coordination)]
        names = tuple(entry for entry in others if not entry.endswith("*"))
        owners = tuple(get_namespace(entry) for entry in others if entry.endswith("*"))
        return Selection(coordination, names, owners)


def _validate_entries(entries: list[str], pattern: re.Pattern[str]) -> None:
    if not entries:
        raise ValueError('repo is an empty list; name a repository, such as "acme/app", or all of an owner: "acme/*"')
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f'repo has {len(entries):,} entries, and the limit is {MAX_ENTRIES:,}; use "owner/*"')
    seen = set()
    for entry in entries:
        if not pattern.fullmatch(entry):
            raise ValueError(
                'repo must be an owner and a name, such as "acme/app", or "acme/*" for every repository of an owner, '
                f"or a list of those; {entry[:80]!r} is neither"
            )
        if normalize_name(entry) in seen:
            raise ValueError(f"repo lists {entry} twice")
        seen.add(normalize_name(entry))


def narrow_connection(connection: Connection[Any], full_name: str) -> Connection[Any]:
    """Return the connection of a client for the one repository `full_name`."""
    return replace(connection, options=structs.replace(connection.options, repo=full_name, coordination_repo=""))
