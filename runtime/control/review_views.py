"""The views of what a person decides on: a change in review, protected changes, a plan, a host, an ignored account."""

from msgspec import Struct

from runtime.domain.model.patches import Patch
from runtime.domain.model.plans import Plan
from runtime.domain.model.review_state import CheckSummary, CiState, Mergeability


class ReviewSummary(Struct, frozen=True, kw_only=True):
    """A change in review, as the fleet last read it."""

    head: str
    """The commit that `diff`, `accept` and `request-changes` name. Empty until it is known."""
    base: str
    has_pull: bool
    ci: CiState
    """Of the required checks."""
    mergeability: Mergeability
    is_accepted: bool
    """The operator has accepted `head`, and the forge has not refused to merge it."""
    refusal: str
    """Why the forge refused to merge `head`."""


class ReviewDetail(Struct, frozen=True, kw_only=True):
    summary: ReviewSummary
    branch: str
    checks: tuple[CheckSummary, ...]
    accept_effect: str
    """What accepting does, in sentences."""
    accept_error: str | None
    """Why it cannot be accepted now."""


class ProtectedChanges(Struct, frozen=True, kw_only=True):
    """Unpushed changes for which an item is held. Releasing that hold approves exactly these."""

    head: str
    """The commit that `diff` names."""
    description: str
    is_complete: bool
    """The diff shows the whole content of every change."""


class HostRequest(Struct, frozen=True, kw_only=True):
    host: str
    reason: str
    """The agent's text."""


class ItemNeeds(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The details of what an item waits for. At most one field is set."""

    review: ReviewSummary | None = None
    protected: ProtectedChanges | None = None
    plan: Plan | None = None
    host: HostRequest | None = None


class IgnoredAccount(Struct, frozen=True, kw_only=True):
    subject: str
    """That of the `Problem` which reports it."""
    tracker: str
    account: str
    what: str
    """What was last ignored, such as `a comment on #12`."""
    at: float


class Diff(Struct, frozen=True, kw_only=True):
    head: str
    patch: Patch
    limits: str
    """The limits on the size of `patch`, as a sentence."""
