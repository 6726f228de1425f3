"""Reads an item's facts from its job and the mirror, and keeps its row in the `ResultLedger` current."""

from collections.abc import Mapping, Sequence
from math import inf

from msgspec.structs import replace

from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Entry, Note, build_item_key, split_key
from runtime.domain.model.records import Delivered
from runtime.domain.model.results import Charge, ItemResult
from runtime.domain.rules import budgets, claims, lifecycle, plans, results
from runtime.domain.rules.results import ClaimFacts, PullState, ResultFacts
from runtime.domain.text.formatting import mask_secrets, truncate_to_line
from runtime.state.result_ledger import ResultLedger
from runtime.tracker.board import Board
from runtime.tracker.boards import Boards

MAX_TITLE_BYTES = 200
MAX_URL_LENGTH = 500


class ResultRecorder:
    """It sends no request and never awaits, so a result is committed together with the change that caused it."""

    def __init__(self, boards: Boards) -> None:
        dependencies = boards.get_dependencies()
        self.ledger = ResultLedger(dependencies.store)
        self._boards, self._jobs, self._budgets = boards, dependencies.jobs, dependencies.budgets
        self._now = dependencies.now
        self._indexed_agents: object = None
        self._prefixes_by_handle: Mapping[str, str] = {}

    def observe_item(self, key: str, event: lifecycle.EventKind | None = None) -> None:
        """Update the result of the item or pull request `key`. `event` has just changed the phase of its job."""
        if split_key(key)[0] not in self._boards.by_name:
            return
        item_key = self._budgets.get_account_key(key)
        if split_key(item_key)[0] not in self._boards.by_name:
            return
        notes, result = self._list_records(item_key), self._find_result(item_key)
        if claim := self._read_claim(item_key, result, notes, event):
            result = result or self._create_result(item_key, claim.prefix, self._now())
            self._apply_claim(result, claim, notes)
        if key != item_key:
            self._count_merge(item_key, key)
            self._import_spend(item_key, key)
        elif (entry := self._get_entry(key)) and entry.item.is_pull and (entry.record or entry.has_lost_record):
            return  # its comments report the spend of an item that it no longer names
        if event is None or event is lifecycle.EventKind.CLAIM_WON:  # other events bring no new record
            self._import_spend(item_key, item_key)

    def open_result(self, item_key: str, prefix: str, at: float) -> ItemResult:
        """Return the result to charge for a run that began `at`. `item_key` is empty for a scheduled run."""
        if item_key:
            return self._find_result(item_key) or self._create_result(item_key, prefix, at)
        key = f"schedule {prefix} {(day := budgets.format_day(at))}"
        return self.ledger.get_result(key) or ItemResult(
            key=key,
            kind="scheduled",
            name="schedule",
            title=f"Scheduled runs of {prefix} on {day}",
            agent=prefix,
            repository=self.get_repository_name(prefix, ""),
            outcome="completed",
            started_at=at,
            changed_at=at,
        )

    def get_repository_name(self, prefix: str, item_key: str) -> str:
        repo = self._boards.get_repo(prefix, item_key or None)
        return repo.display_name if repo else ""

    def _find_result(self, key: str) -> ItemResult | None:
        """Return None also if the latest result is of an earlier item with that key."""
        result, entry = self.ledger.get_result(key), self._get_entry(key)
        if not (result and entry and result.identity and entry.uid) or result.identity == entry.uid:
            return result
        board, item_id = self._boards.locate_item(key)  # a file that was pruned and edited returns with another uid
        return result if result.claim_key and board.mirror.find_posted_note(item_id, result.claim_key) else None

    def _create_result(self, key: str, prefix: str, at: float) -> ItemResult:
        earlier = self.ledger.get_result(key)
        result = ItemResult(
            key=key,
            generation=earlier.generation + 1 if earlier else 0,
            kind="reply",
            name=split_key(key)[1],
            agent=prefix,
            repository=self.get_repository_name(prefix, key),
            outcome="completed",
            started_at=at,
            changed_at=at,
        )
        return self._describe_item(result)

    def _describe_item(self, result: ItemResult) -> ItemResult:
        if (entry := self._get_entry(result.key)) is None:
            return result
        return replace(
            result,
            identity=entry.uid or result.identity,
            name=self._boards.get_reference(result.key),
            title=truncate_to_line(mask_secrets(entry.item.title, self._boards.settings.secrets), MAX_TITLE_BYTES),
            url=entry.item.url[:MAX_URL_LENGTH],
        )

    def _read_claim(
        self, key: str, result: ItemResult | None, notes: Sequence[Note], event: lifecycle.EventKind | None
    ) -> ClaimFacts | None:
        """Return the item's latest claim, or None if no agent of this fleet has won one."""
        board, item_id = self._boards.locate_item(key)
        item, job = board.mirror.item(item_id), self._jobs.get_job(key)
        top = claims.find_top_claim(notes, None, board.labels)
        is_own_top = bool(job and top and top.key == job.claim.comment_key)
        # A standby keeps the jobs that it had, although no worker updates them.
        if job and item and _is_current(job, board) and not (top and top.claim.epoch > job.claim.epoch):
            if job.claim.is_won and (job.phase != "released" or is_own_top or top is None):
                facts = results.describe_job(job, _find_delivery(notes, job.claim.comment_key), event)
                return facts if item.open or job.phase == "publishing" else replace(facts, stage="released")
            if is_own_top:  # its election is not decided, or was lost
                return None
        known = result if result and result.kind == "work" else None
        is_outdated = bool(top and known and top.claim.epoch < known.epoch)
        if top is None or is_outdated or top.claim.prefix not in self._boards.settings.agents:
            if known is None or known.has_ended:
                return None
            return ClaimFacts(  # its claim was deleted, or the item has passed to an agent of another fleet
                key=known.claim_key,
                epoch=known.epoch,
                prefix=known.agent,
                stage="released",
                since=self._now(),
                delivered=_find_delivery(notes, known.claim_key),
            )
        is_released = not (item and item.open) or bool(known and known.is_released and known.claim_key == top.key)
        is_held = bool(item and item.has(board.labels.hold))
        return ClaimFacts(
            key=top.key,
            epoch=top.claim.epoch,
            prefix=top.claim.prefix,
            stage="released" if is_released else results.get_claim_stage(top.claim, is_held=is_held),
            since=self._convert_time(key, max(top.note.updated_at, top.note.created_at)),
            posted_at=self._convert_time(key, top.note.created_at),
            pull_id=top.claim.pull and self._boards.qualify_pull_id(top.claim.prefix, key, top.claim.pull),
            delivered=_find_delivery(notes, top.key),
        )

    def _apply_claim(self, old: ItemResult, claim: ClaimFacts, notes: Sequence[Note]) -> None:
        result, forge = self._describe_item(old), self._boards.get_forge(claim.prefix)
        if results.is_ending_premature(old, claim):
            self.ledger.remove_ending(old)
        if old.kind != "work":
            times = (self._convert_time(old.key, posted.note.created_at) for posted in claims.list_claims(notes))
            at = min(times, default=claim.since)
            result = replace(result, claimed_at=at, changed_at=at, started_at=min(at, old.started_at))
        pull_key = build_item_key(forge.name, claim.pull_id) if forge and claim.pull_id else ""
        if not pull_key and claim.stage != "working" and results.is_same_claim(old, claim):
            pull_key = old.pull_key  # a job forgets a pull request that was closed
        if not old.pull_key or pull_key != old.pull_key:  # the merge is credited to the author, not to a reviewer
            repository = self.get_repository_name(claim.prefix, old.key) or old.repository
            result = replace(result, agent=claim.prefix, repository=repository, pull_url=claim.pull_url)
        pull = entry.item if pull_key and (entry := self._get_entry(pull_key)) else None
        result = replace(result, pull_url=(pull.url if pull else result.pull_url)[:MAX_URL_LENGTH])
        facts = self._read_facts(old.key, claim, pull_key, pull)
        is_old_ending = claim.stage == "released" and claim.since < self.ledger.get_incomplete_before()
        if (
            is_old_ending and old.kind != "work"
        ):  # the item's update time is that of whatever has made the fleet read it
            facts = replace(facts, at=claim.since)
        self.ledger.save_outcome(old, results.apply_facts(result, facts))

    def _read_facts(self, key: str, claim: ClaimFacts, pull_key: str, pull: Item | None) -> ResultFacts:
        item, at = entry.item if (entry := self._get_entry(key)) else None, claim.since
        if pull and not pull.open:
            at = self._convert_time(pull_key, pull.updated_at)
        elif item and not item.open:
            at = self._convert_time(key, item.updated_at)
        # A job knows of its new pull request before the mirror does.
        state: PullState | None = "open" if claim.pull_url else None
        opened_at = claim.since if claim.pull_url else None
        if pull:
            state = "merged" if pull.is_merged else "open" if pull.open else "closed"
            opened_at = self._convert_time(pull_key, pull.created_at)
        return ResultFacts(
            claim=claim,
            item=item,
            pull_key=pull_key,
            pull_state=claim.pull_state or state,
            pull_opened_at=None if pull_key == key else opened_at,
            at=at,
        )

    def _count_merge(self, item_key: str, pull_key: str) -> None:
        """Count the merge of any pull request of the item, also of one that a person has reopened."""
        result, entry = self._find_result(item_key), self._get_entry(pull_key)
        if result and result.kind == "work" and entry and entry.item.is_merged:
            at = self._convert_time(pull_key, entry.item.updated_at)
            if (result.outcome, result.pull_key) == ("abandoned", pull_key):  # its agent has left the fleet
                result = replace(result, outcome="merged", changed_at=at)
            self.ledger.save_ending(result, pull_key, "merged", at)

    def _import_spend(self, key: str, thread_key: str) -> None:
        """Charge the item `key` with what another instance, or a lost state directory, recorded on `thread_key`."""
        prefixes, thread_notes = self._get_prefixes_by_handle(), self._list_records(thread_key)
        notes = thread_notes if key == thread_key else [*self._list_records(key), *thread_notes]
        is_shared = any(
            normalize_name(note.handle) not in prefixes for note in notes if note.record and note.record.usage
        )
        for note in sorted(thread_notes, key=lambda note: note.updated_at):
            result, prefix = self._find_result(key), prefixes.get(normalize_name(note.handle))
            if prefix and note.record and (imported := results.import_record(result, note.record, is_shared=is_shared)):
                at = self._convert_time(thread_key, max(note.updated_at, note.created_at))
                result, (counted, spend) = result or self._create_result(key, prefix, at), imported
                amounts = (spend.usd, spend.tokens, spend.runs, 0 if counted.total.usd else spend.runs)
                self.ledger.add_charge(result, Charge(at, prefix, "", result.repository, *amounts), counted)

    def _get_prefixes_by_handle(self) -> Mapping[str, str]:
        if (agents := self._boards.settings.agents) is not self._indexed_agents:  # a reload replaces them
            self._indexed_agents = agents
            self._prefixes_by_handle = {normalize_name(agent.handle): prefix for prefix, agent in agents.items()}
        return self._prefixes_by_handle

    def _get_entry(self, key: str) -> Entry | None:
        tracker, item_id = split_key(key)
        board = self._boards.by_name.get(tracker)
        return board.mirror.entry(item_id) if board else None

    def _list_records(self, key: str) -> list[Note]:
        """Return the comments with a record that agents have posted on `key`."""
        board, item_id = self._boards.locate_item(key)
        return [note for note in board.mirror.get_record_index(item_id).list_notes() if note.source == "agent"]

    def _convert_time(self, key: str, tracker_time: float) -> float:
        """Return a time of the tracker of `key` by this machine's clock, or now if it is unknown or in the future."""
        offset = self._boards.locate_item(key)[0].clock.offset
        return min(tracker_time - offset, self._now()) if tracker_time else self._now()


def _is_current(job: Job, board: Board) -> bool:
    return not job.stale_reason and job.item_identity in ("", board.mirror.get_item_identity(job.item_id))


def _find_delivery(notes: Sequence[Note], claim_key: str) -> Delivered | None:
    """Return the last delivery since the claim `claim_key` was posted. A complete plan counts as one."""
    start = min((note.position for note in notes if note.record and note.record.key == claim_key), default=inf)
    later = sorted((note for note in notes if note.position >= start), key=lambda note: note.updated_at)
    if (progress := plans.find_progress(later)) and plans.is_complete(progress):
        return Delivered()
    return next((note.record.delivered for note in reversed(later) if note.record and note.record.delivered), None)
