"""Polls an open pull request until it needs the agent again, or is merged or closed."""

from functools import partial

import anyio
from msgspec.structs import replace

from actors.worker import branch_updates, failed_checks, merging, offered_pull
from actors.worker.handle import JobHandle
from actors.worker.own_pull import fetch_current_pull
from actors.worker.pull_handle import PullHandle, list_siblings, request_polls, update_review_state
from runtime.api import (
    Board,
    CheckResult,
    Forge,
    ItemChanged,
    Message,
    NotFound,
    Rejected,
    Tick,
    retry_while_unavailable,
)
from runtime.domain.model.messages import PullPollRequested
from runtime.domain.model.review_state import ReviewState
from runtime.domain.model.settings import RepoSettings
from runtime.domain.model.writes import MergeOperation
from runtime.domain.rules import acceptance
from runtime.domain.rules.checks import CheckStatus
from runtime.domain.rules.lifecycle import EventKind, LifecycleEvent
from runtime.domain.rules.merge_order import MAX_UNAPPROVED_UPDATES, TURN_TIMEOUT
from runtime.domain.rules.merging import FIRST_CHECK_TIMEOUT, is_accepted, is_merge_enabled, list_merge_obstacles
from runtime.domain.text.masking import mask_strings
from runtime.tracker.forge.checks import describe_failed_checks
from runtime.tracker.forge.clients import get_forge_client
from runtime.tracker.forge.merge_conditions import PullReader

MAX_INTERVAL_FACTOR = 10
"""The poll interval of an unchanged pull request grows to this multiple of `ci_interval`."""
CONFLICT_FEEDBACK = "The pull request conflicts with the base branch, which is now merged into your workspace."


class ReviewPoller:
    def __init__(self, handle: JobHandle) -> None:
        self._handle = handle
        self._poll_requested = anyio.Event()
        self._is_change_expected = self._was_unscheduled = False
        self._reader: PullReader | None = None

    def handle_message(self, message: Message) -> None:
        """The feed reports a pull request's comments and labels, but never its checks or conflicts."""
        handle, repo = self._handle, self._handle.services.boards.get_repo(self._handle.prefix, self._handle.key)
        is_pull_changed = message == ItemChanged(handle.services.boards.get_pull_key(handle.job) or "")
        # Any other message may be about a blocker or a pause, which ends or allows a merge.
        state = handle.delivery.review
        is_merging = repo and is_merge_enabled(repo, handle.job, state.head) and state.is_approved
        may_affect_merge = is_merging and not isinstance(message, Tick)
        if is_pull_changed or may_affect_merge or isinstance(message, PullPollRequested):
            self._poll_requested.set()

    async def wait_for_event(self) -> LifecycleEvent | None:
        handle, boards, factor = self._handle, self._handle.services.boards, 1.0
        while True:
            forge, repo = boards.get_forge(handle.prefix), boards.get_repo(handle.prefix, handle.key)
            if not (forge and repo and handle.delivery.pull_id and isinstance(forge.get_client(handle.prefix), Forge)):
                return None
            self._poll_requested = anyio.Event()
            try:
                if event := await retry_while_unavailable(partial(self._poll_pull, forge, repo)):
                    return event
            except Rejected:
                update_review_state(handle, outdated_at=None, ready_at=None)  # or its siblings would wait for it
            with anyio.move_on_after(repo.ci_interval * factor):
                await self._poll_requested.wait()
            max_factor = 2 if self._is_change_expected else MAX_INTERVAL_FACTOR
            factor = 1 if self._poll_requested.is_set() else min(factor * 1.5, max_factor)

    async def _poll_pull(self, forge: Board, repo: RepoSettings) -> LifecycleEvent | None:
        handle = self._handle
        if forge.repositories.get_skip_reason(repo.repository_id):  # a hidden pull request would count as deleted
            return None
        if any(
            isinstance(each.operation, MergeOperation) for each in forge.writes.list_writes(handle.delivery.pull_id)
        ):
            await forge.writes.wait_until_empty(handle.delivery.pull_id)  # or this poll would predate their effect
        try:  # the client is looked up each time: a review may last for weeks, and so outlast a token
            pull = await fetch_current_pull(handle, forge)
        except NotFound:
            return self._end_review(repo, EventKind.ABANDONED, "its pull request was deleted")
        if reason := await offered_pull.find_ending(handle, pull):
            kind = EventKind.OFFERED_PULL_MERGED if pull.state == "merged" else EventKind.OWNERSHIP_LOST
            return self._end_review(repo, kind, reason)
        if pull.state == "merged":
            return self._end_review(repo, EventKind.MERGED, f"{pull.url} was merged")
        if pull.state == "closed":
            reason = f"its pull request {pull.url} was closed without being merged"
            return self._end_review(repo, EventKind.ABANDONED, reason)
        # A pull request that leaves the queue by being merged may be shown as open for a moment.
        is_unscheduled = handle.delivery.review.is_merge_scheduled and not pull.is_merge_scheduled
        self._was_unscheduled = is_unscheduled and not self._was_unscheduled
        if self._was_unscheduled:
            return None
        self._reader = self._reader or PullReader(handle.services.boards, forge)
        review = PullHandle(handle, forge, repo, await self._reader.read_snapshot(handle.job, repo, pull))
        _record_snapshot(review)
        handle.update_claim(is_inherited=False)
        if event := await _find_feedback(review):
            return event
        await merging.reconcile_merge(review)
        _record_waiting(review)
        self._is_change_expected = review.is_change_expected or _is_check_expected(review)
        if review.is_write_dropped:  # the outbox read something newer, and settling the write has requested a poll
            self._reader = None
            await anyio.sleep(repo.ci_interval)
        return None

    def _end_review(self, repo: RepoSettings, kind: EventKind, reason: str) -> LifecycleEvent:
        handle = self._handle
        siblings = list_siblings(handle, repo)
        merging.discard_refusal(handle)
        handle.update_delivery(review=ReviewState(pull_id=handle.delivery.pull_id))
        request_polls(handle, [sibling for sibling in siblings if sibling.state.outdated_at is not None])
        return LifecycleEvent(kind, reason)


def _record_snapshot(review: PullHandle) -> None:
    handle, now = review.handle, review.handle.services.now()
    (pull, verdicts, checks, _), secrets = review.snapshot, handle.services.settings.secrets
    if (state := review.state).pull_id != pull.id:
        is_inherited_merge = handle.claim.is_inherited and pull.is_merge_scheduled and review.repo.merge == "approved"
        state = ReviewState(pull_id=pull.id, merge_head=pull.head if is_inherited_merge else "")
    if is_accepted(handle.job, state.head) and not is_accepted(handle.job, pull.head, pull.base):
        handle.update_delivery(acceptance=None)
        handle.log_decision("acceptance ended", f"the pull request would now merge {pull.head[:12]} into {pull.base}")
    if state.head != pull.head:
        merging.discard_refusal(handle)
        state = replace(state, head=pull.head, head_seen_at=now, refusal="")
    is_approved_since = verdicts.is_approved and pull.head != state.updated_head
    if is_approved_since or handle.attempt.run_serial != state.update_run_serial:
        state = replace(state, update_count=0)
    # Some forges update a branch in the background, and until then it is still behind.
    is_updating = state.update_count and pull.head == state.updated_head and review.can_update()
    is_outdated = pull.conflicted or (pull.is_behind and not is_updating)
    # A forge may dismiss an approval because of the commit that this turn added, which must not end the turn.
    is_approved = bool(verdicts.is_approved or verdicts.outdated_approvals) or (state.is_approved and state.has_turn)
    state = replace(
        state,
        base=pull.base,
        run_serial=handle.attempt.run_serial,
        base_commit=pull.base_commit,
        ci=acceptance.get_ci_state(checks),
        checks=acceptance.summarize_checks(CheckStatus(**mask_strings(checks._asdict(), secrets))),
        mergeability=acceptance.get_mergeability(pull),
        merge_obstacles=tuple(list_merge_obstacles(review.snapshot, needs_approval=False)),
        is_approved=is_approved and not verdicts.change_requests,
        outdated_at=state.outdated_at if is_outdated else None,
        has_turn=state.has_turn and not is_outdated and now < state.turn_at + TURN_TIMEOUT,
    )
    handle.update_delivery(review=state)
    if checks.is_passed:
        handle.update_attempt(check_failures=None)


async def _find_feedback(review: PullHandle) -> LifecycleEvent | None:
    """Return an event if failed checks or a conflict need a run now. Otherwise update the branch, if it needs that."""
    pull, failures = review.pull, await failed_checks.classify_failures(review)
    is_new_conflict = pull.conflicted and not review.is_handled(review.compute_digest("conflict"))
    # A run that starts for any other reason resolves the conflict too.
    review.handle.update_attempt(needs_base_merge=is_new_conflict)
    can_update = review.can_update() and review.state.update_count < MAX_UNAPPROVED_UPDATES
    can_rerun = is_new_conflict or (can_update and not pull.conflicted)
    failed = failures.own if can_rerun else (*failures.own, *failures.outdated)
    if failed or (is_new_conflict and branch_updates.take_turn(review)):
        return await _store_feedback(review, failed, has_conflict=is_new_conflict)
    branch_updates.request_new_approval(review)
    if pull.is_behind and not (pull.conflicted or pull.is_merge_scheduled or failures.outdated):
        await branch_updates.update_behind_branch(review)
    elif not is_new_conflict:
        review.update_state(outdated_at=None)
        if failures.outdated:
            await branch_updates.rerun_checks(review)
    return None


async def _store_feedback(review: PullHandle, failed: tuple[CheckResult, ...], *, has_conflict: bool) -> LifecycleEvent:
    """Store the `failed` checks and the conflict for the next prompt, so that neither is reported again."""
    handle, feedback = review.handle, []
    details = await describe_failed_checks(
        get_forge_client(review.forge, handle.prefix, Forge, review.repo.repository_id), failed
    )
    await review.forge.fetch([review.pull.id])  # a hold on it may be newer than the last poll
    if has_conflict:
        review.mark_handled(review.compute_digest("conflict"))
        feedback.append(CONFLICT_FEEDBACK)
    if failed:
        feedback.append(failed_checks.record_failures(review, failed, details))
    handle.update_attempt(feedback="\n\n".join(feedback))
    return LifecycleEvent(EventKind.FEEDBACK, feedback[0].partition("\n")[0])


def _record_waiting(review: PullHandle) -> None:
    """With `merge = "manual"`, a person decides whether the pull request needs an approval."""
    is_manual = not is_merge_enabled(review.repo, review.handle.job, review.pull.head)
    obstacles = list_merge_obstacles(review.snapshot, needs_approval=not is_manual)
    if is_manual:
        obstacles.append("a person's merge" if review.snapshot.verdicts.approvals else "a person's review")
    review.update_state(waiting_for=(*obstacles, *review.waiting_for))


def _is_check_expected(review: PullHandle) -> bool:
    checks, head_age = review.snapshot.checks, review.handle.services.now() - review.state.head_seen_at
    is_unreported = checks.missing or (checks.is_absent and review.snapshot.verdicts.is_approved)
    return bool(checks.running or (is_unreported and head_age < FIRST_CHECK_TIMEOUT))
