"""What a tracker adapter provides.

A client needs only `Client`. Each other protocol is optional, and is detected with `isinstance`. Methods raise the
`TrackerError` family. An adapter never repeats a write that may have succeeded: the outbox looks for its key first.
"""

import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from msgspec import Struct
from msgspec.structs import replace

from runtime.domain.model.agent_sessions import Activity, SessionDetails, SessionEvent
from runtime.domain.model.items import Attachment, Blocker, Change, Comment, Draft, Item, Outline, Relation, Thread
from runtime.domain.model.labels import Labels
from runtime.domain.model.repositories import PullNumbering


class Traits(Struct, frozen=True, kw_only=True):
    """The behaviour of a tracker that the core must allow for. Times are in seconds."""

    settle: float = 0
    """How long after posting a claim every earlier one is visible."""
    lag: float = 0
    """How long a new item may take to show in the feed."""
    has_exact_feed: bool = False
    """Whether a poll shows every edit that was made before it began, so that it can replace `fetch`."""
    hides_records: bool = True
    """Whether an HTML comment survives a round trip unseen."""
    max_body: int = 60_000
    """The maximum number of characters in one comment or description."""
    max_title_bytes: int = 240
    parallel_writes: int = 4
    poll_interval: float = 5
    reference: str = "{}"
    """Turns an identifier into text that the tracker links, such as `#{}`."""
    pull_numbering: PullNumbering | None = None
    """None if issues and pull requests share one sequence of numbers."""
    build_quiet_url: Callable[[str], str | None] | None = None
    """Turns an item's `url` into one that causes no cross-reference, if there is one. Status issues link to it."""
    relations: tuple[Relation, ...] = ("blocks", "blocked-by", "relates-to", "duplicates")
    """Those that `Links` supports. Agents are offered no other."""
    has_canceled_state: bool = True
    """Whether an item can be closed as not planned. If not, closing a plan's unfinished step holds its parent."""
    own_board: bool = False
    """It has no pages of its own, so an operator edits it through the fleet, and their posts show no marker."""
    label_setters: Literal["writers", "authors", "anyone"] = "writers"
    """Who can set labels and assignees without write access: nobody, an item's author as they create it, or others too.

    Except for `writers`, `Thread.events` must be complete, and only a trusted account's offer or lifted hold counts.
    """
    history_delay: float = 0
    """How long after an item's creation its changes leave no event. They count as its author's."""
    shares_leases: bool = False
    """Whether one status issue's heartbeats may renew all claims.

    An edit of a description must be atomic, notify nobody and advance `Item.updated_at`; `fetch` must not lag;
    `Changes.now` must be set; and `max_body` must be at least 30,000.
    """


class Cost(Struct, frozen=True, kw_only=True):
    reads: int = 0
    writes: int = 0


class Quota(Struct, frozen=True, kw_only=True):
    """A tracker's limits for one credential, and the adapter's request costs. Only the forecast reads it."""

    requests_per_hour: int | None = None
    writes_per_hour: int | None = None
    costs: Mapping[str, Cost] = {}
    """The usual requests for a verb, where that is not one. `update` also costs its parts, which are otherwise free:
    `add_labels`, `set_fields`, `start`, and `remove_label` for each. `changes (unchanged)` is an idle poll."""
    unchanged_is_free: bool = False
    """A read that finds nothing new does not count."""
    note: str = ""
    """Further information about the limits, for the operator."""


class Changes(Struct, frozen=True, kw_only=True):
    """One page of the feed. A change may be repeated, but must never be omitted."""

    cursor: str
    items: Sequence[Item] = ()
    comments: Sequence[Comment] = ()
    """New and edited ones. Their items need not be in `items`."""
    gaps: Sequence[str] = ()
    """Ids of items that may have comments which the feed does not show. The core reads them itself."""
    removed: Sequence[str] = ()
    unread_repositories: Sequence[str] = ()
    """On the last page: the repositories, by id, that could not be read. Their changes follow in a later poll."""
    session_events: Sequence[SessionEvent] = ()
    """For a client with `AgentSessions`."""
    more: bool = False
    """Another page is available now, at `cursor`."""
    now: float | None = None
    """The tracker's current time. Leases are evaluated against it."""


class Missed(Struct, frozen=True):
    comments: Sequence[Comment]
    more: bool = False


class Client(Protocol):
    async def candidates(self) -> Sequence[Item]:
        """Return every open item. With a `Feed`, only the periodic sweep calls this."""

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        """Return the current state of the items `ids`, in that order, omitting those that do not exist."""


@runtime_checkable
class Feed(Protocol):
    async def changes(self, cursor: str | None) -> Changes:
        """Return what changed since `cursor`, in at most two requests when nothing did.

        With no cursor: every open item and every closed one that has the tracking label, over as many pages as it
        takes. Comments shown before the first page without `more` count as old, and trigger nothing.
        """


@runtime_checkable
class Watch(Protocol):
    def watch(self) -> AsyncIterator[None]:
        """Yield whenever the feed may have changes. It only wakes the poller."""


@runtime_checkable
class ByState(Protocol):
    async def in_states(self, states: Sequence[str]) -> Sequence[Item]:
        """Return the items in `states`. The sweep prefers it to `candidates` when `active_states` is set."""


@runtime_checkable
class ClosedItems(Protocol):
    async def list_closed_items(self, since: float) -> Sequence[Item]:
        """Return at least the closed items that were created at or after `since`. A first sync omits them."""


@runtime_checkable
class Acknowledge(Protocol):
    async def acknowledge(self, item: Item) -> None:
        """Show that the claim on `item` was won, such as with a reaction. An error is only logged."""


@runtime_checkable
class AgentSessions(Protocol):
    """The tracker's own view of an agent's work. No error of these methods affects the work."""

    async def open_session(self, item_id: str) -> str | None:
        """Return the id of the credential's latest session on the item, after creating one if there is none.

        Return None if the credential can have no sessions.
        """

    async def post_activity(self, session_id: str, activity: Activity, key: str) -> None:
        """Append `activity` to the session. It succeeds and appends nothing if the session has one with `key`."""

    async def update_session(self, session_id: str, details: SessionDetails) -> None:
        """Show `details` in the session. Applying them twice is harmless."""


@runtime_checkable
class Recovery(Protocol):
    async def missed(self, item_id: str, after: float | None, max_count: int, max_bytes: int) -> Missed:
        """Return the comments after the position `after`, oldest first, within the limits. See `bounded`."""


@runtime_checkable
class Dependencies(Protocol):
    async def blockers(self, item_id: str) -> Sequence[Blocker]:
        """Return the item's blockers. It is called for offered items whose `blocked_by` is None."""


@runtime_checkable
class Permissions(Protocol):
    async def can_write(self, account: str) -> bool:
        """Return True if the tracker confirms that `account` has write access. The core caches the result."""


@runtime_checkable
class Members(Protocol):
    async def is_member(self, account: str) -> bool:
        """Return True if `account` was given any access to the project. The operator is told when it is ignored."""


@runtime_checkable
class Writer(Protocol):
    """The methods that the protocol is built on. Without them, claims and completions are kept in the store."""

    async def whoami(self) -> str:
        """Return the credential's account, spelled as in `Comment.author` and `Item.assignees`."""

    async def read(self, item: Item) -> Thread:
        """Return the current item and its comments. `item` is the mirror's copy, which may save a request."""

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        """Post `body`. `key` is the same on every attempt of one write, for trackers that can reject a duplicate."""

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment: ...

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        """Delete the comment. It succeeds if the comment is already deleted."""

    async def update(self, item: Item, change: Change) -> Item:
        """Apply `change` and nothing else: a label that someone adds meanwhile stays.

        `item` is the mirror's copy and may be stale. The result shows the change, and any newer data in the responses.
        A label or assignee that the tracker drops silently raises `Rejected`.
        """

    async def create(self, draft: Draft, key: str) -> Item: ...


@runtime_checkable
class Atomic(Protocol):
    async def comment_with(
        self, item_id: str, body: str, change: Change, edits: Mapping[str, str], seen: Outline
    ) -> Thread | None:
        """Post `body`, apply `change`, and set the comment bodies in `edits`, by id, in one atomic write.

        The new comment is the last of the result. If the item's outline differs from `seen`, do nothing and return
        None.
        """


@runtime_checkable
class Links(Protocol):
    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        """Link the items. It succeeds if the link exists, and raises `Rejected` if the tracker lacks `relation`."""


@runtime_checkable
class BlockerRemoval(Protocol):
    async def remove_blocker(self, item_id: str, blocker_id: str) -> None:
        """Remove `blocker_id` from the item's blockers. It succeeds if that is no blocker, or does not exist."""


@runtime_checkable
class ReadErrors(Protocol):
    def get_read_error(self, item_id: str) -> str | None:
        """Return a sentence on why the last read of the item failed, such as a malformed file. It does no I/O."""


@runtime_checkable
class SubItems(Protocol):
    async def add_child(self, parent_id: str, child_id: str) -> None:
        """Make the item `child_id` a sub-item of `parent_id`. It succeeds if it is one already.

        Raises `Rejected` if the tracker or project does not allow it, or if the child has another parent.
        """


@runtime_checkable
class Attachments(Protocol):
    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        """Return the files attached to, or linked in, the description of `item` and `comments`, in that order.

        `comments` are the trusted ones of `item`; for a pull request they include those from `Forge.reviews`. Omit a
        link that leaves the tracker's own storage. A file of another repository or project is omitted too, or else
        `download_attachment` rejects it. Send no request if the arguments show that there is no attachment.
        """

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        """Return the content of `attachment`, which was just listed. Raise `Rejected` if it exceeds `max_bytes`.

        The credential goes to no other host than the tracker's, also after a redirect. See `Http.request`.
        """


@runtime_checkable
class Calls(Protocol):
    async def call(self, request: str) -> str:
        """Send `request`, which one of the adapter's tools queued, and return the response. It must be idempotent."""


@runtime_checkable
class LabelSetup(Protocol):
    async def prepare_labels(self, extra: Sequence[str], create: bool) -> Sequence[str]:
        """Return the protocol's and `extra` labels that are missing, after creating them if `create` is True.

        Raises `SettingsError`, naming the setting to rename, if two that must coexist would evict each other.
        """


@runtime_checkable
class LabelIds(Protocol):
    async def list_label_ids(self) -> Mapping[str, Sequence[str]]:
        """Return the ids of all labels, by name in lower case, read now. They reveal a label that was created anew."""


@runtime_checkable
class BoardIdentity(Protocol):
    async def get_board_uid(self) -> str:
        """Return a value, read now, that a rename keeps and that no other board has, on any server."""


@runtime_checkable
class Check(Protocol):
    async def check(self) -> None:
        """At start-up, raise `SettingsError`, naming the key, if the address, credential or project is wrong."""


@runtime_checkable
class Webhooks(Protocol):
    def authentic(self, headers: Mapping[str, str], body: bytes, secret: str) -> bool:
        """Return True if the delivery is signed with `secret`. Header names are in lower case."""


class Observer(Protocol):
    """Receives an adapter's metrics and problems, for the operator."""

    def request(self, method: str, status: int | None) -> None: ...

    def quota(self, remaining: float) -> None: ...

    def problem(self, subject: str, message: str | None) -> None:
        """Report something that a person must fix, such as a malformed file. A `message` of None clears it."""


class Unobserved:
    def request(self, method: str, status: int | None) -> None:
        """Ignore the request."""

    def quota(self, remaining: float) -> None:
        """Ignore the quota."""

    def problem(self, subject: str, message: str | None) -> None:
        """Ignore the problem."""


@dataclass(frozen=True, kw_only=True)
class Connection[Options]:
    """A client's parameters. There is one for each tracker, and one more for each agent's own credential."""

    name: str
    """The tracker's name in the fleet file. Errors call its keys `trackers.<name>.<key>`."""
    options: Options
    endpoint: str = ""
    api_key: str = field(default="", repr=False)
    labels: Labels = field(default_factory=Labels)
    trusted: Sequence[str] = ()
    """The reviewer and the `trusted` list, for trackers where a message itself is a command."""
    folder: Path = Path()
    """The base directory of relative paths."""
    read_only: bool = False
    """A dry run: not even a directory may be created."""
    is_polled: bool = True
    """False for an agent's own credential, whose client is never asked for the feed."""
    needs_issues: bool = True
    """False if the tracker is only the forge of other trackers' agents, so a repository's issues may be disabled."""
    table_repositories: Sequence[str] = ()
    """The full names in the `url` keys of this forge's `repos` tables. One may be a repository's former name."""
    list_creatable_labels: Callable[[], Sequence[str]] = tuple
    """Returns the labels that an `Organisation` may create in a repository when it needs them there."""
    now: Callable[[], float] = time.time
    observer: Observer = field(default_factory=Unobserved)


class NoOptions(Struct, frozen=True):
    pass


class Hosted(NamedTuple):
    """A git repository on a site."""

    host: str
    site: str
    """Such as `https://git.example.org`."""
    repo: str
    """Such as `acme/app`."""


class Recognised(NamedTuple):
    fit: Literal["sure", "likely", "possible"]
    """A "possible" match is used only when a person names the kind."""
    keys: Mapping[str, str]
    """The tracker's table, without `kind` and `api_key`."""


@dataclass(frozen=True, kw_only=True)
class Provider:
    """The object that a `boardmate.trackers` entry point names. Only `kind` and `connect` are required."""

    kind: str
    connect: Callable[[Connection[Any]], AbstractAsyncContextManager[Client]]
    options: type[Struct] = NoOptions
    """The keys that this kind adds to its table. A `ValueError` from `__post_init__` starts with the key's name."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The canonical key, by alternative spelling."""
    env: Mapping[str, str] = field(default_factory=dict)
    """For a key, the variable to read when the file leaves it out."""
    required: Sequence[str] = ()
    """Which of `endpoint` and `api_key` must have a value."""
    endpoint: str = ""
    labels: Labels = field(default_factory=Labels)
    """Default names, for trackers that cannot spell the usual ones."""
    traits: Traits = field(default_factory=Traits)
    quota: Quota = field(default_factory=Quota)
    tools: Sequence[str] | None = None
    """Tool packs to mount. None mounts the pack named like the kind, if there is one."""
    project_url: Callable[[Connection[Any]], str] | None = None
    recognise: Callable[[Hosted], Recognised | None] | None = None
    """For a forge: decides from the address alone whether it hosts a repository. `boardmate init` calls it."""
    has_nested_owners: bool = False
    """Whether a repository's name may have more than two segments. `recognise` then gets the whole path as `repo`, and
    may move a prefix of it to the key `endpoint`."""
    recognise_directory: Callable[[Path, Path], Mapping[str, str] | None] | None = None
    """For a board in a repository's files: given the working tree and the fleet file's directory, returns the tracker's
    table without `kind`, or None if there is no such board. `boardmate init` prefers that board to the forge's."""


def bounded(comments: Sequence[Comment], after: float | None, max_count: int, max_bytes: int) -> Missed:
    """Limit `comments` as `Recovery.missed` requires. An oversized comment loses its middle, so its marker stays."""
    later = sorted((c for c in comments if after is None or c.position > after), key=lambda c: (c.position, c.id))
    page: list[Comment] = []
    remaining_bytes = max_bytes
    for comment in later[:max_count]:
        body = comment.body.encode()
        if len(body) > remaining_bytes:
            if not page:
                half = max(1, (max_bytes - len(_TRUNCATION_MARK)) // 2)
                page.append(
                    replace(comment, body=(body[:half] + _TRUNCATION_MARK + body[-half:]).decode(errors="ignore"))
                )
            break
        page.append(comment)
        remaining_bytes -= len(body)
    return Missed(page, more=len(page) < len(later))


_TRUNCATION_MARK = b"\n\n[shortened]\n\n"
