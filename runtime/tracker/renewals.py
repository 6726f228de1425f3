"""Decides which of the fleet's claims a heartbeat may renew. The workers renew the others by editing the comment."""

from runtime.domain.model.jobs import Job
from runtime.domain.model.records import Claim
from runtime.domain.rules import claims
from runtime.state.budget_ledger import BudgetLedger
from runtime.tracker.board import Board


def find_renewable_claim(board: Board, budgets: BudgetLedger, job: Job) -> Claim | None:
    """Return the confirmed claim of `job`, if it names the current status issue and an edit would add only spend."""
    note = board.mirror.find_posted_note(job.item_id, job.claim.comment_key)
    if not (note and (record := note.record) and (claim := record.claim) and claim.shared):
        return None
    if claim.state != "active" or claim.shared.issue_id != board.shared_lease.get_issue_id():
        return None
    # An unconfirmed edit means that the item may refuse writes, and then the lease must lapse.
    is_current = claim.at >= job.claim.posted_at
    is_current &= (claim.attempts, record.origin) == (job.attempt.failed_count, budgets.get_origin(job.key))
    # No feed reports that a comment was deleted. A newer claim suggests it, and the next edit detects it.
    others = claims.list_claims(board.mirror.get_record_index(job.item_id).list_notes())
    has_rival = any(each.note.position > note.position and each.note.created_at >= note.updated_at for each in others)
    return claim if is_current and not has_rival else None
