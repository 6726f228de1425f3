"""The requests of the control API. A request's tag is its path under `/api`; a query is a GET, an action a POST.

Tags and field names are public. An `item` is a display name (`12`, `#12`, `BOARD-7`) or a key (`main/12`).
"""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from runtime.control.views import ItemState
from runtime.domain.model.items import StateType
from runtime.domain.model.labels import Priority

Name = Annotated[str, Meta(max_length=300)]
Line = Annotated[str, Meta(max_length=2000)]
Text = Annotated[str, Meta(max_length=200_000)]
Names = Annotated[tuple[Name, ...], Meta(max_length=100)]
Limit = Annotated[int, Meta(ge=1, le=500)]
Offset = Annotated[int, Meta(ge=0, le=2**40)]


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Query(Request, frozen=True):
    pass


class Action(Request, frozen=True, kw_only=True):
    idempotency_key: Annotated[str, Meta(max_length=100, pattern=r"\A[!-~]*\Z")] = ""
    """A request that repeats an earlier one's key gets that one's result, and changes nothing."""


class _VersionedAction(Action, frozen=True, kw_only=True):
    """The tokens of the `ItemRow` that the person saw. The action is refused if one is outdated. None skips it."""

    version: Name | None = None
    question: Name | None = None
    hold: Name | None = None


class ItemAction(_VersionedAction, frozen=True):
    item: Name

    @property
    def is_versioned(self) -> bool:
        return (self.version, self.question, self.hold) != (None, None, None)


class GetOverview(Query, frozen=True, tag="overview"):
    pass


class GetRuns(Query, frozen=True, tag="runs"):
    item: Name = ""
    limit: Limit = 50


class GetItem(Query, frozen=True, tag="item"):
    item: Name


class GetItems(Query, frozen=True, tag="items"):
    """Lists items, the most recently changed first."""

    tracker: Name = ""
    """Empty selects every tracker."""
    state: ItemState | Literal[""] = ""
    """Empty selects every open item or, with a `search`, every item."""
    search: Name = ""
    """Words that must each be part of the title or the identifier. The item that it names comes first."""
    offset: Offset = 0
    limit: Limit = 50


class GetDiff(Query, frozen=True, tag="diff"):
    """The diff of an item in review, or of the protected changes for which it is held."""

    item: Name
    head: Name = ""
    """The query is refused if the change has another commit. Empty selects the current one."""


class GetTranscript(Query, frozen=True, tag="transcript"):
    run: Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]
    offset: Offset = 0
    last_lines: Annotated[int, Meta(ge=0, le=10_000)] = 0
    """If not 0, the lines before this many at the end are skipped."""


class GetTracking(Query, frozen=True, tag="tracking"):
    """A prefix's last state, and its next cycle number."""

    prefix: Name


class GetAnnouncements(Query, frozen=True, tag="announcements"):
    prefixes: Line = ""
    """Comma-separated. Empty selects every prefix."""
    lowest: Priority = "Low"


class GetChange(Query, frozen=True, tag="change"):
    """A long poll, which tells the dashboard when to refresh."""

    after: int = -1
    """The result of the previous call."""
    timeout: Annotated[float, Meta(ge=0, le=60)] = 15
    """Seconds after which it answers without a change, which shows that the fleet still responds."""


class RenderMarkdown(Action, frozen=True, tag="markdown"):
    """Changes nothing. It is a POST because `texts` would not fit in a URL."""

    texts: Annotated[tuple[Text, ...], Meta(max_length=200)]


class Accept(ItemAction, frozen=True, tag="accept"):
    """Accepts a change in review."""

    head: Name
    """The commit that the person saw, or the start of its id. The action is refused if the change has another."""


class RequestChanges(ItemAction, frozen=True, tag="request-changes"):
    head: Name
    text: Text


class Answer(ItemAction, frozen=True, tag="answer"):
    text: Text
    """A bare number selects that option."""


class Comment(ItemAction, frozen=True, tag="comment"):
    text: Text


class Hold(ItemAction, frozen=True, tag="hold"):
    reason: Text = ""


class Release(ItemAction, frozen=True, tag="release"):
    note: Text = ""


class Cancel(ItemAction, frozen=True, tag="cancel"):
    """Withdraws the item's offer and claim."""

    close: bool = False


class Retry(ItemAction, frozen=True, tag="retry"):
    item: Name = ""
    """Empty retries every failed write and paused executor."""
    writes: Names | None = None
    """With no `item`: the keys of the failed writes to resend. None selects all."""


class Dismiss(Action, frozen=True, tag="dismiss"):
    """Discards a failed write."""

    write: Name = ""
    """The write's key. Empty selects every failed write."""
    writes: Names | None = None
    """Limits the selection to these keys, so that a write which has failed since the person looked is kept."""


class Offer(ItemAction, frozen=True, tag="offer"):
    pass


class Add(Action, frozen=True, tag="add"):
    title: Line
    body: Text = ""
    labels: Names = ()
    tracker: Name = ""
    offer: bool = True


class Edit(ItemAction, frozen=True, tag="edit"):
    title: Line | None = None
    body: Text | None = None
    was: Text | None = None
    """The description when editing began. The edit is rejected if the description has changed since."""
    add_labels: Names = ()
    remove_labels: Names = ()
    was_title: Line | None = None
    """As `was`, for the title."""


class Unblock(ItemAction, frozen=True, tag="unblock"):
    """Removes one blocker from an item of the fleet's own board."""

    blocker: Name


class Move(ItemAction, frozen=True, tag="move"):
    to: StateType


class Pause(Action, frozen=True, tag="pause"):
    pass


class Resume(Action, frozen=True, tag="resume"):
    pause: Name | None = None
    """`Overview.pause_version`. The action is refused if the fleet has been paused again since."""


class Announce(Action, frozen=True, tag="announce"):
    message: Line
    priority: Priority = "Medium"
    body: Text = ""
    prefix: Name = ""
    """Empty means the operator's prefix."""
    repo: Name = ""
    expires: Name = ""
    """A duration, such as `4h`. If empty, the announcement stays open until it is closed."""


class CloseAnnouncement(ItemAction, frozen=True, tag="close-announcement"):
    reason: Line = ""


class _CycleAction(Action, frozen=True, kw_only=True):
    cycle: Offset | None = None
    """The latest cycle number that the person saw, or 0 for none. The action is refused if there is another."""


class StatusAction(_CycleAction, frozen=True):
    prefix: Name


class CreateStatus(StatusAction, frozen=True, tag="create-status"):
    body: Text = ""
    role: Name = ""


class UpdateStatus(StatusAction, frozen=True, tag="update-status"):
    note: Text


class CloseStatus(StatusAction, frozen=True, tag="close-status"):
    comment: Text = ""


class ReviewAnnouncements(Action, frozen=True, tag="review"):
    """Reads what an agent listens to, and closes its stale announcements."""

    prefix: Name


def describe_validation_error(error: Exception) -> str:
    """Return msgspec's `error` about a request as a sentence."""
    cause, _, field = str(error)[:300].partition(" - at `$.")
    field = field.rstrip("`")
    if limit := re.fullmatch(r"Expected `str` of length <= (\d+)", cause):
        return f"The {field} is longer than {int(limit[1]):,} characters."
    if field == "idempotency_key":
        return "The idempotency_key must be ASCII text with no spaces."
    if cause.startswith("Expected `str` matching regex"):
        return f"That is not the id of a {field}."
    return f"The {field or 'request'} is not valid: {cause[:1].lower()}{cause[1:]}."


def get_path(request_type: type[Request]) -> str:
    return f"/api/{request_type.__struct_config__.tag}"
