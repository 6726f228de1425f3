"""The actions on existing items, on failed writes and on the whole fleet."""

from dataclasses import dataclass, field

import anyio
from msgspec.structs import replace

from runtime.agent.holds import is_hold_unlabelled
from runtime.control import items, operator_writes, requests, versions
from runtime.control.current_action import record_action
from runtime.control.fleet import Fleet
from runtime.control.operator_writes import check_text, confirm_writes, post_comment, require_text, update_item
from runtime.control.views import ActionResult
from runtime.domain.errors import BoardmateError
from runtime.domain.model.expectations import Expectation, SameQuestion
from runtime.domain.model.items import Change, Item
from runtime.domain.model.jobs import Job
from runtime.domain.model.messages import ItemChanged, RetryRequested
from runtime.domain.model.mirror import Entry
from runtime.domain.rules import ladder
from runtime.domain.rules.identity import get_ownership, is_delegated
from runtime.domain.text import wording
from runtime.domain.text.formatting import format_count, truncate_to_line
from runtime.tracker.board import FLEET, Board
from runtime.tracker.expectations import OpenQuestion, find_open_question, read_hold
from runtime.tracker.write_queue import Receipt


@dataclass
class TargetItem:
    """The item that an action names, with its queued writes applied. `receipts` collects the action's writes."""

    fleet: Fleet
    board: Board
    entry: Entry
    item: Item
    job: Job | None
    receipts: list[Receipt] = field(default_factory=list)

    @classmethod
    def find(cls, fleet: Fleet, name: str) -> TargetItem:
        board, entry = items.find_item(fleet, name)
        return cls(
            fleet, board, entry, board.get_projected_item(entry.item.id) or entry.item, items.get_job(fleet, entry)
        )

    @property
    def key(self) -> str:
        return self.board.mirror.key(self.item.id)

    @property
    def name(self) -> str:
        return self.board.format_reference(self.item)

    @property
    def is_held(self) -> bool:
        return self.fleet.boards.is_held(self.key) or self.is_unlabelled

    @property
    def is_unlabelled(self) -> bool:
        """True if the job is held, but the tracker rejected the hold label."""
        return bool(self.job and is_hold_unlabelled(self.fleet, self.job))

    def require_open(self) -> None:
        if not self.item.open:
            raise BoardmateError(f"{self.name} is closed.")

    def require_work_item(self) -> None:
        self.require_open()
        if self.fleet.budgets.get_account_key(self.key) != self.key or self.item.has(self.board.labels.tracking):
            raise BoardmateError(f"{self.name} is not a work item.")

    @property
    def hold_note(self) -> str:
        return " It stays on hold until you release it." if self.is_held else ""

    def find_question(self, request: requests.ItemAction) -> OpenQuestion | None:
        """Return the open question. Raise `BoardmateError` if `request` names none, and may mean an earlier one."""
        current = find_open_question(self.board, self.item.id)
        if current and request.question is None and request.version is None:
            versions.check_unnamed_question(self.fleet, self.entry, current)
        return current

    def check_named_hold(self, request: requests.ItemAction) -> None:
        """Raise `BoardmateError` if `request` names no hold, and may mean an earlier one."""
        if request.hold is None and request.version is None:
            versions.check_unnamed_hold(self.fleet, self.entry)

    def post_comment(
        self, text: str, *, notice: bool = False, expected: Expectation | None = None, batch: str = ""
    ) -> None:
        if text := text.strip():
            receipt = post_comment(self.board, self.item.id, text, notice=notice, expected=expected, batch=batch)
            self.receipts.append(receipt)

    def apply_change(self, change: Change, expected: Expectation | None = None) -> None:
        self.receipts.append(update_item(self.board, self.item.id, change, expected=expected))
        self.fleet.bus.publish(ItemChanged(self.key))  # a run stops at once, even while the tracker is down

    async def confirm_writes(self, message: str) -> ActionResult:
        requested_at = self.fleet.now()  # the timeline shows the action before its effects
        result = await confirm_writes(self.fleet, self.receipts, message, self.key)
        self.fleet.log_decision("operator", result.message, self.key, at=requested_at)
        return result


async def answer_question(fleet: Fleet, request: requests.Answer) -> ActionResult:
    target, text = TargetItem.find(fleet, request.item), require_text(request.text, "answer")
    if (current := target.find_question(request)) is None:
        raise BoardmateError(f"{target.name} has no open question; comment on it instead.")
    if earlier := versions.find_answer(target.board, target.item.id, current):
        raise BoardmateError(
            f"{target.name} has an answer already (“{truncate_to_line(earlier, 200)}”); comment on it to add to that."
        )
    answer = truncate_to_line(_expand_answer(text, current.question.options if current.question else ()), 200)
    target.post_comment(text, expected=SameQuestion(current.key, tuple(note.id for note in current.answers)))
    return await target.confirm_writes(f"Answered {target.name}: {answer.rstrip('.')}.{target.hold_note}")


def _expand_answer(text: str, options: tuple[str, ...]) -> str:
    """Return what `text` means. Raise `BoardmateError` for a bare number that selects no option, or may mean two."""
    answer = ladder.expand_option_number(text, options)
    if options and text.isdecimal() and answer not in options:
        raise BoardmateError(f"The question has options 1 to {len(options)}; to answer {text:.20}, add a word.")
    if rival := ladder.find_rival_option(text, options):
        raise BoardmateError(
            f"{text} may mean option {text}, “{truncate_to_line(answer, 200)}”, or “{truncate_to_line(rival, 200)}”; "
            f"write the option's text, or “option {text}”."
        )
    return answer


async def add_comment(fleet: Fleet, request: requests.Comment) -> ActionResult:
    target, text = TargetItem.find(fleet, request.item), require_text(request.text, "comment")
    current = target.find_question(request)  # a comment on a parked item answers its question
    target.post_comment(text, expected=SameQuestion(current.key) if current else None)
    return await target.confirm_writes(f"Commented on {target.name}.")


async def hold_item(fleet: Fleet, request: requests.Hold) -> ActionResult:
    target = TargetItem.find(fleet, request.item)
    target.require_open()
    reason = check_text(target.board, request.reason.strip())
    was_held = target.item.has(label := target.board.labels.hold)
    target.apply_change(Change(add_labels=(label,)))  # even if it is held: a release may be queued
    fleet.jobs.set_acceptance(
        fleet.budgets.get_account_key(target.key), None
    )  # a stopped fleet has no worker to see the hold
    if reason:
        target.post_comment(f"{wording.OPERATOR_HOLD} {reason}", notice=True)
    state = "was on hold already" if was_held else "is on hold; no agent works on it until it is released"
    return await target.confirm_writes(f"{target.name} {state}.")


async def release_item(fleet: Fleet, request: requests.Release) -> ActionResult:
    target = TargetItem.find(fleet, request.item)
    if not target.is_held:
        raise BoardmateError(f"{target.name} is not on hold.")
    _remove_hold(target, request, request.note)
    return await target.confirm_writes(f"Released {target.name}.")


def _remove_hold(target: TargetItem, request: requests.ItemAction, note: str = "") -> None:
    fleet, entry = target.fleet, target.entry
    if versions.get_queued_action(fleet, entry) == "release":
        raise BoardmateError(f"The release of {target.name} is waiting for the tracker already.")
    target.check_named_hold(request)
    batch = fleet.generate_key()  # the hold stays if `note` is not posted
    target.post_comment(note, expected=read_hold(target.board, entry), batch=batch)
    if target.job:
        if target.is_unlabelled:
            fleet.budgets.renew_budget(target.key)
        fleet.boards.failed_writes.remove_failure(target.board.name, target.job.claim.hold_key)
        fleet.bus.publish(ItemChanged(target.key))
    for board, held in versions.list_held_entries(fleet, entry):
        change = Change(remove_labels=(board.labels.hold,))
        target.receipts.append(update_item(board, held.item.id, change, expected=read_hold(board, held), batch=batch))


async def cancel_item(fleet: Fleet, request: requests.Cancel) -> ActionResult:
    target = TargetItem.find(fleet, request.item)
    target.require_work_item()
    board, item = target.board, target.item
    labels = tuple(label for label in (board.labels.ready, *board.labels.owned) if item.has(label))
    # An assignment to an agent's own account offers the item as the label does.
    identities = (identity for identity in board.identities.values() if identity.two_account)
    is_assigned = any(get_ownership(item.assignees, identity) == "mine" for identity in identities)
    has_delegate = is_delegated(item, board.get_identity(FLEET))
    if not (labels or is_assigned or has_delegate or request.close):
        raise BoardmateError(f"{target.name} is neither offered nor claimed, so there is nothing to cancel.")
    assignees = () if is_assigned else None
    change = Change(remove_labels=labels, assignees=assignees, remove_delegate=has_delegate)
    target.apply_change(replace(change, state_type="canceled") if request.close else change)
    outcome = "it is closed" if request.close else "it stays open, and no agent takes it until it is offered again"
    return await target.confirm_writes(f"Cancelled {target.name}; {outcome}.")


async def offer_item(fleet: Fleet, request: requests.Offer) -> ActionResult:
    target = TargetItem.find(fleet, request.item)
    target.require_work_item()
    if target.job or target.item.has(target.board.labels.claimed):
        raise BoardmateError(f"{target.name} is claimed already.")
    target.apply_change(Change(add_labels=(target.board.labels.ready,)))
    return await target.confirm_writes(f"Offered {target.name}.{target.hold_note}")


async def retry_item(fleet: Fleet, request: requests.Retry) -> ActionResult:
    if not request.item:
        return await _retry_all(fleet, request.writes)
    target, effects = TargetItem.find(fleet, request.item), []
    job = target.job
    if target.is_held:
        _remove_hold(target, request)
        effects.append("lifted the hold")
        labels = target.board.labels
        if not (job or any(map(target.item.has, (labels.ready, labels.claimed, labels.tracking)))):
            target.apply_change(Change(add_labels=(labels.ready,)))
            effects.append("offered it")
    if receipts := _resend_failed_writes(fleet, target.key):
        target.receipts += receipts
        effects.append(f"sent {format_count(len(receipts), 'failed write')} again")
    if job and job.phase == "retrying":
        fleet.jobs.clear_backoff(job.key)
        fleet.bus.publish(RetryRequested(job.key))
        effects.append("ended the backoff")
    is_waiting = job and job.phase in ("retrying", "queued")
    if job and is_waiting and fleet.breaker.end_executor_wait(fleet.select_executor(job.prefix)):
        effects.append("let the paused executor try now")
    repo = fleet.boards.get_repo(job.prefix, job.key) if job else None
    if job and job.phase in ("retrying", "suspended") and fleet.breaker.get_remote_pause(repo):
        fleet.breaker.admit_probe(repo, job.key)
        effects.append("let it test the paused repository")
    if effects:
        return await target.confirm_writes(f"{target.name}: {' and '.join(effects)}.")
    if job:
        raise BoardmateError(f"{target.name} has nothing to retry: its state is {items.get_job_state(job)}.")
    return await offer_item(fleet, requests.Offer(target.key))


async def _retry_all(fleet: Fleet, write_keys: tuple[str, ...] | None) -> ActionResult:
    receipts = _resend_failed_writes(fleet, write_keys=write_keys)
    effects = [f"Sent {format_count(len(receipts), 'failed write')} again."] if receipts else []
    for name in filter(fleet.breaker.end_executor_wait, fleet.settings.executors):
        effects.append(f"The executor {name} may try now.")
    for repo, _ in fleet.list_paused_repos():
        fleet.breaker.end_probe_wait(repo)
        fleet.retry_pushes(repo)
        effects.append(f"The repository {repo.display_name} is tried now.")
    no_writes = "None of those writes can be sent again" if write_keys else "No write has failed"
    return await confirm_writes(fleet, receipts, " ".join(effects) or f"{no_writes}, and no executor is paused.")


def _resend_failed_writes(
    fleet: Fleet, item_key: str | None = None, write_keys: tuple[str, ...] | None = None
) -> list[Receipt]:
    """Queue the failed writes again, oldest first: those that concern `item_key` and have `write_keys`, if given."""
    receipts = []
    for failed in sorted(fleet.store.failed, key=lambda failed: (failed.at, failed.write.sequence)):
        write = failed.write
        if write_keys is not None and write.key not in write_keys:
            continue
        item_keys = (f"{write.tracker}/{write.ordering_key}", write.guard and write.guard.key)
        if write.tracker in fleet.boards.by_name and not failed.is_stale and (not item_key or item_key in item_keys):
            receipts.append(fleet.boards[write.tracker].writes.retry_write(write))
    return receipts


async def dismiss_writes(fleet: Fleet, request: requests.Dismiss) -> ActionResult:
    hold_keys = {job.claim.hold_key for job in fleet.jobs}  # only the failed write keeps such an item held
    writes = [failed.write for failed in fleet.store.failed if request.write in ("", failed.write.key)]
    writes = [write for write in writes if request.writes is None or write.key in request.writes]
    if request.write in hold_keys - {""}:
        raise BoardmateError("That write stands for a hold; release or retry its item instead.")
    if request.write and not writes:
        raise items.UnknownName(f"There is no failed write {request.write}.")
    writes = [write for write in writes if write.key not in hold_keys]
    for write in writes:
        fleet.boards.failed_writes.remove_failure(write.tracker, write.key)
    return await confirm_writes(fleet, [], f"Dismissed {format_count(len(writes), 'failed write')}.")


async def set_paused(fleet: Fleet, request: requests.Pause | requests.Resume) -> ActionResult:
    paused = isinstance(request, requests.Pause)
    if fleet.breaker.is_fleet_paused() == paused:
        return ActionResult(message="The fleet was paused already." if paused else "The fleet was not paused.")
    if isinstance(request, requests.Resume) and request.pause not in (None, fleet.breaker.get_pause_version()):
        raise BoardmateError("The fleet has been paused again since you saw it, so it stays paused.")
    fleet.breaker.set_fleet_paused(paused)
    message = "Paused: runs are suspended, and nothing starts until you resume." if paused else "Resumed."
    fleet.log_decision("operator", message)
    record_action(fleet, [], message)
    with anyio.move_on_after(operator_writes.CONFIRM_TIMEOUT):
        await fleet.store.flush()
    return ActionResult(message=message)
