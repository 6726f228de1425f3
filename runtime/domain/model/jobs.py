"""The stored state of a claimed item: its claim, its attempt and its delivery."""

from typing import Literal

from msgspec import Struct

from runtime.domain.model.attachments import AttachmentState
from runtime.domain.model.mirror import split_key
from runtime.domain.model.outcomes import Failure, Finished, Outcome
from runtime.domain.model.patches import Patch
from runtime.domain.model.plans import Plan, PlanProgress
from runtime.domain.model.pulls import CommitIdentity, PullSource
from runtime.domain.model.records import CheckFailures, Delivered, Question
from runtime.domain.model.review_state import Acceptance, ReviewState
from runtime.domain.model.runs import SavedSession

Phase = Literal[
    "offered",
    "queued",
    "working",
    "publishing",
    "retrying",
    "suspended",
    "parked",
    "planned",
    "review",
    "held",
    "done",
    "released",
]


class Answer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A person's answer, until it is stored as a decision record."""

    question: Question
    text: str
    who: str
    link: str = ""
    scope: Literal["repo", "item"] = "repo"
    confirmed: bool = False
    """The agent confirmed it with `remember`."""
    is_host_approved: bool = False
    """It allowed `question.host`."""


class JobClaim(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The ownership of the item, and the question or hold that it waits on."""

    epoch: int = 0
    comment_key: str = ""
    """The write key of the claim comment."""
    is_won: bool = False
    """The job has owned the item at some time."""
    is_inherited: bool = False
    """The pull request may have comments from before the job knew of it, as under an earlier claim."""
    is_delegated: bool = False
    """See `Claim.is_delegated`."""
    active_since: float = 0
    """A confirmation of the lease from before this time does not count."""
    posted_state: str = ""
    """What the last queued version of the claim comment shows."""
    posted_at: float = 0
    renewed_at: float = 0
    """The last renewal by a heartbeat that the worker has seen."""
    question_key: str = ""
    """The write key of the open question."""
    question: Question | None = None
    """The last question, whether open or not."""
    hold_key: str = ""
    """The key of the write with which the fleet itself placed the hold."""
    approved_hosts: tuple[str, ...] = ()
    """The hosts approved under this claim. The thread has the earlier ones."""
    reused_answers: tuple[str, ...] = ()
    """The claim comment's lines on the answers that `ask` took from memory."""

    @property
    def last_write_at(self) -> float:
        """When the claim was last edited or renewed, as far as the worker knows."""
        return max(self.posted_at, self.renewed_at)

    @property
    def awaits_repository(self) -> bool:
        """True if the open question is the fleet's own, about the item's repository."""
        return bool(self.question_key and self.question and self.question.repository_ids is not None)


class JobAttempt(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The input and the result of the agent's runs."""

    item_text: tuple[str, str] | None = None
    """The title and description that the agent was given. No label authorizes an outsider's later edits."""
    is_author_trusted: bool = False
    """The item's author was trusted at the last prompt, so edits reach the agent."""
    has_pending_edit: bool = False
    """`item_text` contains an edit, and no run that read it has succeeded yet."""
    run_serial: int = 0
    """The number of runs. It is never reset, so the write keys of different runs differ."""
    failed_count: int = 0
    """The failed attempts that count against `item_attempts`."""
    failures: tuple[Failure, ...] = ()
    """The failures since the last successful run."""
    check_failures: CheckFailures | None = None
    """Kept until the required checks pass, or a person removes a hold."""
    refunded_signature: str = ""
    """The signature of the failures that were attributed to the executor."""
    postponement_count: int = 0
    provider_fault_count: int = 0
    """Consecutive runs that ended in a `ProviderFault`."""
    retry_at: float = 0
    executor: str | None = None
    """The executor of the last run, which owns `session`."""
    session: SavedSession | None = None
    outcome: Outcome | None = None
    """How the last run ended, until the worker has acted on that."""
    rejected_run: tuple[int, Finished] | None = None
    """The serial and outcome of the last run whose push was rejected, in case the remote proves to be at fault."""
    feedback: str = ""
    """Text for the next prompt, such as failed checks or a conflict."""
    needs_base_merge: bool = False
    answer: Answer | None = None
    decision_files: dict[str, str] = {}
    """The decision records to commit with the work, by file name."""
    assumptions: tuple[str, ...] = ()
    attachments: AttachmentState = AttachmentState()
    is_plan_busy: bool = False
    """The worker is acting on an approval or on a plan's children, so `--once` must not exit yet."""


class JobDelivery(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The verified commit, its push and its pull request."""

    is_verified: bool = False
    verify_needs_budget: bool = False
    """A model call by `verify` or a commit hook was refused, so the check waits for a budget as a run would."""
    has_changes: bool = False
    reverts_branch: bool = False
    head: str = ""
    """The commit that was verified."""
    branch: str = ""
    """See `Claim.branch`."""
    base: str = ""
    """See `Claim.base`."""
    repository_id: str | None = None
    """See `Claim.repository_id`."""
    author: CommitIdentity | None = None
    """The identity of the agent's account on the forge."""
    excluded_paths: tuple[str, ...] = ()
    """Dependencies and build output that `head` omits."""
    protected_changes: tuple[str, ...] = ()
    """The changes in `head` that a person must approve, which the next two fields describe."""
    approval_request: str = ""
    approval_patch: Patch | None = None
    requested_approval: tuple[str, ...] = ()
    """The changes that the current hold describes. Removing the hold approves them."""
    approved_changes: tuple[str, ...] = ()
    pushed_head: str = ""
    """The commit that was last pushed, whether finished or not."""
    pull_head: str = ""
    """The commit that was last published in the pull request."""
    delivered: Delivered | None = None
    """Set once the summary is posted, so that only the hand-off remains."""
    last_delivered: Delivered | None = None
    """The item's latest delivery, also under an earlier claim. A new round does not clear it."""
    claim_delivered: Delivered | None = None
    """The delivery that the claim comment records."""
    claim_summary: str = ""
    """The summary that the claim comment shows, for a hand-off with no pull request."""
    claim_answers: tuple[str, ...] = ()
    """The comments that reviews and thread replies answered, which the claim comment records with the delivery."""
    pull_id: str = ""
    pull_url: str = ""
    is_offered_pull: bool = False
    """The item is itself a person's pull request, and the work is pushed to its branch."""
    pull_source: PullSource | None = None
    """For an offered pull request: its branch and base, as of the last attempt."""
    pull_write_key: str = ""
    """The key of the last write that was queued to open a pull request."""
    has_made_draft: bool = False
    """This job has made the pull request a draft, for a hand-off that may have been interrupted."""
    reviews_after: float = 0
    """Reviews from before this time were handled under an earlier claim."""
    handled_problems: tuple[str, ...] = ()
    """Digests of the failed checks and conflicts that were reported to the agent."""
    review: ReviewState = ReviewState()
    acceptance: Acceptance | None = None


class JobPlan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The approved plan of which the item is the parent."""

    approved: Plan | None
    """None if the job was recovered, and the plan's comment had been deleted or altered."""
    progress: PlanProgress
    answers: tuple[str, ...] = ()
    """The comments that approved it."""
    needs_run: bool = False
    """The agent must respond to a comment before the plan goes on."""


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    """Distinguishes this job from any other on the item. Its write keys start with it."""
    key: str
    item_identity: str = ""
    """`Mirror.get_item_identity` of the item that was claimed. Empty while that is unknown."""
    prefix: str
    phase: Phase = "offered"
    reason: str = ""
    """Why the job is in `phase`, for people."""
    since: float = 0
    """When it entered `phase`."""
    stale_reason: str | None = None
    """Why the job no longer matches the board. Its worker ends it with no write and no push."""
    claim: JobClaim = JobClaim()
    attempt: JobAttempt = JobAttempt()
    delivery: JobDelivery = JobDelivery()
    plan: JobPlan | None = None

    @property
    def is_waiting_for_children(self) -> bool:
        return self.plan is not None and not self.plan.needs_run

    @property
    def has_verified_work(self) -> bool:
        return isinstance(self.attempt.outcome, Finished) and self.delivery.is_verified

    @property
    def current_review(self) -> ReviewState:
        """`delivery.review` if it was read after the last run, and otherwise the defaults."""
        review = self.delivery.review
        is_current = (review.run_serial, review.pull_id) == (self.attempt.run_serial, self.delivery.pull_id)
        return review if is_current else ReviewState()

    @property
    def review_head(self) -> str:
        """The commit in review, as far as it is known."""
        return self.current_review.head or self.delivery.head

    @property
    def tracker(self) -> str:
        return split_key(self.key)[0]

    @property
    def item_id(self) -> str:
        return split_key(self.key)[1]
