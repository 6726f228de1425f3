"""Distinguishes a label that was removed from an item from one that was renamed or deleted on the whole tracker.

An item looks the same after either. So when one loses a protocol label, the tracker's label list is read. If that
label has another id, the mirror retains it on every item that had it, until the fleet has applied it again.

Each repository of an organisation has its own label list, which is read only once an item there depends on it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice

import anyio
import structlog

from runtime.domain.errors import Rejected, SettingsError, TrackerError
from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.repositories import COORDINATION_ID, get_repository_id
from runtime.domain.ports.forge import select_repository
from runtime.domain.ports.tracker import Client, LabelIds, LabelSetup
from runtime.domain.rules.protocol_labels import list_lost_labels, list_replaced_labels
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.mirror.note_writer import PendingRead
from runtime.tracker.mirror.reader import Mirror
from runtime.tracker.mirror.repositories import RepositoryCatalog
from runtime.tracker.mirror.writer import MirrorWriter

RECHECK_INTERVAL = 60
"""Seconds between reads of the label list while a label is missing and cannot be created."""
MAX_FIRST_READS = 10
"""The maximum number of repositories whose label ids one poll reads for the first time."""
NUDGE_INTERVAL = 3600
"""Seconds in which one label causes one nudge in an organisation, where all repositories may share it."""
log = structlog.get_logger()


class LabelGuard:
    def __init__(
        self,
        mirror: Mirror,
        writer: MirrorWriter,
        metadata: BoardMetadata,
        repositories: RepositoryCatalog,
        problems: dict[str, str],
        dependencies: TrackerDependencies,
    ) -> None:
        self._mirror, self._writer, self._metadata, self._problems = mirror, writer, metadata, problems
        self._tracker, self._labels, self._dependencies = mirror.tracker, mirror.labels, dependencies
        self._repositories = repositories
        self._next_repair_at: dict[str, float] = {}
        """By repository id."""
        self._repaired_at: dict[tuple[str, str], float] = {}
        """By repository id and label."""
        self._nudged_at: dict[str, float] = {}
        self._due_ids: set[str] = set()
        self._unread_ids: dict[str, None] = {}
        self._seen_labels: set[tuple[str, str]] = set()

    def is_being_repaired(self, repository_id: str, label: str, since: float) -> bool:
        """Return True if `label` is about to be created again, or was after the `anyio.current_time` `since`."""
        is_missing = label in self._metadata.list_missing_labels(repository_id)
        is_due = is_missing and self._get_subject(repository_id, label) not in self._problems
        return is_due or self._repaired_at.get((repository_id, label), -math.inf) >= since

    def request_check(self, repository_id: str) -> None:
        self._due_ids.add(repository_id)

    def record_used_labels(self, items: Iterable[Item]) -> None:
        """Schedule a read for each repository in which one of `items` is held or claimed by a label of unknown id."""
        for item in items if self._repositories.is_organisation else ():
            repository_id = get_repository_id(item.id)
            for label in (self._labels.hold, self._labels.claimed, self._labels.tracking):
                if item.open and item.has(label) and (repository_id, label) not in self._seen_labels:
                    self._seen_labels.add((repository_id, label))
                    if not self.get_label_ids(repository_id).get(label):
                        self._unread_ids[repository_id] = None

    def take_unread_repositories(self) -> list[str]:
        """Return the next of those that `record_used_labels` has scheduled."""
        taken = list(islice(self._unread_ids, MAX_FIRST_READS))
        for repository_id in taken:
            del self._unread_ids[repository_id]
        return taken

    def list_due_checks(
        self, items: Sequence[Item], read: PendingRead, get_projected: Callable[[str], Item | None]
    ) -> dict[str, set[str]]:
        """Return the protocol labels that `items` have lost for no known reason, by repository id.

        A repository in which an item has just been held is included too. The hold label may have been replaced while
        no item had it. Detected only later, that would undo its removal.
        """
        self.record_used_labels(items)
        due: dict[str, set[str]] = {repository_id: set() for repository_id in sorted(self._due_ids)}
        for item in items:
            old, repository_id = self._mirror.entry(item.id), get_repository_id(item.id)
            if item.open and item.has(self._labels.hold) and not (old and old.item.has(self._labels.hold)):
                due.setdefault(repository_id, set())
            if old and old.item.labels != item.labels and item.updated_at >= old.item.updated_at:
                current = self._writer.apply_own_writes(item, read)
                lost = set(list_lost_labels(get_projected(item.id) or old.item, current, self._labels))
                if lost := lost - {*old.retained_labels, *self._metadata.list_missing_labels(repository_id)}:
                    due.setdefault(repository_id, set()).update(lost)
        return due

    def get_label_ids(self, repository_id: str = COORDINATION_ID) -> Mapping[str, Sequence[str]]:
        """Return the ids of each protocol label, by name, as of the last check."""
        return self._metadata.get_value("label_ids", repository_id) or {}

    async def check_labels(
        self, client: Client, repository_id: str = COORDINATION_ID, lost: Collection[str] = ()
    ) -> list[str]:
        """Read the repository's labels. Return the protocol's that were replaced since the last read.

        One of `lost`, which an item has just lost, also counts if it does not exist: it may never have been read.
        """
        client = select_repository(client, repository_id)
        if not isinstance(client, LabelSetup) or self._repositories.get_skip_reason(repository_id):
            self._due_ids.discard(repository_id)
            return []
        try:
            current = await self._read_ids(client)
        except Rejected, SettingsError:
            self._due_ids.discard(repository_id)
            raise
        self._due_ids.discard(repository_id)
        self._unread_ids.pop(repository_id, None)
        replaced = list_replaced_labels(self.get_label_ids(repository_id), current)
        if repository_id != COORDINATION_ID:
            replaced = sorted({*replaced, *(label for label in lost if not current[label])})
        self._metadata.set_value("label_ids", current, repository_id)
        # A label that the fleet file no longer names needs no repair.
        missing = current.keys() & {*self._metadata.list_missing_labels(repository_id), *replaced}
        self._metadata.set_value("missing_labels", sorted(missing) or None, repository_id)
        if replaced:
            self._next_repair_at.pop(repository_id, None)
        return replaced

    async def repair_labels(self, client: Client, may_create: bool) -> list[tuple[str, list[str]]]:
        """Create the missing labels if `may_create`. Return each label that now exists, with its items' ids."""
        repaired: list[tuple[str, list[str]]] = []
        for repository_id in self._metadata.list_repository_ids("missing_labels"):
            is_due = anyio.current_time() >= self._next_repair_at.get(repository_id, 0)
            if is_due and not self._repositories.get_skip_reason(repository_id):
                try:
                    repaired += (await self._repair_repository(client, repository_id, may_create)).items()
                except Rejected:
                    self._next_repair_at[repository_id] = anyio.current_time() + RECHECK_INTERVAL
                except TrackerError:
                    if not repaired:  # otherwise they must be applied now, and the next poll repairs the rest
                        raise
                    break
        return repaired

    async def _repair_repository(self, client: Client, repository_id: str, may_create: bool) -> dict[str, list[str]]:
        missing, selected = self._metadata.list_missing_labels(repository_id), select_repository(client, repository_id)
        if not missing or not isinstance(selected, LabelSetup):
            return {}
        item_ids = {label: await self._writer.retain_label(label, repository_id) for label in missing}
        await self._dependencies.store.flush()  # once the label exists again, only `retained_labels` shows the loss
        if may_create:
            try:
                await selected.prepare_labels((), create=True)
            except Rejected:
                pass
            except SettingsError as error:
                log.error(f"The missing labels cannot be created on the tracker {self._tracker}. {error}")
        await self.check_labels(client, repository_id)
        repaired = {label: ids for label, ids in item_ids.items() if self.get_label_ids(repository_id).get(label)}
        self._report_missing(repository_id, item_ids, repaired)
        self._repaired_at |= {(repository_id, label): anyio.current_time() for label in repaired}
        remaining = {*self._metadata.list_missing_labels(repository_id)} - repaired.keys()
        self._metadata.set_value("missing_labels", sorted(remaining) or None, repository_id)
        self._next_repair_at[repository_id] = anyio.current_time() + RECHECK_INTERVAL
        return repaired

    async def _read_ids(self, client: LabelSetup) -> dict[str, list[str]]:
        """Return the ids of the tracker's labels that have each protocol label's name."""
        names = {name: normalize_name(name) for name in self._labels.by_key().values()}
        if isinstance(client, LabelIds):
            ids = await client.list_label_ids()
            return {name: sorted(ids.get(normalized, ())) for name, normalized in names.items()}
        missing = set(map(normalize_name, await client.prepare_labels((), create=False)))
        return {name: [] if normalized in missing else [normalized] for name, normalized in names.items()}

    def _get_subject(self, repository_id: str, label: str) -> str:
        """Return the key in `problems`. It has the repository's id, which a rename keeps."""
        return f"label {label} of repository {repository_id}" if repository_id else f"label {label}"

    def _report_missing(
        self, repository_id: str, item_ids: Mapping[str, Sequence[str]], repaired: Collection[str]
    ) -> None:
        """`item_ids` has the open items that had each missing label. One nudge covers all labels that are new."""
        keys, now = {name: key for key, name in self._labels.by_key().items()}, anyio.current_time()
        repository = self._repositories.get_repository(repository_id) if self._repositories.is_organisation else None
        messages = {}
        for label, ids in item_ids.items():
            action = "The fleet applies it to them again." if label in repaired else "Create it, or rename it back."
            message = (
                f"The label `{label}`{f' of {repository.full_name}' if repository else ''} was renamed or deleted. "
                f"The open items that had it ({len(ids)}) keep their state. {action} "
                f"To use another name, set trackers.{self._tracker}.labels.{keys[label]} and restart."
            )
            if self._problems.pop(subject := self._get_subject(repository_id, label), None) is None:
                log.warning(message)
                if not repository or now >= self._nudged_at.get(label, -math.inf) + NUDGE_INTERVAL:
                    messages[label], self._nudged_at[label] = message, now
            if label not in repaired:
                self._problems[subject] = message
        if messages:
            names, body = ", ".join(f"`{label}`" for label in messages), "\n".join(messages.values())
            title = f"Renamed or deleted on the tracker {self._tracker}: {names}"
            self._dependencies.nudges.add_nudge(Nudge(key=f"labels {self._tracker} {names}", title=title, body=body))
