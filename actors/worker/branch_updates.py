"""Brings an outdated pull request up to date in its turn. The rules are in `runtime.domain.rules.merge_order`."""

from actors.worker.pull_handle import PullHandle, build_sibling, list_siblings, request_polls
from runtime.domain.model.writes import UpdateBranch
from runtime.domain.rules import merge_order
from runtime.domain.text import merge_wording

SETTLE_INTERVALS = 2
"""For this many `ci_interval`s the first in line waits, so that its siblings can find their conflicts and approvals."""


def take_turn(review: PullHandle) -> bool:
    """Return True if the outdated pull request has the turn now. Otherwise it is recorded as waiting."""
    handle, now = review.handle, review.handle.services.now()
    siblings, settle_time = list_siblings(handle, review.repo), SETTLE_INTERVALS * review.repo.ci_interval
    in_review = [sibling for sibling in siblings if sibling.job.phase == "review"]
    predecessor = merge_order.find_predecessor(build_sibling(handle, handle.job), siblings, now)
    if (outdated_at := review.state.outdated_at) is None or (review.state.has_predecessor and not predecessor):
        outdated_at = now
        if not any(now < (sibling.state.outdated_at or 0) + settle_time for sibling in in_review):
            request_polls(handle, in_review)
    review.update_state(outdated_at=outdated_at, has_predecessor=bool(predecessor))
    if predecessor:
        review.waiting_for.append(f"its turn after {predecessor.job.delivery.pull_url}")
        return False
    if in_review and now < outdated_at + settle_time:
        review.is_change_expected = True
        return False
    review.update_state(outdated_at=None, has_turn=True, turn_at=now)
    return True


async def update_behind_branch(review: PullHandle) -> None:
    """Have the forge update the branch, unless that would be undone or repeated to no purpose."""
    handle, now = review.handle, review.handle.services.now()
    if refusal := review.forge.writes.get_failure(key := review.update_key):
        review.report_refusal(merge_wording.format_update_refusal(refusal.reason), key)
    is_due = review.can_update() and not review.has_notice(f"{key}-refused") and _is_update_allowed(review)
    if is_due and review.state.is_approved:  # its update costs an approval, which the next merge would waste
        if take_turn(review):
            await _send_update(review)
        return
    review.update_state(outdated_at=None)
    if is_due and not merge_order.find_imminent_merge(list_siblings(handle, review.repo), now):
        await _send_update(review)


async def rerun_checks(review: PullHandle) -> None:
    """Have the forge update the branch, so that its checks run with a base that has recovered."""
    if _is_update_allowed(review):
        await _send_update(review)


def request_new_approval(review: PullHandle) -> None:
    """Tell the people whose approval the fleet's update has outdated, once for each approval."""
    verdicts, state = review.snapshot.verdicts, review.state
    is_updated = state.update_count and state.updated_head != review.pull.head
    if review.repo.merge == "approved" and is_updated and not verdicts.approvals:
        notes = verdicts.outdated_approvals
        if any(note.verdict and note.verdict.commit == state.updated_head for note in notes):
            text = merge_wording.format_approval_request([note.author for note in notes])
            review.post_notice(text, review.compute_key("approval", state.updated_head))


def _is_update_allowed(review: PullHandle) -> bool:
    return merge_order.is_update_due(review.state, review.handle.services.now()) and not review.find_write_obstacle()


async def _send_update(review: PullHandle) -> None:
    handle, before = review.handle, review.state
    review.update_state(
        updated_head=review.pull.head,
        updated_at=handle.services.now(),
        update_count=before.update_count + 1,
        update_run_serial=handle.attempt.run_serial,
    )
    result = await review.send_write(UpdateBranch(review.pull.head), review.update_key)
    if result.sent:
        handle.log_decision("branch updated", f"{review.pull.url} lacked commits of {review.pull.base}", quiet=True)
    else:
        review.update_state(updated_head="")
