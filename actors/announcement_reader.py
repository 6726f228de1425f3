"""Publishes changes to one tracker's announcements, and maintains those that this instance created."""

from runtime.api import (
    FLEET,
    Announcement,
    AnnouncementsChanged,
    BlockersChanged,
    Board,
    Condition,
    Draft,
    Entry,
    ItemChanged,
    Kind,
    Message,
    Nudge,
    Receipt,
    Record,
    Tick,
    build_item_key,
    get_repository_id,
)
from runtime.domain.model.messages import RepositoriesChanged, TrackingChanged
from runtime.domain.rules import announcements
from runtime.tracker.fix_items import FIX_KEY_PREFIX, cancel_fix
from runtime.tracker.locations import Location
from runtime.tracker.scopes import find_named_repository
from runtime.tracker.tracking import get_fix_key

CHECK_INTERVAL = 60
FIX_RECHECK_INTERVAL = 5
"""Seconds between checks while a fix item may exist that the mirror does not show yet."""
FIX_TIMEOUT = 5 * 60
"""Seconds that a new blocker may lack a fix before a person is nudged."""


class AnnouncementReader(Kind):
    scope = "tracker"

    async def start(self) -> None:
        self._blockers: dict[str, Announcement] = {}
        self._synced_keys: set[str] = set()
        self._deleted_blockers: dict[str, Announcement] = {}
        """By the key of their fix. The mirror keeps a closed blocker, but not these."""
        self.context.subscribe(TrackingChanged, self.context.tracker)
        self.context.subscribe(RepositoriesChanged, self.context.tracker)
        self._publish_changes()
        self.context.cell.ref.tell(Tick())

    async def receive(self, message: Message) -> None:
        if isinstance(message, TrackingChanged | RepositoriesChanged):
            self._publish_changes()
        if not (self.context.mode.terminal or self.context.mode.dry_run):
            await self._reconcile_announcements()

    def _list_open(self) -> list[Announcement]:
        return [each for each in self.context.boards.list_announcements() if each.tracker == self.context.tracker]

    def _publish_changes(self) -> None:
        before, self._blockers = self._blockers, {a.key: a for a in self._list_open() if a.priority == "CI-Blocker"}
        for key in sorted(self._blockers.keys() - before.keys()):
            self.context.log_decision("CI-Blocker open", self._blockers[key].message, key)
        for key in sorted(before.keys() - self._blockers.keys()):
            self.context.log_decision("CI-Blocker closed", before[key].message, key)
            self.context.values.pop(key, None)
            if self.context.board.mirror.entry(before[key].item.id) is None:
                self._deleted_blockers[get_fix_key(before[key])] = before[key]
        if self._blockers != before:
            self.context.publish(BlockersChanged())
        self.context.publish(AnnouncementsChanged())

    async def _reconcile_announcements(self) -> None:
        board, tracking = self.context.board, self.context.tracking
        if self.context.is_standby_copy():  # both would create the fix item of a blocker
            return self.context.after(CHECK_INTERVAL, Tick())
        await self._cancel_unneeded_fixes()
        own = [
            announcement
            for announcement in self._list_open()
            if announcement.condition.instance == self.context.instance
        ]
        if any(
            announcement.priority == "CI-Blocker" and announcement.key not in self._synced_keys for announcement in own
        ):
            await board.wait_for_poll()  # another fleet may have raised the same one, and only the survivor gets a fix
        self._synced_keys = {announcement.key for announcement in own}
        duplicates = announcements.list_duplicates(self._list_open())
        for duplicate, survivor in duplicates:
            prefix = duplicate.prefix if duplicate.prefix in self.context.settings.agents else FLEET
            if duplicate in own or survivor in own:
                target = Location(board, get_repository_id(duplicate.item.id))
                reference = _format_reference(survivor, Location(board, get_repository_id(survivor.item.id)), target)
                tracking.close_announcement(prefix, duplicate, f"The same as {reference}.")
        for announcement in self._list_open():
            if any(announcement is duplicate for duplicate, _ in duplicates) or (
                announcement in own and tracking.close_if_stale(announcement)
            ):
                continue
            if announcement in own and announcement.condition.item:
                self.context.subscribe(ItemChanged, announcement.condition.item)
            if announcement.priority == "CI-Blocker":
                await self._reconcile_blocker(announcement, own=announcement in own)
        now = board.clock.now()
        expiries = [at - now for announcement in own if (at := announcement.condition.expires or 0) > now]
        if own or self._blockers:
            self.context.after(min([CHECK_INTERVAL, self.context.settings.nudge.repeat, *expiries]), Tick())

    async def _cancel_unneeded_fixes(self) -> None:
        """Cancel each open fix item whose blocker, on this tracker, was closed or deleted."""
        context = self.context
        for board in context.boards:
            is_readable = board.is_synced and not context.storage.get_storage_error()  # a query waits for a commit
            if not is_readable or any(write.key.startswith(FIX_KEY_PREFIX) for write in board.writes):
                context.after(FIX_RECHECK_INTERVAL, Tick("fixes"))
            for fix in await board.mirror.query_items("open_fix_items") if is_readable else ():
                deleted = self._deleted_blockers.get(fix.record.key if fix.record else "")
                blocker = await context.tracking.find_blocker_of(fix) or deleted
                if blocker and blocker.tracker == context.tracker and (blocker is deleted or not blocker.item.open):
                    context.subscribe(ItemChanged, board.mirror.key(fix.item.id))
                    if self._should_cancel_fix(board, fix, blocker):
                        cancel_fix(board, fix, "Its CI-Blocker was closed, so this is no longer needed.")

    def _should_cancel_fix(self, board: Board, fix: Entry, blocker: Announcement) -> bool:
        """One instance decides: the one that has claimed `fix`, or while none has, the one that raised `blocker`."""
        context = self.context
        if (job := context.jobs.get_job(board.mirror.key(fix.item.id))) is None:
            return blocker.condition.instance == context.instance and not fix.item.has(board.labels.claimed)
        # An agent that closes the blocker which it is fixing still has to publish that work.
        return context.tracking.get_closing_handle(blocker) != board.get_identity(job.prefix).handle

    async def _reconcile_blocker(self, blocker: Announcement, *, own: bool) -> None:
        subject = find_named_repository(self.context.boards, blocker.condition.repo)
        if subject and subject.board.repositories.get_skip_reason(subject.repository_id):  # nobody can fix it now
            return
        fix = await self.context.tracking.find_fix(blocker)
        if own and fix is None:
            self._create_fix(blocker)
        elif own and fix and blocker.prefix != FLEET:  # the CI watch closes its own when the checks pass
            self.context.subscribe(ItemChanged, build_item_key(fix.tracker, fix.item.id))
            if fix.item.state_type == "completed":
                self.context.tracking.close_announcement(blocker.prefix, blocker, "Its fix is done.")
                return
        now, repeat = self.context.now(), self.context.settings.nudge.repeat
        due = self.context.values.setdefault(blocker.key, now + min(FIX_TIMEOUT, repeat))
        if now >= due and (problem := await self._find_blocker_problem(blocker)):
            self.context.values[blocker.key] = now + repeat
            title = f"{blocker.item.identifier} - {blocker.item.title}"
            body = f"The fleet is waiting on this CI-Blocker, and {problem}.\n\n{blocker.item.url}".strip()
            self.context.nudges.add_nudge(Nudge(key=f"blocker {blocker.key}", title=title, body=body))

    async def _find_blocker_problem(self, blocker: Announcement) -> str | None:
        board = self.context.board
        last = board.cycles.get_current(blocker.prefix)
        if (
            last
            and last.status
            and not self.context.leadership.is_owner(blocker.prefix)
            and board.clock.now() >= last.expires_at
        ):
            return f"its author, {blocker.prefix}, is gone"
        for other in self.context.boards:
            fixes = (entry for entry in await other.mirror.list_tracked_items() if _is_live_fix(other, entry))
            if any(self._is_fix_for(other, fix, blocker) for fix in fixes):
                return None
        return "nothing is being done to fix it"

    def _is_fix_for(self, board: Board, fix: Entry, blocker: Announcement) -> bool:
        """Return False if `fix` is for another repository of the organisation that `blocker` names one of."""
        boards = self.context.boards
        if (subject := find_named_repository(boards, blocker.condition.repo)) is None:
            return True
        if board is subject.board:
            return get_repository_id(fix.item.id) == subject.repository_id
        return boards.resolve_scope(board, fix.item.id, announcements.get_named_repo(fix)) in (
            "",
            blocker.condition.repo,
        )

    def _locate_fix(self, name: str) -> Location:
        """Return where an agent would take a fix for the repository `name`, or for "" one that stops all."""
        boards = self.context.boards
        subject = find_named_repository(boards, name)
        for agent in self.context.settings.agents.values():
            board, table = boards[agent.tracker], boards.get_repo_table(agent.prefix)
            repo = (table and boards.find_named_repo(table, name)) if name else boards.get_repo(agent.prefix, None)
            if not agent.schedule and (repo or not name):
                own = boards.locate_repo(repo) or subject
                return own if own and own.board is board else Location(board)
        return subject if subject and subject.board is self.context.board else Location(self.context.board)

    def _create_fix(self, blocker: Announcement) -> None:
        boards, repo = self.context.boards, blocker.condition.repo
        target, source = self._locate_fix(repo), Location(self.context.board, get_repository_id(blocker.item.id))
        board = target.board
        if board.writes.get_failure(get_fix_key(blocker)):
            return
        # The CI watch's text comes from the affected repository, wherever it was announced.
        origin_of_text = (find_named_repository(boards, repo) if blocker.prefix == FLEET else None) or source
        is_shared = origin_of_text.may_share_with(target)
        scope = f" in {repo}" if target.is_in_organisation and repo else ""
        body = f"All other work{scope} waits for this, because of {_format_reference(blocker, source, target)}."
        draft = Draft(
            title=f"Fix: {blocker.message if is_shared else 'CI is failing'}",
            body=f"{body}\n\n{blocker.item.body}" if is_shared else body,
            labels=(board.labels.ready, board.labels.ci_blocker),
            repository_id=target.repository_id,
        )
        origin = self.context.budgets.get_origin(blocker.key)  # so that a blocker does not restart `item_created_items`
        record = Record(
            key=get_fix_key(blocker), condition=Condition(key=blocker.condition.key, repo=repo), origin=origin
        )
        if not board.writes.get_receipt(record.key):
            self.context.background(self._wait_for_fix, board.create(FLEET, draft, record))

    async def _wait_for_fix(self, fix: Receipt) -> None:
        """Reconcile again once the fix exists, in order to subscribe to its changes."""
        if (await fix.wait()).sent:
            self.context.cell.ref.tell(Tick())


def _format_reference(announcement: Announcement, source: Location, target: Location) -> str:
    """Return the name of `announcement`, which is in `source`, for text in `target`."""
    if not source.may_be_named_in(target):
        return "an announcement in a private repository"
    if source.board is target.board:
        return source.board.names.format_link(announcement.item, target.repository_id)
    return announcement.item.url or announcement.item.title


def _is_live_fix(board: Board, entry: Entry) -> bool:
    item, labels = entry.item, board.labels
    if not item.has(labels.ci_blocker) or item.has(labels.tracking) or item.has(labels.hold):
        return False
    return item.has(labels.ready) or item.has(labels.claimed)
