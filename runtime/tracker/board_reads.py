"""The methods of `Board` that read the tracker into the mirror."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from math import inf

import anyio
import structlog
from msgspec.structs import replace

from runtime.domain.errors import NotFound, RateLimited, Rejected, SettingsError, UnstorableRow
from runtime.domain.model.items import Change, Item
from runtime.domain.model.messages import ItemChanged, PollRequested
from runtime.domain.model.mirror import Entry
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.rules.changes import apply_change
from runtime.domain.rules.claims import list_claims
from runtime.domain.rules.holds import has_new_stop
from runtime.domain.rules.protocol_labels import list_lost_labels
from runtime.domain.text.formatting import remove_invisible_characters
from runtime.tracker.board_state import MIN_SHARED_REFRESHES, BoardState
from runtime.tracker.mirror.note_writer import PendingRead
from runtime.tracker.mirror.shared_lease import get_named_id

SHARED_POLL_WINDOW = 1
"""Seconds for which `refresh_item` collects calls for one poll, and then waits for that poll."""
log = structlog.get_logger()


class BoardReads(BoardState):
    @contextmanager
    def skip_if_unstorable(self, item_id: str, subject: str = "item") -> Iterator[None]:
        """Report what the store refuses, until it is stored. Raising would stop the feed, which only repeats it."""
        subject = f"{subject} {remove_invisible_characters(item_id)}"
        try:
            yield
        except UnstorableRow as error:
            if subject not in self.problems:
                log.error(f"Skipped the {subject} of the tracker {self.name}. {error}")
            self.problems[subject] = f"Skipped. {error}"
        else:
            self.problems.pop(subject, None)

    def store_stops(self, items: Sequence[Item], read: PendingRead) -> None:
        """Store the `items` that have become held or CI-Blockers, before any further request can delay that."""
        for item in items:
            if has_new_stop(old := self.mirror.item(item.id), item, self.labels):
                lost = tuple(list_lost_labels(old, item, self.labels)) if old else ()  # kept until they are checked
                with self.skip_if_unstorable(item.id):
                    self.mirror_writer.store_item(apply_change(item, Change(add_labels=lost)), read)
                # `LabelGuard.list_due_checks` cannot recognize a new hold once it is stored.
                if item.has(self.labels.hold):
                    self.label_guard.request_check(get_repository_id(item.id))

    async def check_lost_labels(self, items: Sequence[Item], read: PendingRead) -> None:
        """Call it before `items` are stored, so that a label which was renamed or deleted stays on them."""
        for repository_id, lost in self.label_guard.list_due_checks(items, read, self.get_projected_item).items():
            await self.check_labels(repository_id, lost)

    async def check_labels(self, repository_id: str, lost: Collection[str] = ()) -> None:
        """Find the repository's protocol labels that were renamed or deleted. The next poll repairs them."""
        try:
            replaced = await self.label_guard.check_labels(self.client, repository_id, lost)
        except Rejected:
            return
        except SettingsError as error:
            log.warning(f"The labels of the tracker {self.name} cannot be checked. {error}")
        else:
            if replaced:
                self._bus.publish(PollRequested(self.name))

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        """Refresh the items `ids` in the mirror. Return those that exist, as the tracker returned them.

        The mirror's copy stands in for an item of a skipped repository, which may be hidden and yet not deleted.
        """
        kept = {item.id: item for item in map(self.mirror.item, filter(self.is_skipped, ids)) if item}
        if kept and not (ids := [item_id for item_id in ids if item_id not in kept]):
            return list(kept.values())
        with self.mirror_writer.track_read() as read:
            items = await self.reader.fetch(ids)
            self.store_stops(items, read)
            await self.check_lost_labels(items, read)
            for item in items:
                with self.skip_if_unstorable(item.id):
                    self.mirror_writer.store_item(item, read)
        for item_id in sorted(set(ids) - {item.id for item in items}):
            self.mirror_writer.remove_item(item_id)
        return [*items, *kept.values()]

    async def refresh_item(self, item_id: str) -> None:
        """Bring the item's edits into the mirror. Calls in quick succession share a poll, if the feed allows that."""
        times = self._refresh_times
        times.append(anyio.current_time())
        is_burst = len(times) == MIN_SHARED_REFRESHES and times[-1] - times[0] < SHARED_POLL_WINDOW
        # An organisation's poll may leave a repository unread.
        can_share = self.traits.has_exact_feed and not self.repositories.is_organisation
        if not (is_burst and can_share and await self._wait_for_shared_poll()):
            await self.fetch([item_id])

    async def _wait_for_shared_poll(self) -> bool:
        """Return False if no poll began and ended in time. Only the first waiter requests one, for all of them."""
        self.poll_waiters.append(synced := anyio.Event())
        with anyio.move_on_after(SHARED_POLL_WINDOW):
            await synced.wait()
        if self.poll_waiters[:1] == [synced]:
            self._bus.publish(PollRequested(self.name))
        with anyio.move_on_after(SHARED_POLL_WINDOW):
            await synced.wait()
        return synced.is_set()

    async def read(self, item_id: str, *, is_resync: bool = False) -> Entry | None:
        """Refresh the item and its comments in the mirror. Return None if it no longer exists."""
        if self.mirror.item(item_id) is None:
            await self.fetch([item_id])
        if (item := self.mirror.item(item_id)) and not self.is_skipped(item_id):
            with self.mirror_writer.track_read() as read:
                try:
                    thread = await self.get_writer().read(item)
                    self.store_stops([thread.item], read)
                    notes = await self.inbox.build_notes(thread.comments)
                    untrusted = await self.mirror_writer.label_history.list_untrusted_actors(thread, notes)
                    await self.check_lost_labels([thread.item], read)
                    if is_resync:
                        self.mirror_writer.notes.revert_thread(item_id, notes, read)
                    self.mirror_writer.store_thread(thread, notes, read, untrusted)
                    if untrusted:
                        self.untrusted_actions.handle_label_changes(item_id)
                except NotFound:
                    self.mirror_writer.remove_item(item_id)
            await self._refresh_shared_lease(item_id)
        return self.mirror.entry(item_id)

    async def _refresh_shared_lease(self, item_id: str) -> None:
        """Fetch the status issue that renews the claim to take over, if the mirror lacks it or shows an expiry."""
        if (entry := self.mirror.entry(item_id)) is None:
            return
        job, notes = self.jobs.get_job(self.mirror.key(item_id)), self.mirror.get_record_index(item_id).list_notes()
        own_epoch = job.claim.epoch if job and job.claim.comment_key else inf
        earlier = (posted.note for posted in list_claims(notes) if posted.claim.epoch < own_epoch)
        top = self.shared_lease.find_top_claim(entry, earlier)
        if not (top and top.claim.state == "active" and (issue_id := get_named_id(top.note, item_id))):
            return
        now = self.clock.now()
        if now >= replace(top, shared_since=inf).expires_at or (top.shared_since < inf and now < top.expires_at):
            return
        await self.fetch_lease_issue(issue_id)
        self._bus.publish(ItemChanged(self.mirror.key(item_id)))

    async def fetch_lease_issue(self, issue_id: str) -> None:
        """Fetch the status issue `issue_id`, which a claim names, and record whether it is deleted or unreadable."""
        try:
            await self.fetch([issue_id])
        except Rejected:
            self.shared_lease.record_rejection(issue_id)
        else:
            self.shared_lease.record_read(issue_id, self.clock.now())

    async def wait_for_poll(self) -> None:
        """Wait until the mirror shows everything that happened before now."""
        await anyio.sleep(self.traits.lag)
        self.poll_waiters.append(synced := anyio.Event())
        self._bus.publish(PollRequested(self.name))
        await synced.wait()

    async def wait_for_poll_or_limit(self) -> None:
        """As `wait_for_poll`, but raise `RateLimited` while a limit on one route keeps the polls incomplete."""
        while (limit := self._poll_limit) is None:
            with anyio.CancelScope() as scope:
                self._limit_scopes.add(scope)
                try:
                    return await self.wait_for_poll()
                finally:
                    self._limit_scopes.remove(scope)
        raise RateLimited(str(limit), limit.retry_after, limit.route)

    def set_poll_limit(self, error: RateLimited | None) -> None:
        """Record the limit on one route that the last poll ended with, or None."""
        self._poll_limit = error
        for scope in self._limit_scopes if error else ():
            scope.cancel()
