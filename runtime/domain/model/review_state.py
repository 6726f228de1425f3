"""What a job remembers about its pull request or branch. A takeover starts with the defaults, which are safe."""

from typing import Literal

from msgspec import Struct

CiState = Literal["passed", "failed", "pending", "none", "unknown"]
Mergeability = Literal["clean", "conflicted", "behind", "draft", "merged", "deleted", "unknown"]
"""`merged` and `deleted` describe a branch that has no pull request."""


class CheckSummary(Struct, frozen=True, kw_only=True):
    name: str
    state: Literal["pending", "success", "failure", "cancelled", "missing"]
    summary: str = ""
    url: str = ""
    is_required: bool = True


class Acceptance(Struct, frozen=True):
    """The operator's approval of one commit. It is never read from the tracker, so no post can forge it."""

    head: str
    base: str
    """The branch that it was to be merged into. Empty if that was not known yet."""
    key: str
    """Differs for each acceptance, so that accepting again retries a refused merge."""


class ReviewState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Times are by the local clock. The jobs of one repository read each other's, to take turns."""

    pull_id: str = ""
    """The pull request that the other fields describe."""
    base: str = ""
    head: str = ""
    head_seen_at: float = 0
    run_serial: int = 0
    """`JobAttempt.run_serial` at the last read. After a later run, `head` and the next six fields are out of date."""
    base_commit: str = ""
    ci: CiState = "unknown"
    checks: tuple[CheckSummary, ...] = ()
    mergeability: Mergeability = "unknown"
    merge_obstacles: tuple[str, ...] = ()
    """What a merge of `head` would wait for on the pull request itself, once it is approved."""
    refusal: str = ""
    """Why the forge refused the last merge of `head`."""
    waiting_for: tuple[str, ...] = ()
    """What the pull request waits for, as noun phrases for people."""
    notice_keys: tuple[str, ...] = ()
    """The keys of the latest notices on the pull request, so that one which a person deletes is not posted again."""

    shared_failures: tuple[str, ...] = ()
    """Digests of the failed checks that the base branch shared."""
    failing_base: str = ""
    """The commit of the base branch that first shared them."""

    is_approved: bool = False
    """A person has approved this head or an earlier one, and nobody requests changes."""
    outdated_at: float | None = None
    """Set while it waits for its turn to resolve a conflict or be updated: when that began, or it became first."""
    has_predecessor: bool = False
    has_turn: bool = False
    turn_at: float = 0
    """When its last turn began."""
    ready_at: float | None = None
    """Since when only running checks or the forge have kept the fleet from merging it."""

    updated_head: str = ""
    """The head at which the forge was last asked to update the branch."""
    updated_at: float = 0
    update_count: int = 0
    """The updates since the agent's last run or a person's last approval."""
    update_run_serial: int = 0
    """`JobAttempt.run_serial` at the last update."""

    merge_head: str = ""
    """The head that the forge was asked to merge, until that request is known to have ended."""
    merge_key: str = ""
    """The key of the last merge write."""
    merge_base: str = ""
    """The commit of the base branch when that write was queued."""
    refusal_count: int = 0
    """How often the forge has refused `merge_key`."""
    is_merge_scheduled: bool = False
    """The forge has confirmed that it scheduled `merge_head`."""
