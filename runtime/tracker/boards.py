"""All the fleet's trackers, and the queries that span them: pending comments, blockers, holds and guards."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from runtime.domain.model.comments import PendingComment
from runtime.domain.model.items import Change, Item, normalize_name
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Announcement, Entry, build_item_key, split_key
from runtime.domain.model.preconditions import Guard, GuardSnapshot
from runtime.domain.model.repositories import COORDINATION_ID, get_repository_id
from runtime.domain.model.settings import AgentSettings, RepoSettings, Settings
from runtime.domain.model.writes import Write
from runtime.domain.rules import announcements, claims, comments, holds, revisions
from runtime.domain.rules.changes import apply_change
from runtime.domain.rules.identity import get_claim_ownership, is_delegated
from runtime.domain.rules.references import qualify_id
from runtime.tracker import plan_gate, scopes
from runtime.tracker.board import Board
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.locations import Location
from runtime.tracker.repo_resolver import find_route_refusal, list_untrusted_labels, resolve_repo, select_repository_id
from runtime.tracker.write_queue import FailedWrites


class Boards:
    def __init__(self, dependencies: TrackerDependencies) -> None:
        self._dependencies = dependencies
        self.settings, self._jobs = dependencies.settings, dependencies.jobs
        self.failed_writes = FailedWrites(dependencies.store)
        self.by_name: dict[str, Board] = {}
        self._announcement_inputs: list[object] = []
        self._announcements: list[Announcement] = []
        """A cache of `list_announcements`, for `_announcement_inputs`."""
        self.selected_key = ""
        """The key of the item that a person started at a terminal. It counts as having the ready label."""

    def get_dependencies(self, settings: Settings | None = None) -> TrackerDependencies:
        """Return the dependencies with the current settings, or with the `settings` of a reload being checked."""
        return dataclasses.replace(self._dependencies, settings=settings or self.settings)

    def get_reference(self, key: str) -> str:
        """Return the item `key` as people write it."""
        board, item_id = self.locate_item(key)
        item = board.mirror.item(item_id)
        return board.format_reference(item) if item else item_id

    def list_pending_comments(self, key: str, prefix: str, *, addressed: bool = False) -> list[PendingComment]:
        """Return the comments that the agent `prefix` has yet to answer; with `addressed`, only those that name it."""
        stored = self._dependencies.comments.list_pending(key, prefix)
        return [pending for pending in stored if (pending.addressed or not addressed) and self.is_unresolved(pending)]

    def prune_failed_writes(self, before: float) -> None:
        hold_keys = {job.claim.hold_key for job in self._jobs}
        for failed in self.failed_writes:
            if failed.at < before and failed.write.key not in hold_keys:
                self.failed_writes.remove_failure(failed.write.tracker, failed.write.key)

    def is_unresolved(self, pending: PendingComment) -> bool:
        """Return True if the comment exists and has no response, neither on its own thread nor on `pending.key`."""
        ids_by_key = {pending.key: pending.id, pending.on: pending.id.removeprefix(comments.PULL_ID_PREFIX)}
        if not all(split_key(key)[0] in self.by_name for key in ids_by_key):
            return False
        board, item_id = self.locate_item(pending.on)
        note = board.mirror.get_note(item_id, pending.note)
        return bool(note and note.source != "outsider") and all(
            self.list_unanswered(key, [comment_id], pending.prefix) for key, comment_id in ids_by_key.items()
        )

    def list_unanswered(self, key: str, comment_ids: Iterable[str], prefix: str | None) -> list[str]:
        """Return the `comment_ids` that the agent `prefix`, or with None any agent, has not answered on item `key`."""
        board, item_id = self.locate_item(key)
        guards = [write.guard for write in board.writes.list_writes(item_id) if write.guard]
        thread = comments.ThreadSnapshot(comment_ids, self._get_answered_ids(key), guards)
        agent = board.get_identity(prefix) if prefix else None
        if agent and (settings := self.settings.agents.get(agent.prefix)):  # an offline board may lack the handle
            agent = replace(agent, handle=settings.handle)
        return comments.list_unanswered_comments(thread, agent)

    def _get_answered_ids(self, key: str) -> Mapping[str, Collection[str]]:
        """Return the answered comments of the item `key`, by handle. A pull request's may be answered on its item."""
        board, item_id = self.locate_item(key)
        entry, answered_ids = board.mirror.entry(item_id), board.mirror.get_record_index(item_id).get_answered_ids()
        work_key = entry.record.item_key if entry and entry.record and entry.item.is_pull else None
        if not work_key or split_key(work_key)[0] not in self.by_name:
            return answered_ids
        board, item_id = self.locate_item(work_key)
        return comments.merge_pull_answers(answered_ids, board.mirror.get_record_index(item_id).get_answered_ids())

    def __getitem__(self, tracker: str) -> Board:
        return self.by_name[tracker]

    def __iter__(self) -> Iterator[Board]:
        return iter(self.by_name.values())

    def locate_item(self, key: str) -> tuple[Board, str]:
        tracker, item_id = split_key(key)
        return self[tracker], item_id

    def get_coordination_board(self, tracker: str) -> Board:
        """Return the board that has the status issues and announcements of `tracker`."""
        return self[self[tracker].settings.coordination or tracker]

    def get_repo_table(self, prefix: str) -> RepoSettings | None:
        """Return the agent's `repos` table as written. It has no `url` if it is for every repository of its forge."""
        agent = self.settings.agents.get(prefix)
        return self.settings.repos.get(agent.repo) if agent else None

    def get_repo(self, prefix: str, key: str | None) -> RepoSettings | None:
        """Return the repository in which the agent works on the item `key`, or with None runs without an item."""
        table, forge = self.get_repo_table(prefix), self.get_forge(prefix)
        if table is None or forge is None:
            return table
        location = self.locate_item(key) if key and split_key(key)[0] in self.by_name else None
        repository_id = select_repository_id(table, forge, location)
        return None if repository_id is None else resolve_repo(self.settings, table, forge, repository_id)

    async def check_labellers(self, prefix: str, key: str) -> None:
        """Look up who may choose the repository of the unclaimed item `key`, since `get_repo` sends no request."""
        table, forge, (board, item_id) = self.get_repo_table(prefix), self.get_forge(prefix), self.locate_item(key)
        if table and not table.url and forge and forge is not board and (entry := board.mirror.entry(item_id)):
            await list_untrusted_labels(table, forge, board, entry)

    def locate_run(self, prefix: str, key: str | None) -> Location:
        """Return the repository whose text a run of the agent `prefix` has, on the item `key` or with None on none.

        If no organisation is involved, or the item has no repository yet, that is the item's tracker as a whole.
        """
        board, item_id = self.locate_item(key) if key else (self[self.settings.agents[prefix].tracker], "")
        if key and board.repositories.is_organisation:
            return Location(board, get_repository_id(item_id))
        forge = self.get_forge(prefix)
        repo = self.get_repo(prefix, key) if forge and forge.repositories.is_organisation else None
        return Location(forge, repo.repository_id) if forge and repo else Location(board)

    def get_forge(self, prefix: str) -> Board | None:
        repo = self.get_repo_table(prefix)
        return self[repo.forge] if repo and repo.forge else None

    def get_pull_key(self, job: Job | None) -> str | None:
        """Return the item key of the pull request of `job`."""
        forge = self.get_forge(job.prefix) if job and job.delivery.pull_id else None
        return build_item_key(forge.name, job.delivery.pull_id) if job and forge else None

    def resolve_repo(self, table: RepoSettings, repository_id: str) -> RepoSettings | None:
        """Return `table` as it applies to one repository of its forge, or None if it does not cover that one."""
        return resolve_repo(self.settings, table, self[table.forge], repository_id) if table.forge else table

    def locate_repo(self, repo: RepoSettings | None) -> Location | None:
        """Return the location of `repo`, a resolved table, if it is one repository of an organisation."""
        return Location(self[repo.forge], repo.repository_id) if repo and repo.full_name else None

    def find_named_repo(self, table: RepoSettings, name: str) -> RepoSettings | None:
        """Return `table` as it applies to the repository that an announcement calls `name`, if it covers that one."""
        forge = self.by_name.get(table.forge)
        named = forge.repositories.find_repository(name) if forge else None
        own_id = select_repository_id(table, forge, None) if forge else COORDINATION_ID
        ids = (named.id if named else None, own_id)
        repos = (self.resolve_repo(table, repository_id) for repository_id in ids if repository_id is not None)
        return next((repo for repo in repos if repo and announcements.is_repo_affected(name, repo)), None)

    def qualify_pull_id(self, prefix: str, key: str, pull_id: str) -> str:
        """Return this fleet's id of the pull request that a record on the item `key` calls `pull_id`."""
        board, item_id = self.locate_item(key)
        return qualify_id(pull_id, item_id) if self.has_pull_beside(prefix, board) else pull_id

    def has_pull_beside(self, prefix: str, board: Board) -> bool:
        """Return True if `board` is an organisation in which the agent opens a pull request beside each item."""
        return board.repositories.is_organisation and self.get_forge(prefix) is board

    def resolve_scope(self, board: Board, item_id: str, name: str) -> str:
        """Return the repository that the announcement or fix `item_id`, which names `name`, is for. "" means all."""
        home = Location(board, get_repository_id(item_id))
        item = board.mirror.item(item_id) if name and home.repository_id else None
        if item and normalize_name(item.author) not in board.inbox.trust.people:  # who are trusted in every repository
            name = ""
        return scopes.resolve_scope(self, self.settings.repos.values(), home, name)

    def list_announcements(self) -> list[Announcement]:
        """Return the open announcements of every tracker, with `resolve_scope` as their `condition.repo`.

        Those in a skipped repository are left out, because nobody may be able to close them.
        """
        stored = [each for board in self for each in board.mirror.announcements.values()]
        inputs = [self.settings, *(board.repositories.version for board in self), *stored]
        if inputs != self._announcement_inputs:
            self._announcement_inputs = inputs
            self._announcements = list(filter(None, map(self._resolve_announcement, stored)))
        return list(self._announcements)

    def _resolve_announcement(self, announcement: Announcement) -> Announcement | None:
        board, item_id, condition = self[announcement.tracker], announcement.item.id, announcement.condition
        if get_repository_id(item_id) and board.is_skipped(item_id):
            return None
        return replace(
            announcement, condition=replace(condition, repo=self.resolve_scope(board, item_id, condition.repo))
        )

    def find_scope_refusal(self, prefix: str, key: str) -> str | None:
        """Return a reason if the item `key` is in a repository that the agent's `repos` table does not cover."""
        (board, item_id), table = self.locate_item(key), self.get_repo_table(prefix)
        if table is None or not board.repositories.is_organisation:
            return None
        is_covered = (
            self.get_repo(prefix, key) if table.forge == board.name else scopes.is_item_covered(table, board, item_id)
        )
        return None if is_covered else f"it is not in the repository of repos.{table.name}"

    def find_repository_obstacle(self, prefix: str, key: str | None) -> str | None:
        """Return why the agent cannot use the item's repository, or the one in which it works on it."""
        if key:
            board, item_id = self.locate_item(key)
            reason = board.repositories.get_skip_reason(get_repository_id(item_id))
            if reason := reason or self.find_scope_refusal(prefix, key):
                return reason
        forge = self.get_forge(prefix)
        repo = self.get_repo(prefix, key) if forge and forge.repositories else None
        return forge.repositories.get_skip_reason(repo.repository_id) if forge and repo else None

    def find_write_obstacle(self, key: str) -> str | None:
        """Return why writes to the repository of the item `key` wait, if that is one of an organisation."""
        board, item_id = self.locate_item(key)
        return board.write_targets.find_obstacle(get_repository_id(item_id))

    def get_blocker_reason(self, prefix: str, item: Item | None = None, board: Board | None = None) -> str | None:
        """Return why a CI-Blocker or a repository's state stops the agent's work on `item`, or its run without one.

        No CI-Blocker stops the work on an `item` that is a fix.
        """
        key = board.mirror.key(item.id) if item and board else None
        if (reason := self.find_repository_obstacle(prefix, key)) or (
            item and board and item.has(board.labels.ci_blocker)
        ):
            return reason
        repo = self.get_repo(prefix, key)
        if repo is None and item and board and board.repositories.is_organisation:  # the agent has no `repos` table
            repository = board.repositories.get_item_repository(item.id)
            repo = RepoSettings(full_name=repository.full_name) if repository else None
        return self.get_repo_blocker_reason(repo)

    def get_repo_blocker_reason(self, repo: RepoSettings | None) -> str | None:
        """Return why a CI-Blocker stops the work in `repo`. With None, only one that stops all work counts."""
        if (blocker := announcements.find_blocker(self.list_announcements(), repo)) is None:
            return None
        source = Location(self[blocker.tracker], get_repository_id(blocker.item.id))
        target = scopes.find_named_repository(self, repo.full_name) if repo else None
        if target and not source.may_be_named_in(target):  # the reason goes into the item's claim comment
            return "a CI-Blocker is open"
        return f"the CI-Blocker {source.board.format_reference(blocker.item)} is open"

    def has_several_repositories(self, prefix: str) -> bool:
        """Return True if the agent's work is spread over repositories, so that no one of them stops all of it."""
        table, forge = self.get_repo_table(prefix), self.get_forge(prefix)
        is_general = bool(table and not table.url and forge and forge.repositories.is_organisation)
        return is_general and not self.settings.agents[prefix].schedule

    def get_agent_blocker_reason(self, prefix: str) -> str | None:
        """Return why all the work of the agent `prefix` is stopped."""
        is_spread = self.has_several_repositories(prefix)
        return self.get_repo_blocker_reason(None) if is_spread else self.get_blocker_reason(prefix)

    def is_held(self, key: str) -> bool:
        """Return True if the item or its open pull request is held, or will be once the queued writes are sent."""
        job = self._jobs.get_job(key)
        for held_key in filter(None, (key, self.get_pull_key(job))):
            board, item_id = self.locate_item(held_key)
            if holds.is_holding(board.get_projected_item(item_id), board.labels, is_linked_pull=held_key != key):
                return True
        return False

    def is_pull_held(self, key: str) -> bool:
        """Return True if the pull request `key` is held, or the item for which the fleet opened it."""
        item_key = self._dependencies.budgets.get_account_key(key)
        return self.is_held(key) or (split_key(item_key)[0] in self.by_name and self.is_held(item_key))

    def decide_claim(
        self, entry: Entry, agent: AgentSettings, snapshot: claims.ItemSnapshot | None = None
    ) -> claims.ClaimDecision:
        """Decide whether `agent` may claim the item. Any agent of the affected repository may claim a fix."""
        board = self[entry.tracker]
        if reason := self.find_scope_refusal(agent.prefix, board.mirror.key(entry.item.id)):
            return claims.ClaimDecision("leave", reason)
        if entry.item.is_pull and (reason := self._find_pull_refusal(entry, agent)):
            return claims.ClaimDecision("leave", reason)
        table, forge = self.get_repo_table(agent.prefix), self.get_forge(agent.prefix)
        if table and forge and (reason := find_route_refusal(table, forge, board, entry)):
            return claims.ClaimDecision("leave", reason)
        required_labels, snapshot = agent.labels, snapshot or board.build_snapshot(entry)
        if build_item_key(entry.tracker, entry.item.id) == self.selected_key:
            offered = apply_change(snapshot.item, Change(add_labels=(board.labels.ready,)))
            required_labels, snapshot = (), replace(snapshot, item=offered, untrusted_actors=())
        elif entry.item.has(board.labels.ci_blocker):
            named = announcements.get_named_repo(entry)
            repo_name = named and self.resolve_scope(board, entry.item.id, named)
            if not announcements.is_repo_affected(
                repo_name, self.get_repo(agent.prefix, board.mirror.key(entry.item.id))
            ):
                return claims.ClaimDecision("leave", f"it is a fix for {repo_name}")
            required_labels = ()
        decision = claims.decide_claim(snapshot, board.get_identity(agent.prefix), required_labels)
        if decision.action == "claim" and (reason := plan_gate.find_wait_reason(board, entry)):
            return claims.ClaimDecision("leave", reason)
        return decision

    def _find_pull_refusal(self, entry: Entry, agent: AgentSettings) -> str | None:
        """Return why `agent` must not take the pull request `entry` as an item of its own."""
        key = build_item_key(entry.tracker, entry.item.id)
        if entry.record or any(job.key != key and self.get_pull_key(job) == key for job in self._jobs):
            return "it is the pull request of another item"
        return None if self.get_forge(agent.prefix) is self[entry.tracker] else "it is not in the agent's repository"

    def has_live_copy(self, prefix: str) -> bool:
        """Return True if another process with this instance id owns `prefix`, so it has the same claims."""
        agent = self.settings.agents.get(prefix)
        rival = agent and self.get_coordination_board(agent.tracker).find_rival(prefix)
        return bool(rival and rival.status and rival.status.instance == self._dependencies.instance)

    def must_wait_for_copy(self, write: Write) -> bool:
        """Return True if `write` belongs to a claim that another process with this instance id is working on."""
        return not write.operator and bool(self._jobs.get_job(write.item_key)) and self.has_live_copy(write.prefix)

    def check_guard(self, guard: Guard) -> str | None:
        """Return why a write with `guard` must not be sent, according to the mirror."""
        board, item_id = self.locate_item(guard.key)
        if (entry := board.mirror.entry(item_id)) is None:
            return "the item no longer exists"
        job = self._jobs.get_job(guard.key)
        return (job and job.stale_reason) or guard.check(self._build_guard_snapshot(board, entry, guard))

    def _build_guard_snapshot(self, board: Board, entry: Entry, guard: Guard) -> GuardSnapshot:
        item, agent, now = entry.item, board.get_identity(guard.prefix), board.clock.local()
        top = board.get_top_claim(item.id)
        other = top if top and not top.is_held_by(board.instance, guard.prefix) else None
        thread = comments.ThreadSnapshot(guard.replies_to, self._get_answered_ids(guard.key))
        job = self._jobs.get_job(guard.key)
        is_undelegated = bool(job and job.claim.is_won and job.claim.is_delegated) and not is_delegated(item, agent)
        return GuardSnapshot(
            item=item,
            claimed_label=board.labels.claimed,
            now=now,
            other_claim=other.claim if other else None,
            is_other_claim_live=bool(other and other.claim.state == "active" and board.clock.now() < other.expires_at),
            is_lease_lapsed=bool(top and claims.get_lease_status(top.claim, top.renewed_at, 0, now) == "lapsed"),
            heartbeat=entry.record.status.at if entry.record and entry.record.status else None,
            has_rival=bool(guard.replies_to and self.get_coordination_board(board.name).find_rival(guard.prefix)),
            unanswered_ids=comments.list_unanswered_comments(thread, agent),
            is_held=self.is_held(guard.key),
            is_reassigned=is_undelegated or get_claim_ownership(item, agent) == "other",
            is_edited_since=partial(revisions.is_edited_since, entry),
            blocker_reason=self.get_blocker_reason(guard.prefix, item, board),
        )
