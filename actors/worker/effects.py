"""The effects in the lifecycle table. None of them awaits, so each is committed together with its transition."""

from collections.abc import Callable

from msgspec.structs import replace

from actors.worker.claim_comment import is_outranked
from actors.worker.facts import list_answers
from actors.worker.handle import JobHandle
from actors.worker.merging import cancel_merge
from actors.worker.parking import add_question_marks, find_old_assignees, remove_question_marks
from actors.worker.plan_approval import accept_plan, has_room
from actors.worker.plan_delivery import request_run, stop_plan
from actors.worker.summary import is_posted_on_pull
from runtime.agent.holds import apply_hold
from runtime.agent.host_access import approve_host
from runtime.api import Change, Delivered, Record, format_code_block, truncate_text
from runtime.domain.model.jobs import Answer
from runtime.domain.model.outcomes import Asked, Failed, Failure, Finished, HoldRequested
from runtime.domain.model.preconditions import ItemOpen
from runtime.domain.model.writes import DeleteComment
from runtime.domain.rules import escalation, host_requests, ladder, revisions
from runtime.domain.rules.identity import get_claim_ownership
from runtime.domain.rules.lifecycle import Effect
from runtime.domain.text import wording
from runtime.domain.text.formatting import compute_problem_signature
from runtime.tracker.repo_resolver import find_pinning_claim

MAX_ANSWER_LENGTH = 16_000
MAX_FAILURES = 20


def restore_job(handle: JobHandle, reason: str) -> None:
    """Continue the work of earlier claims. A job that has had a run takes only the branch from the thread."""
    recovered, delivery = handle.read_recovered_job(), handle.delivery
    handle.update_claim(is_won=True)
    handle.update_delivery(branch=delivery.branch or recovered.branch)
    if handle.attempt.run_serial:
        return
    if (earlier := find_pinning_claim(handle.board, handle.item_id)) and earlier.state != "released":
        handle.update_delivery(repository_id=earlier.repository_id)
    handle.update_delivery(
        base=delivery.base or recovered.base,
        last_delivered=recovered.last_delivered,
        reviews_after=recovered.reviews_after,
        handled_problems=recovered.handled_problems or delivery.handled_problems,
        pull_id=recovered.pull_id or delivery.pull_id,
        pull_url=recovered.pull_url or delivery.pull_url,
    )
    if recovered.plan and not handle.job.plan:
        handle.save_job(replace(handle.job, plan=recovered.plan))
    if not recovered.is_inherited:
        return
    _restore_claim_summary(handle)
    handle.update_attempt(failed_count=recovered.failed_count, check_failures=recovered.check_failures)
    handle.update_claim(is_inherited=True)
    if recovered.question or recovered.delivered:
        handle.update_claim(question_key=recovered.question_key, question=recovered.question or handle.claim.question)
        handle.update_delivery(delivered=recovered.delivered)
    if handle.claim.question_key and not handle.item.has(handle.board.labels.needs_input):
        add_question_marks(handle)  # the earlier claim ended between the question and the label
    if recovered.plan and not handle.claim.question_key and handle.item.has(handle.board.labels.needs_input):
        remove_question_marks(handle)  # it ended between the approval and the label


def _restore_claim_summary(handle: JobHandle) -> None:
    """A job that has adopted its instance's claim comment must not remove the delivery from it."""
    note = handle.board.mirror.find_posted_note(handle.item_id, handle.claim.comment_key)
    if note and note.record and note.record.delivered:
        handle.update_delivery(
            claim_delivered=note.record.delivered,
            claim_summary=wording.get_claim_summary(note.text),
            claim_answers=note.record.answers,
        )


def withdraw_claim(handle: JobHandle, reason: str) -> None:
    """The loser of an election deletes its comment, and changes nothing that another claim owns."""
    board, claim = handle.board, handle.claim
    if claim.comment_key:
        board.queue(handle.prefix, handle.item_id, DeleteComment(claim.comment_key))
    top = board.get_top_claim(handle.item_id)
    # The label may be applied before the claim is won, and no later claim removes it from a closed or reassigned item.
    is_reassigned = get_claim_ownership(handle.item, board.get_identity(handle.prefix)) == "other"
    if claim.is_won or ((is_reassigned or not handle.item.open) and top and top.key == claim.comment_key):
        stop_plan(handle, reason)
        remove_labels(handle, reason)
    discard_claim(handle, reason)


def discard_claim(handle: JobHandle, reason: str) -> None:
    """A lapsed claim is not renewed: another agent may be taking it over, and only an election decides that."""
    handle.update_claim(comment_key="")


def park_job(handle: JobHandle, reason: str) -> None:
    board, asked, item = handle.board, handle.attempt.outcome, handle.item
    assert isinstance(asked, Asked)
    key, text = handle.get_write_key("question"), wording.format_question(asked)
    revision = revisions.compute_revision(item.title, item.body) if handle.attempt.is_author_trusted else ""
    question = replace(asked.question, assignees=item.assignees, revision=revision)
    record = Record(key=key, question=question, answers=asked.answers, notice=question.plan is not None)
    board.say(handle.prefix, handle.item_id, text, record, guard=handle.build_guard(ItemOpen()))
    handle.services.comments.remove_pending(handle.key, handle.prefix, asked.answers)
    handle.update_attempt(outcome=None, answer=None, failures=(), feedback="")
    handle.update_claim(question_key=key, question=question)
    if asked.approver and question.plan and has_room(handle, question.plan):
        accept_plan(handle, question.plan, asked.approver)
        return
    add_question_marks(handle)
    is_shared_account = not board.get_identity(handle.prefix).two_account  # the tracker then notifies nobody
    event = "proposes a plan" if question.plan else "has a question"
    handle.add_nudge(key, event, text, is_required=is_shared_account, item=handle.key)


def unpark_job(handle: JobHandle, reason: str) -> None:
    question, notes, identity = handle.claim.question, list_answers(handle), handle.board.get_identity(handle.prefix)
    assert question is not None
    is_approved = bool(notes) and host_requests.is_approval(
        notes[-1].text, question, (identity.handle, identity.account)
    )
    if is_approved and question.host:  # before the label is removed, so that a rebuilt store finds one of the two
        approve_host(handle, question.host, notes[-1].author)
    remove_question_marks(handle)
    handle.update_claim(question_key="")
    if question.repository_ids is not None:  # no agent asked it, and its answer holds only for this item
        return
    if notes:
        last = notes[-1]
        text = "\n\n".join(ladder.expand_option_number(note.text, question.options) for note in notes[-10:])
        text = truncate_text(text, MAX_ANSWER_LENGTH, last.url)
        answer = Answer(question=question, text=text, who=last.author, link=last.url, is_host_approved=is_approved)
        handle.update_attempt(answer=answer)
    else:  # an edit resumed the job, so there is no decision to record
        feedback = "Nobody has replied to your question, but the item was edited. Ask again if that does not answer:"
        if question.host:
            feedback = "Nobody has replied to your request, so the host is still refused, but the item was edited:"
        feedback += f"\n{format_code_block(question.text)}"
        if question.plan:
            feedback = "Nobody has replied to your plan, but the item was edited. Propose a plan again if it needs one."
        handle.update_attempt(feedback=feedback)


def reopen_job(handle: JobHandle, reason: str) -> None:
    if isinstance(outcome := handle.attempt.outcome, Finished) and not is_posted_on_pull(handle):
        feedback = "You called `finish`, but something came up before your summary was posted. It was:"
        handle.update_attempt(feedback=f"{feedback}\n{format_code_block(outcome.summary)}")
        handle.services.comments.mark_shown(handle.key, handle.prefix, outcome.answers)
    if (item := handle.board.get_projected_item(handle.item_id)) and item.has(handle.board.labels.review):
        handle.update_item(Change(remove_labels=(handle.board.labels.review,)))
    handle.update_attempt(outcome=None)
    handle.update_delivery(delivered=None, is_verified=False, acceptance=None)


def discard_acceptance(handle: JobHandle, reason: str) -> None:
    handle.update_delivery(acceptance=None)


def count_failure(handle: JobHandle, reason: str) -> None:
    services, attempt, failed, executor = (
        handle.services,
        handle.attempt,
        handle.attempt.outcome,
        handle.binding.settings,
    )
    assert isinstance(failed, Failed)
    tier = escalation.get_model_tier(attempt.failed_count, executor.models)
    model = executor.models[tier] if executor.models else None
    signature, message = compute_problem_signature(failed.kind, failed.message), truncate_text(failed.message, 6000)
    failure = Failure(kind=failed.kind, message=message, signature=signature, tier=tier, model=model)
    count, failures = attempt.failed_count + 1, (*attempt.failures, failure)[-MAX_FAILURES:]
    handle.update_attempt(
        outcome=None, failed_count=count, failures=failures, retry_at=_compute_retry_time(handle, count)
    )
    handle.update_delivery(is_verified=False)
    if signature == attempt.refunded_signature and services.breaker.has_recovered(executor.name, signature):
        return  # the executor has since succeeded on another item, so this item is at fault
    services.breaker.record_failure(handle.agent, handle.key, failure, services.random.random())
    refund_executor_failures(handle)


def refund_executor_failures(handle: JobHandle) -> None:
    """Remove the failures that a pause has attributed to the executor or to the remote."""
    services, phase, attempt = handle.services, handle.job.phase, handle.attempt
    if phase == "held" or not attempt.failures:
        return
    health = services.breaker.get_executor_pause(handle.agent.executor)
    if health and _refund_failures(handle, health.signature):
        handle.update_attempt(refunded_signature=health.signature)
    pause = services.breaker.get_remote_pause(services.boards.get_repo(handle.prefix, handle.key))
    if pause and _refund_failures(handle, pause.signature) and attempt.failures[-1].signature == pause.signature:
        serial, finished = attempt.rejected_run or (0, None)
        if finished and serial == attempt.run_serial and attempt.outcome is None and phase != "working":
            handle.update_attempt(outcome=finished, rejected_run=None)  # it is verified and pushed again, with no run


def _refund_failures(handle: JobHandle, signature: str) -> bool:
    """Remove the failures with `signature`, with their attempts and runs. Return True if there were any."""
    attempt = handle.attempt
    kept = tuple(failure for failure in attempt.failures if failure.signature != signature)
    if count := len(attempt.failures) - len(kept):
        handle.services.budgets.refund_runs(handle.key, count)
        handle.update_attempt(failures=kept, failed_count=attempt.failed_count - count)
    return count > 0


def postpone_job(handle: JobHandle, reason: str) -> None:
    count = handle.attempt.postponement_count + 1
    retry_at = _compute_retry_time(handle, count)
    handle.update_attempt(postponement_count=count, retry_at=retry_at, outcome=_get_finished(handle))


def hold_job(handle: JobHandle, reason: str) -> None:
    services, key, outcome = handle.services, handle.services.generate_key(), handle.attempt.outcome
    answers = () if isinstance(outcome, Finished) else getattr(outcome, "answers", ())
    text = wording.format_hold(handle.job, reason, services.budgets.get_item_spend(handle.key), handle.board.labels)
    apply_hold(services, handle.build_guard(ItemOpen()), reason, text, key=f"{key}-why", label_key=key, answers=answers)
    services.comments.remove_pending(handle.key, handle.prefix, answers)
    if isinstance(outcome, HoldRequested):  # its run read the feedback and did not fail
        handle.update_attempt(feedback="")
    handle.update_claim(hold_key=key)
    handle.update_attempt(outcome=_get_finished(handle))


def forget_pull(handle: JobHandle, reason: str) -> None:
    has_unposted_summary, url = _get_finished(handle) is not None, handle.delivery.pull_url
    reopen_job(handle, reason)
    feedback = f"Your pull request {url} was closed without being merged. A person has let you go on."
    handle.update_attempt(feedback=f"{feedback}\n\n{handle.attempt.feedback}" if has_unposted_summary else feedback)
    handle.update_delivery(pull_id="", pull_url="")


def mark_merged(handle: JobHandle, reason: str) -> None:
    delivery = handle.delivery
    is_unresolved = bool(delivery.delivered and delivery.delivered.unresolved)
    handle.update_delivery(delivered=Delivered(pull=delivery.pull_id, unresolved=is_unresolved))


def reset_limits(handle: JobHandle, reason: str) -> None:
    """A person has removed the hold, which also approves the changes that it described."""
    attempt, delivery = handle.attempt, handle.delivery
    if handle.claim.hold_key and not (attempt.feedback or delivery.delivered):
        last = f" The last failure was:\n{format_code_block(attempt.failures[-1].message)}" if attempt.failures else ""
        handle.update_attempt(feedback=f"The item was on hold, and a person has released it.{last}")
    outcome = None if isinstance(attempt.outcome, Failed) else attempt.outcome
    handle.update_attempt(failed_count=0, failures=(), postponement_count=0, provider_fault_count=0, outcome=outcome)
    handle.update_attempt(check_failures=None)
    handle.update_claim(hold_key="")
    approved = (*delivery.approved_changes, *delivery.requested_approval)
    handle.update_delivery(approved_changes=approved, requested_approval=(), approval_patch=None)


def remove_labels(handle: JobHandle, reason: str) -> None:
    """A claim that outranks this one owns the labels. If it loses its election, this claim is recovered with them."""
    if is_outranked(handle):
        return
    item = handle.board.get_projected_item(handle.item_id)
    labels = tuple(label for label in handle.board.labels.owned if item and item.has(label))
    assignees = find_old_assignees(handle) if handle.claim.question_key and item and item.open else None
    if labels or assignees is not None:
        handle.update_item(Change(assignees=assignees, remove_labels=labels))


def _get_finished(handle: JobHandle) -> Finished | None:
    return outcome if isinstance(outcome := handle.attempt.outcome, Finished) else None


def _compute_retry_time(handle: JobHandle, retry_count: int) -> float:
    now, jitter = handle.services.now(), handle.services.random.random()
    policy = escalation.build_retry_policy(handle.agent.limits.retry_backoff)
    return now + escalation.compute_retry_delay(policy, retry_count, handle.attempt.outcome, now, jitter)


EFFECTS: dict[Effect, Callable[[JobHandle, str], None]] = {
    Effect.RECOVER: restore_job,
    Effect.WITHDRAW: withdraw_claim,
    Effect.DISCARD_CLAIM: discard_claim,
    Effect.PARK: park_job,
    Effect.UNPARK: unpark_job,
    Effect.REOPEN: reopen_job,
    Effect.COUNT_FAILURE: count_failure,
    Effect.BACK_OFF: postpone_job,
    Effect.HOLD: hold_job,
    Effect.FORGET_PULL: forget_pull,
    Effect.COMPLETE: mark_merged,
    Effect.RESET: reset_limits,
    Effect.CANCEL_MERGE: cancel_merge,
    Effect.DISCARD_ACCEPTANCE: discard_acceptance,
    Effect.REMOVE_LABELS: remove_labels,
    Effect.REQUEST_RUN: request_run,
    Effect.STOP_PLAN: stop_plan,
}
