"""Items and comments as a tracker adapter returns them. Times are Unix times, by the tracker's clock."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from msgspec import Raw, Struct

StateType = Literal["triage", "backlog", "unstarted", "started", "completed", "canceled"]
Relation = Literal["blocks", "blocked-by", "relates-to", "duplicates"]


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return the form in which label, state and account names are compared.

    It ignores letter case, Unicode composition, and the kind and number of spaces between words.
    """
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


class Blocker(Struct, frozen=True):
    """An item that must end first. `done` is used only while the mirror does not have that item."""

    id: str
    done: bool = False


class Project(Struct, frozen=True):
    name: str
    lead: str = ""


class Item(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    """Never changes. Every client method takes this id."""
    identifier: str
    """As people write it, without `#`: `12`, `BOARD-7`, `ENG-42`."""
    uid: str = ""
    """Never changes, and differs for any other item that gets this `id`, also after a restore. Empty if unknown."""
    fingerprints: tuple[str, ...] | None = None
    """For a tracker with no server to assign a `uid`: values that edits keep and that another item would not have."""
    title: str
    body: str = ""
    state: str
    state_type: StateType
    labels: tuple[str, ...] = ()
    assignees: tuple[str, ...] = ()
    delegate: str = ""
    """The agent account that does the work while the assignees stay responsible, where the tracker has that field."""
    author: str = ""
    author_can_write: bool | None = None
    """None if the payload lacks it."""
    priority: int | None = None
    """The tracker's own field, 1 being the most urgent. `Priority/` labels are read by the core."""
    sort_order: float | None = None
    """Its position in a manual order. Within a priority, lower values are offered first, None last."""
    blocked_by: tuple[Blocker, ...] | None = ()
    """None if reading them takes another request: see `Dependencies`."""
    project: Project | None = None
    components: tuple[str, ...] = ()
    """The names of the parts of its project that the item belongs to, where the tracker has such a field."""
    comment_count: int | None = None
    is_pull: bool = False
    is_merged: bool = False
    base_branch: str | None = None
    """The branch or other ref that the tracker's own field names, if it has one."""
    created_at: float = 0
    updated_at: float = 0
    url: str = ""
    raw: Raw = Raw(b"null")
    """The tracker's own payload, as JSON."""

    @property
    def open(self) -> bool:
        return self.state_type not in ("completed", "canceled")

    def has(self, label: str) -> bool:
        return normalize_name(label) in map(normalize_name, self.labels)


class Verdict(Struct, frozen=True):
    """The result of a review that approves `commit` or requests changes to it."""

    state: Literal["approved", "changes_requested"]
    commit: str


class Anchor(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The position of an inline comment in a pull request's diff."""

    thread: str
    """The same for every comment of one thread. `Reviewing` takes it."""
    path: str
    line: int | None = None
    hunk: str = ""


class Attachment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A file in the tracker's own storage."""

    url: str
    """Identifies the file, and is the same in every listing. Prompts show it, so it holds no signature."""
    name: str
    """As its author wrote it. The core makes a file name of it."""
    size: int | None = None
    """In bytes, if the tracker reports it."""
    comment_id: str | None = None
    """The comment or review that it belongs to, or None for the item's description."""
    download_url: str = ""
    """For the adapter: where to download it, if that is not `url`. It may expire, and is neither stored nor shown."""


class Comment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    """Unique within its item, and unchanged by an edit."""
    item_id: str
    author: str
    body: str
    position: float
    """Orders one item's comments identically for every reader; `id` breaks ties. Claim elections depend on it."""
    created_at: float = 0
    updated_at: float = 0
    author_can_write: bool | None = None
    author_is_bot: bool = False
    url: str = ""
    verdict: Verdict | None = None
    anchor: Anchor | None = None
    recipient: str = ""
    """An account that it addresses without a mention, as a prompt in that account's agent session does."""


class Event(Struct, frozen=True):
    """Who changed a label, added an assignee or delegate, or requested a review. `position` is as for a comment."""

    kind: Literal["labelled", "unlabelled", "assigned", "review_requested"]
    value: str
    actor: str
    position: float


class Thread(Struct, frozen=True):
    """An item with all its comments, oldest first. `events` is empty where the tracker keeps no history."""

    item: Item
    comments: tuple[Comment, ...] = ()
    events: tuple[Event, ...] = ()


class Outline(Struct, frozen=True):
    """The parts of an item that decide who may work on it."""

    state: str
    labels: frozenset[str]
    assignees: frozenset[str]
    blockers: int
    comments: frozenset[str]

    @classmethod
    def of(cls, item: Item, comment_ids: Iterable[str]) -> Outline:
        labels, assignees = frozenset(map(normalize_name, item.labels)), frozenset(item.assignees)
        return cls(item.state, labels, assignees, len(item.blocked_by or ()), frozenset(comment_ids))


class Change(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An edit of one item, applied in the order of these fields. Applying it twice is harmless."""

    add_labels: tuple[str, ...] = ()
    title: str | None = None
    body: str | None = None
    assignees: tuple[str, ...] | None = None
    """Replaces all assignees."""
    remove_delegate: bool = False
    state_type: StateType | None = None
    """Moves to a state of this type, unless it is in one. With only open and closed, `started` changes nothing."""
    state: str | None = None
    """Moves to the state of this name."""
    remove_labels: tuple[str, ...] = ()


class Draft(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An item to create."""

    title: str
    body: str = ""
    labels: tuple[str, ...] = ()
    assignees: tuple[str, ...] = ()
    repository_id: str = ""
    """Where an `Organisation` creates it. The core selects that repository's client."""
    parent_id: str = ""
    """The item that `SubItems.add_child` will make its parent, for a tracker that sets a parent only at creation."""
