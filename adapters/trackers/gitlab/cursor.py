"""The feed's cursor. It holds all of the feed's progress, so a page that the core did not store is read again."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from adapters.trackers.gitlab.label_names import NamePeriod
from adapters.trackers.gitlab.listings import Listing
from adapters.trackers.gitlab.probe import Sighting


class PendingRead(Struct, frozen=True, array_like=True):
    repository_id: str
    since: float
    """Notes from this time on are reported."""
    sighting: Sighting


class Cursor(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Projects are keyed by `Repository.id`, so the cursor of one project is also valid for an organisation."""

    time: float
    """Every change before it is reported or is in `pending`, except in the projects of `behind`."""
    projects: dict[str, str] = {}
    """For each project whose items are listed or are in `listings`: the path of its group, as last seen."""
    behind: dict[str, float] = {}
    """For each project that a probe did not cover: the time from which its changes may be unreported."""
    listings: list[Listing] = []
    pending: list[PendingRead] = []
    digests: dict[str, tuple[str, str]] = {}
    """For each item in the probe's window: the digests of its fields and of its notes, as last reported."""
    label_periods: list[NamePeriod] = []
    """`NameHistory.periods`, so that they outlast a restart."""

    def mark_behind(self, repository_id: str, since: float) -> None:
        self.behind[repository_id] = min(since, self.behind.get(repository_id, since))

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def decode_cursor(text: str | None) -> Cursor | None:
    """Return None for the cursor of another kind of tracker, so that the feed starts again."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text or "", type=Cursor)
    return None
