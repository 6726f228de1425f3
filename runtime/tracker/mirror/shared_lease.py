"""The status issues that renew a board's claims. `runtime.domain.rules.shared_leases` has the rules."""

import re
from collections.abc import Iterable
from math import inf

from msgspec.structs import replace

from runtime.domain.model.mirror import Entry, Note
from runtime.domain.model.records import Claim, Record, Status
from runtime.domain.model.repositories import COORDINATION_ID, build_item_id, get_repository_id
from runtime.domain.rules import claims, shared_leases
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.mirror.reader import Mirror

_ISSUE_NUMBER = re.compile("[0-9]{1,9}")


class SharedLeaseIndex:
    def __init__(self, mirror: Mirror, dependencies: TrackerDependencies) -> None:
        self._mirror, self._instance, self._budgets = mirror, dependencies.instance, dependencies.budgets
        self.selected_id: str | None = None
        """The status issue that this instance renews its claims with. The status cycles set it."""
        self.unread_ids: set[str] = set()
        """The issues that the next poll fetches, because the expiry of an active claim is unknown without them."""
        self._rejected_ids: set[str] = set()
        """The issues whose last read was rejected, so that the mirror's copy may be out of date."""
        self._deletion_times: dict[str, float] = {}
        """By issue id: when a read first found it deleted, by the tracker's clock. No renewal can be later."""
        self._confirmed: dict[str, Entry] = {}
        """This instance's open issues as it last wrote them, by id. A person's edit or deletion ends no renewal."""

    def get_issue_id(self, repository_id: str = COORDINATION_ID) -> str | None:
        """Return the issue that a claim in `repository_id` may name. Every reader of the claim must see that issue."""
        issue = self._mirror.entry(self.selected_id) if self.selected_id else None
        is_usable = issue and issue.record and issue.item.open and repository_id == COORDINATION_ID
        return self.selected_id if is_usable else None

    def find_top_claim(self, entry: Entry, notes: Iterable[Note]) -> claims.PostedClaim | None:
        """Return the top claim among `notes`, which are comments on `entry`, with its last renewal."""
        top, item_id = claims.find_top_claim(notes, entry.events, self._mirror.labels), entry.item.id
        if top is None or (issue_id := get_named_id(top.note, item_id)) is None:
            return top
        if issue_id in self._rejected_ids:
            shared_since = inf
        elif issue := self._mirror.entry(issue_id):
            shared_since = shared_leases.compute_lease_start(top.claim, item_id, issue)
        else:
            shared_since = self._deletion_times.get(issue_id, inf)
        if shared_since == inf and top.claim.state == "active" and entry.item.open:
            self.unread_ids.add(issue_id)
        return replace(top, renewed_at=self.get_renewed_at(top.claim, item_id), shared_since=shared_since)

    def record_read(self, issue_id: str, now: float) -> None:
        """Record that the mirror shows the result of a fetch of `issue_id` that ended at the tracker's time `now`."""
        self._rejected_ids.discard(issue_id)
        self.unread_ids.discard(issue_id)
        if self._mirror.entry(issue_id) is None:
            self._deletion_times.setdefault(issue_id, now)

    def record_rejection(self, issue_id: str) -> None:
        self._rejected_ids.add(issue_id)

    def get_confirmed_status(self, issue_id: str) -> Status | None:
        issue = self._confirmed.get(issue_id)
        return issue.record.status if issue and issue.record else None

    def get_renewed_at(self, claim: Claim, item_id: str) -> float:
        """Return the time of the last renewal of `claim` that the tracker has confirmed, by the holder's clock."""
        if claim.shared is None:
            return claim.at
        issue_id = build_item_id(claim.shared.issue_id, get_repository_id(item_id))
        return shared_leases.get_renewed_at(
            claim, item_id, self._confirmed.get(issue_id) or self._mirror.entry(issue_id)
        )

    def index_issue(self, issue: Entry) -> None:
        """Call it for each new version of an item."""
        self._deletion_times.pop(issue.item.id, None)
        if not (issue.record and (status := issue.record.status)):
            return
        issue_id, repository_id = issue.item.id, get_repository_id(issue.item.id)
        for renewal in status.renewals:
            item_id = build_item_id(renewal.item_id, repository_id)
            for note in self._mirror.get_record_index(item_id).list_notes():
                self.merge_usage(item_id, note)
        old, old_status = self._confirmed.get(issue_id), self.get_confirmed_status(issue_id)
        # A person has saved an outdated body. After a restore of the tracker, the update time is older too.
        is_reverted = old and old_status and status.at < old_status.at and issue.item.updated_at >= old.item.updated_at
        if not issue.item.open:
            self._confirmed.pop(issue_id, None)
        elif status.instance == self._instance and not is_reverted:
            self._confirmed[issue_id] = issue

    def merge_usage(self, item_id: str, note: Note) -> None:
        """Merge the spend that was recorded with the renewals of the claim in `note`, if its author is trusted."""
        claim = note.record.claim if note.record and note.source == "agent" else None
        issue_id = get_named_id(note, item_id)
        if claim and issue_id and (usage := shared_leases.find_usage(claim, item_id, self._mirror.entry(issue_id))):
            item = self._mirror.item(item_id)
            is_held = bool(item and item.has(self._mirror.labels.hold))
            self._budgets.merge_record(self._mirror.key(item_id), Record(key="", usage=usage), is_held=is_held)


def get_named_id(note: Note, item_id: str) -> str | None:
    """Return the id of the status issue that the claim in `note` names.

    An untrusted account may name only a number. That can shorten its own claim, and has no other effect.
    """
    shared = note.record.claim.shared if note.record and note.record.claim else None
    if shared is None or not (note.source == "agent" or _ISSUE_NUMBER.fullmatch(shared.issue_id)):
        return None
    return build_item_id(shared.issue_id, get_repository_id(item_id))
