"""The claim comment, which is both the lease and the progress note, and is edited in place."""

from math import inf

from msgspec.structs import replace

from actors.worker.handle import JobHandle
from runtime.api import Claim, Delivered, Record, SharedLease, Urgency, get_repository_id
from runtime.domain.model.jobs import Job
from runtime.domain.model.preconditions import LeaseValid
from runtime.domain.model.writes import EditComment
from runtime.domain.rules import claims, plans, shared_leases
from runtime.domain.rules.lifecycle import get_claim_state
from runtime.domain.text import wording
from runtime.tracker.renewals import find_renewable_claim


def _get_confirmed_record(handle: JobHandle) -> Record | None:
    note = handle.board.mirror.find_posted_note(handle.item_id, handle.claim.comment_key)
    return note.record if note else None


def get_confirmed_claim(handle: JobHandle) -> Claim | None:
    """Return the job's claim as the tracker last confirmed it."""
    record = _get_confirmed_record(handle)
    return record.claim if record else None


def get_lease_status(handle: JobHandle, active_since: float) -> claims.LeaseStatus:
    return claims.get_lease_status(
        get_confirmed_claim(handle), _get_renewed_at(handle), active_since, handle.services.now()
    )


def get_lease_deadline(handle: JobHandle) -> float:
    confirmed = get_confirmed_claim(handle)
    return claims.get_lease_deadline(confirmed, _get_renewed_at(handle)) if confirmed else 0


def _get_renewed_at(handle: JobHandle) -> float:
    confirmed = get_confirmed_claim(handle)
    return handle.board.shared_lease.get_renewed_at(confirmed, handle.item_id) if confirmed else 0


def get_renewal_time(handle: JobHandle) -> float:
    """Return when the comment must be edited, unless a heartbeat renews the claim before."""
    last_write_at = handle.claim.last_write_at
    if (claim := find_renewable_claim(handle.board, handle.services.budgets, handle.job)) is None:
        return last_write_at + handle.agent.limits.lease * shared_leases.RENEWAL_FRACTION
    refresh_at = claims.get_lease_deadline(claim, inf) - claim.renewal_lease
    return min(last_write_at + claim.renewal_lease * shared_leases.FALLBACK_FRACTION, refresh_at)


def is_outranked(handle: JobHandle) -> bool:
    board = handle.board
    return claims.is_outranked(board.get_top_claim(handle.item_id), board.instance, handle.prefix, handle.claim.epoch)


def prepare_comment(handle: JobHandle) -> tuple[str, Record]:
    """Return the current text and record of the comment, and store them as posted. The caller must queue them."""
    handle.update_claim(posted_state=_format_state(handle), posted_at=handle.services.now())
    return _build_comment(handle, handle.job, handle.claim.posted_at)


def build_final_edit(handle: JobHandle, delivered: Delivered) -> EditComment:
    """Return the edit that shows the work as done, with the result `delivered`."""
    job = replace(handle.job, phase="done", delivery=replace(handle.delivery, delivered=delivered))
    return _build_edit(handle, *_build_comment(handle, job, handle.services.now()))


def update_comment(handle: JobHandle) -> None:
    """Queue an edit if the comment is out of date, or if an active lease is due for renewal."""
    state = get_claim_state(handle.job.phase)
    if handle.job.phase == "done" and _is_already_released(handle):
        return
    if (renewed_at := _get_renewed_at(handle)) > handle.claim.last_write_at and handle.claim.posted_at:
        handle.update_claim(renewed_at=renewed_at)
    is_renewal_due = state == "active" and handle.services.now() >= get_renewal_time(handle)
    if is_renewal_due or handle.claim.posted_state != _format_state(handle):
        edit = _build_edit(handle, *prepare_comment(handle))
        # A renewal that is delayed past the lease must not revive a claim that another agent is taking over.
        claim_guard = handle.build_guard(LeaseValid()) if state == "active" else handle.build_guard()
        guard, urgency = (None, Urgency.PEOPLE) if state == "released" else (claim_guard, Urgency.LEASE)
        handle.board.queue(handle.prefix, handle.item_id, edit, urgency=urgency, guard=guard, merge=edit.comment)


def _is_already_released(handle: JobHandle) -> bool:
    """Return True if the comment was released together with the summary, and no lease renewal for it is queued."""
    confirmed, queued = get_confirmed_claim(handle), handle.board.writes.list_writes(handle.item_id)
    is_released = confirmed is not None and confirmed.state == "released"
    return is_released and all(write.merge != handle.claim.comment_key for write in queued)


def _format_state(handle: JobHandle) -> str:
    """A waiting claim is never renewed, so a cost that an agent reports after it has parked must cause an edit."""
    job = handle.job
    usd = handle.services.budgets.get_item_spend(job.key).usd if job.phase == "parked" else 0
    state = f"{wording.format_claim(job)} {job.claim.question_key} {job.delivery.pull_id}{job.delivery.branch}"
    state += job.delivery.base
    if job.delivery.repository_id is not None:
        state += f" @{job.delivery.repository_id}"
    if job.claim.is_delegated:
        state += " delegated"
    if job.plan:
        state += f" {job.plan.progress.plan_key} {job.plan.progress.is_linked}"
    if job.delivery.claim_delivered:
        state += f" {job.delivery.claim_delivered!r}"
    return f"{state} ${usd}" if usd else state


def _build_edit(handle: JobHandle, text: str, record: Record) -> EditComment:
    return EditComment(record.key, handle.board.sign_text(handle.prefix, text, record))


def _build_comment(handle: JobHandle, job: Job, posted_at: float) -> tuple[str, Record]:
    state, ledger = get_claim_state(job.phase), handle.services.budgets
    delivered, answers = job.delivery.claim_delivered, job.delivery.claim_answers
    if is_outranked(handle) and (confirmed := _get_confirmed_record(handle)) and confirmed.claim:
        # An outranked claim delivers nothing, and `released` would make the next claim restart the work.
        state, delivered, answers = confirmed.claim.state, confirmed.delivered, confirmed.answers
    spend = ledger.get_item_spend(job.key)
    lease, issue_id = float(handle.agent.limits.lease), None
    if state == "active":
        issue_id = handle.board.shared_lease.get_issue_id(get_repository_id(handle.item_id))
    claim = Claim(
        instance=handle.services.instance,
        prefix=job.prefix,
        epoch=job.claim.epoch,
        state=state,
        lease=lease * shared_leases.MAX_LEASE_COUNT if issue_id else lease,
        shared=SharedLease(issue_id, lease) if issue_id else None,
        at=posted_at,
        attempts=job.attempt.failed_count,
        check_failures=job.attempt.check_failures,
        spend=replace(spend, seconds=int(spend.seconds)),
        question=job.claim.question_key,
        pull=job.delivery.pull_id,
        branch=job.delivery.branch,
        base=job.delivery.base,
        repository_id=job.delivery.repository_id,
        plan=plans.remove_states(job.plan.progress) if job.plan and state != "released" else None,
        is_delegated=job.claim.is_delegated,
        item_uid=handle.board.mirror.get_derived_uid(handle.item_id),
    )
    usage, origin = ledger.build_usage(job.key), ledger.get_origin(job.key)
    record = Record(
        key=job.claim.comment_key, claim=claim, usage=usage, origin=origin, delivered=delivered, answers=answers
    )
    return wording.format_claim(job), record
