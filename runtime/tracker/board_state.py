"""The components of one tracker's `Board`, and the queries on them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import anyio
from msgspec.structs import replace

from runtime.domain.errors import RateLimited
from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.jobs import Job
from runtime.domain.model.labels import Labels
from runtime.domain.model.mirror import Entry
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.pulls import CommitIdentity
from runtime.domain.model.records import Status
from runtime.domain.model.repositories import COORDINATION_ID, get_repository_id
from runtime.domain.model.settings import TrackerSettings
from runtime.domain.model.writes import (
    Update,
)
from runtime.domain.ports.forge import select_repository
from runtime.domain.ports.tracker import Client, Feed, Traits, Writer
from runtime.domain.rules import claims, status
from runtime.domain.rules.changes import apply_change
from runtime.domain.rules.identity import Identity
from runtime.tracker.clock import TrackerClock
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.ignored_members import IgnoredMembers
from runtime.tracker.item_names import ItemNames
from runtime.tracker.label_guard import LabelGuard
from runtime.tracker.mirror.cycles import CycleIndex
from runtime.tracker.mirror.inbox import Inbox
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.mirror.reader import Mirror
from runtime.tracker.mirror.repositories import RepositoryCatalog
from runtime.tracker.mirror.session_inbox import SessionInbox
from runtime.tracker.mirror.stale import StaleState, is_pull_of
from runtime.tracker.mirror.writer import MirrorWriter
from runtime.tracker.offline import OfflineClient
from runtime.tracker.pool import ClientPool
from runtime.tracker.refusals.deferred import DeferredReads
from runtime.tracker.refusals.monitor import RefusalMonitor
from runtime.tracker.untrusted_actions import UntrustedActions
from runtime.tracker.write_queue import WriteQueue
from runtime.tracker.write_targets import WriteTargets

FLEET = "Boardmate"
"""The prefix of the fleet's own posts, such as the CI watch's announcements."""
OPERATOR = "Operator"
"""The prefix of a person's actions through the command line or the dashboard."""
UNREACHABLE = "connection"
"""The subject in `Board.problems` while the feed cannot be read."""
READ_ONLY = "writes"
"""The subject in `Board.problems` while writes wait because the project is archived."""
MIN_SHARED_REFRESHES = 3
"""From this many items, one poll takes fewer requests than a fetch of each."""


class BoardState(ABC):
    def __init__(self, settings: TrackerSettings, traits: Traits, dependencies: TrackerDependencies) -> None:
        name, offline = settings.name, OfflineClient(settings.name)
        self.name, self.settings, self.traits, self.secrets = name, settings, traits, dependencies.settings.secrets
        self.instance, self.process_ids = dependencies.instance, dependencies.process_ids
        self.jobs, self.comments, self.nudges = dependencies.jobs, dependencies.comments, dependencies.nudges
        self.generate_key, self.flush, self._bus = dependencies.generate_key, dependencies.store.flush, dependencies.bus
        self.clock: TrackerClock = TrackerClock(dependencies.now)
        self.problems: dict[str, str] = {}
        """What the operator should know, by subject."""

        self.writes = WriteQueue(name, dependencies)
        self.metadata = metadata = BoardMetadata(name, dependencies.store)
        self.refusals = RefusalMonitor(name, metadata, self.problems, dependencies, lambda: self.is_available)
        self.deferred_reads = DeferredReads(metadata)
        self.mirror = mirror = Mirror(name, dependencies.store, settings.labels, metadata)
        self.repositories = RepositoryCatalog(name, dependencies, share_private=settings.share_private)
        self.names = ItemNames(self.repositories, traits)
        self.write_targets = WriteTargets(self.repositories, self.writes)
        self.cycles = CycleIndex(mirror, dependencies)
        self.inbox = Inbox(name, metadata, dependencies, self.clock.now)
        self.session_inbox = SessionInbox(name, dependencies, self.clock.now)
        self.stale_state = StaleState(name, metadata, self.inbox, self.writes, dependencies)
        self.mirror_writer = MirrorWriter(
            mirror, metadata, self.cycles, self.inbox, self.stale_state, dependencies, traits, self.clock.now
        )
        self.shared_lease = self.mirror_writer.shared_lease
        self.ignored_members = IgnoredMembers(name, metadata, self.nudges, dependencies.now)
        self.untrusted_actions = UntrustedActions(
            mirror=mirror,
            inbox=self.inbox,
            label_history=self.mirror_writer.label_history,
            ignored_members=self.ignored_members,
            format_reference=self.format_reference,
            find_pull_job=self.find_pull_job,
            queue_hold=self._queue_hold,
        )
        self.review_read_times: dict[str, float] = {}
        """When the last read of each pull request's reviews began, by the tracker's clock."""
        self.request_read_times: dict[str, float] = {}
        """The same for its review requests."""
        self.ci_reads: dict[tuple[str, str], anyio.Event] = {}
        """The repositories that the CI watch reads on demand, by table name and repository id."""
        self.label_guard = LabelGuard(
            mirror, self.mirror_writer, metadata, self.repositories, self.problems, dependencies
        )

        self.pool: ClientPool | None = None
        """None if the board is only read from the state directory."""
        self.url = ""
        self.client: Client = offline
        """The adapter's client. `reader` and `feed` are the same, or fallbacks for what it lacks."""
        self.reader: Client = offline
        self.feed: Feed = offline
        self.clients: Mapping[str, Client] = {}
        self.writers: Mapping[str, Writer] = {}
        self.identities: dict[str, Identity] = {}
        """These three are by prefix. An agent without an entry uses the fleet's."""
        self.creatable_labels: Sequence[str] = ()
        self.commit_identities: dict[str, CommitIdentity] = {}
        """A cache, by account."""

        self.polled_at: float | None = None
        """When the last successful poll began."""
        self.interrupted_at = 0.0
        """When a request last failed. The tracker may have been restored since."""
        self.needs_verification = True
        """The next poll must first check for a restore: at start-up, and after a failed request."""
        self.credential_errors: dict[str, str] = {}
        """Why the tracker rejects a credential, by account. The feed's account is ""."""
        self.retry_delay = 0.0
        """Seconds that the poller waits before its next attempt, after a failure."""
        self.has_more_pages = False
        """The last page that was read is not the end of the feed."""
        self.poll_waiters: list[anyio.Event] = []
        self._refresh_times: deque[float] = deque(maxlen=MIN_SHARED_REFRESHES)
        """The event-loop times of the last calls of `refresh_item`."""
        self._poll_limit: RateLimited | None = None
        self._limit_scopes: set[anyio.CancelScope] = set()

    @property
    def labels(self) -> Labels:
        return self.settings.labels

    @property
    def is_connected(self) -> bool:
        """False until the tracker has passed its start-up checks. A later outage does not reset it."""
        return bool(self.clients)

    @property
    def is_synced(self) -> bool:
        """True once a poll has succeeded in this process, so that the mirror's holds and blockers can be relied on."""
        return self.polled_at is not None

    @property
    def is_available(self) -> bool:
        """True if writes may be sent: the mirror has been read, and there is no outage now."""
        return self.is_synced and UNREACHABLE not in self.problems

    def iterate_problems(self) -> Iterator[tuple[str, str]]:
        """Yield the subject and message of each problem. An outage that a refusal explains is not listed again."""
        for subject, message in self.problems.items():
            if subject != UNREACHABLE or not self.refusals.is_reported(message):
                yield subject, message
        yield from self.ignored_members.iterate_problems()

    def get_identity(self, prefix: str) -> Identity:
        return self.identities.get(prefix) or replace(self.identities[FLEET], prefix=prefix, handle=prefix.lower())

    def is_own_status(self, state: Status | None) -> bool:
        return status.is_own(state, self.instance, self.process_ids)

    def find_rival(self, prefix: str) -> status.Cycle | None:
        """Return the status issue of `prefix` if a live process of another state directory owns it."""
        last = self.cycles.get_current(prefix)
        return last if last and not self.is_own_status(last.status) and self.clock.now() < last.expires_at else None

    def record_interruption(self) -> None:
        self.interrupted_at, self.needs_verification = self.clock.local(), True

    def record_credential_error(self, account: str, error: Exception) -> None:
        """Record that the tracker rejects the credential of `account`. The first one nudges the operator."""
        if not self.credential_errors:
            body = (
                f"{error} Work on this tracker waits, and nothing is lost. Put a valid token in "
                f"trackers.{self.name}.api_key or the agent's api_key, or restart with a new value in its variable."
            )
            title = f"The tracker {self.name} refuses the fleet's token"
            self.nudges.add_nudge(Nudge(key=f"credential {self.name}", title=title, body=body, is_required=True))
        self.credential_errors[account] = str(error)

    def get_client(self, prefix: str, repository_id: str = COORDINATION_ID) -> Client:
        """`repository_id` matters to the verbs that take no item id."""
        return select_repository(self.clients.get(prefix, self.client), repository_id)

    def get_writer(self, prefix: str = FLEET, repository_id: str = COORDINATION_ID) -> Writer:
        return select_repository(self.writers.get(prefix) or self.writers[FLEET], repository_id)

    async def trusts(self, author: str, can_write: bool | None = None) -> bool:
        """Return True if `author` is trusted on every item. In an organisation, write access to one is not enough."""
        if self.repositories.is_organisation:
            return self.inbox.trust.is_listed(author)
        return await self.trusts_account(author, can_write, item_id="")

    async def trusts_account(self, account: str, can_write: bool | None = None, *, item_id: str) -> bool:
        """Return True if `account` is trusted in the repository of the item `item_id`."""
        return await self.inbox.permissions.is_trusted(account, can_write, item_id=item_id)

    async def trusts_author(self, item: Item) -> bool:
        return await self.trusts_account(item.author, item.author_can_write, item_id=item.id)

    def find_pull_job(self, pull_id: str) -> Job | None:
        """Return the job whose pull request is this tracker's item `pull_id`."""
        item = self.mirror.item(pull_id)
        return next((job for job in self.jobs if item and is_pull_of(job, item)), None)

    def format_reference(self, item: Item) -> str:
        return self.names.format_reference(item)

    def is_skipped(self, item_id: str) -> bool:
        return self.repositories.get_skip_reason(get_repository_id(item_id)) is not None

    def get_projected_item(self, item_id: str) -> Item | None:
        """Return the item with its queued updates applied, except for the removal of the hold label."""
        item = self.mirror.item(item_id)
        for write in self.writes.list_writes(item_id):
            if item and isinstance(write.operation, Update):
                change, hold = write.operation.change, normalize_name(self.labels.hold)
                removed = tuple(label for label in change.remove_labels if normalize_name(label) != hold)
                item = apply_change(item, replace(change, remove_labels=removed))
        return item

    def get_top_claim(self, item_id: str) -> claims.PostedClaim | None:
        if (entry := self.mirror.entry(item_id)) is None:
            return None
        return self.shared_lease.find_top_claim(entry, self.mirror.get_record_index(item_id).list_notes())

    def build_snapshot(self, entry: Entry) -> claims.ItemSnapshot:
        blockers = []
        for blocker in entry.item.blocked_by or ():
            other = self.mirror.item(blocker.id)
            if other.open if other else not blocker.done:
                blockers.append(other.identifier if other else blocker.id)
        return claims.ItemSnapshot(
            item=entry.item,
            events=entry.events,
            untrusted_actors=entry.untrusted_actors,
            top_claim=self.get_top_claim(entry.item.id),
            has_all_comments=entry.whole,
            notes=self.mirror.get_record_index(entry.item.id).list_notes(),
            blockers=blockers,
            labels=self.labels,
            trust=self.inbox.trust,
            active_states=self.settings.active_states,
            instance=self.instance,
            now=self.clock.now(),
        )

    @abstractmethod
    def _queue_hold(self, item_id: str, key: str) -> None:
        """Queue the hold label for the item `item_id`, once for each `key`."""
