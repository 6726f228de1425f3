"""The details of what waits for a person. They come from the stored jobs, so they need no request."""

from collections.abc import Sequence

from runtime.control.fleet import Fleet
from runtime.control.review_views import HostRequest, IgnoredAccount, ItemNeeds, ProtectedChanges, ReviewSummary
from runtime.control.views import MAX_ROWS
from runtime.domain.model.jobs import Job
from runtime.domain.rules import host_requests, merging
from runtime.domain.text.formatting import truncate_to_line
from runtime.domain.text.masking import mask_strings


def map_item_needs(fleet: Fleet, jobs: Sequence[Job]) -> dict[str, ItemNeeds]:
    """Return the details of those `jobs` that the overview may list, by item key."""
    listed = [job for job in jobs if job.delivery.requested_approval]
    for phase in ("parked", "review"):
        listed += [job for job in jobs if job.phase == phase][:MAX_ROWS]
    pairs = ((job.key, build_item_needs(fleet, job)) for job in listed)
    return {key: needs for key, needs in pairs if needs != ItemNeeds()}


def build_item_needs(fleet: Fleet, job: Job | None) -> ItemNeeds:
    if job and job.phase == "review":
        return ItemNeeds(review=build_review_summary(job))
    if job and (protected := find_protected_changes(job)):
        return ItemNeeds(protected=protected)
    if job and job.phase == "parked" and (question := job.claim.question):
        host = HostRequest(host=question.host, reason=host_requests.parse_reason(question)) if question.host else None
        needs: ItemNeeds = mask_strings(ItemNeeds(plan=question.plan, host=host), fleet.settings.secrets)
        return needs
    return ItemNeeds()


def build_review_summary(job: Job) -> ReviewSummary:
    state = job.current_review
    return ReviewSummary(
        head=job.review_head,
        base=state.base,
        has_pull=bool(job.delivery.pull_id),
        ci=state.ci,
        mergeability=state.mergeability,
        is_accepted=merging.is_accepted(job, job.review_head) and not state.refusal,
        refusal=state.refusal,
    )


def find_protected_changes(job: Job) -> ProtectedChanges | None:
    delivery = job.delivery
    if job.phase != "held" or not delivery.requested_approval or delivery.approval_patch is None:
        return None
    description = truncate_to_line(delivery.approval_request.partition("\n")[0], 1000)
    return ProtectedChanges(
        head=delivery.head, description=description, is_complete=delivery.approval_patch.is_complete
    )


def list_ignored_accounts(fleet: Fleet) -> list[IgnoredAccount]:
    return [
        IgnoredAccount(
            subject=truncate_to_line(f"{board.name}: {member.subject}", 1000),
            tracker=board.name,
            account=truncate_to_line(member.account, 100),
            what=member.description,
            at=member.ignored_at,
        )
        for board in fleet.boards
        for member in board.ignored_members.list_reported()
    ]
