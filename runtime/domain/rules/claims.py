"""Which claim owns an item, and whether an agent may claim it."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from runtime.domain.model.items import Event, Item, normalize_name
from runtime.domain.model.jobs import Job
from runtime.domain.model.labels import Labels
from runtime.domain.model.mirror import Note
from runtime.domain.model.records import Claim
from runtime.domain.rules.identity import Identity, Trust, get_claim_ownership, is_delegated
from runtime.domain.rules.label_trust import find_assigner, find_labeller, list_events

LEASE_MARGIN = 0.9
"""The fraction of its lease after which a holder stops, so that it has stopped before another may start."""
LeaseStatus = Literal["good", "unconfirmed", "lapsed"]


class PostedClaim(Struct, frozen=True):
    """A claim, its comment, and that comment's write key."""

    claim: Claim
    note: Note
    key: str
    renewed_at: float = 0
    """The last renewal through `claim.shared`, by the holder's clock."""
    shared_since: float = math.inf
    """An upper bound on that time, by the tracker's clock. It is `inf` unless the status issue has been consulted."""

    @property
    def expires_at(self) -> float:
        """By the tracker's clock. The extra second allows for trackers that round their times down."""
        edited_at = max(self.note.updated_at, self.note.created_at)
        return min(edited_at + self.claim.lease, max(edited_at, self.shared_since) + self.claim.renewal_lease) + 1

    def get_recheck_time(self, now: float) -> float:
        """Return when to test for expiry again. The status issue may reach the mirror after the claim that names it."""
        return min(self.expires_at, now + self.claim.renewal_lease + 1)

    def is_held_by(self, instance: str, prefix: str) -> bool:
        return (self.claim.instance, self.claim.prefix) == (instance, prefix)


def list_claims(notes: Iterable[Note]) -> list[PostedClaim]:
    return [PostedClaim(record.claim, note, record.key) for note in notes if (record := note.record) and record.claim]


def find_top_claim(notes: Iterable[Note], events: Iterable[Event] | None, labels: Labels) -> PostedClaim | None:
    """Return the earliest claim of the highest epoch. An outsider's counts only if it also applied the label."""
    labellers = {normalize_name(event.actor) for event in list_events(events or (), "labelled", labels.claimed)}
    counted = list_claims(
        note for note in notes if note.source != "outsider" or normalize_name(note.author) in labellers
    )
    return min(counted, key=lambda posted: (-posted.claim.epoch, posted.note.position, posted.note.id), default=None)


def was_claimed_by(notes: Iterable[Note], handle: str, time: float) -> bool:
    """Return True if the agent `handle` had a claim among `notes` at `time`, by the tracker's clock."""
    own = (posted for posted in list_claims(notes) if normalize_name(posted.note.handle) == normalize_name(handle))
    return any(
        posted.note.created_at <= time and (posted.claim.state != "released" or time <= posted.note.updated_at)
        for posted in own
    )


def get_claimed_since(notes: Iterable[Note]) -> float:
    """Return when the earliest claim among `notes` that is not released was posted, or 0 if there is none."""
    unreleased = (each for each in list_claims(notes) if each.note.source == "agent" and each.claim.state != "released")
    return min((each.note.created_at for each in unreleased), default=0)


def is_outranked(top: PostedClaim | None, instance: str, prefix: str, epoch: int) -> bool:
    return top is not None and top.claim.epoch >= epoch and not top.is_held_by(instance, prefix)


def is_ahead_of(top: PostedClaim | None, instance: str, job: Job) -> bool:
    """Return True if `instance` wrote the claim `top` after `job` was stored: the job is from a copy or a backup."""
    own = job.claim
    if top is None or not own.is_won or top.claim.state == "released" or not top.is_held_by(instance, job.prefix):
        return False
    # A heartbeat renews a claim only within a lease of `last_write_at`.
    has_later_write = own.posted_at < top.claim.at or own.last_write_at + top.claim.renewal_lease < top.renewed_at
    return top.claim.epoch > own.epoch or (top.key == own.comment_key and own.posted_at > 0 and has_later_write)


def find_conflicting_claim(
    top: PostedClaim | None, notes: Iterable[Note], prefixes: Collection[str]
) -> PostedClaim | None:
    """Return `top` if it is an active claim of another prefix that raced a question from one of `prefixes`."""
    if top is None or top.claim.state != "active" or top.claim.prefix in prefixes:
        return None
    owners = {posted.claim.prefix for posted in list_claims(notes) if posted.claim.state != "released"}
    return None if owners.isdisjoint(prefixes) else top


def get_lease_status(own: Claim | None, renewed_at: float, active_since: float, now: float) -> LeaseStatus:
    """`own` is the holder's claim as the tracker last confirmed it. A deleted claim has lapsed."""
    if own is None or (own.state == "active" and now >= get_lease_deadline(own, renewed_at)):
        return "lapsed"
    return "good" if own.state == "active" and own.at >= active_since else "unconfirmed"


def get_lease_deadline(own: Claim, renewed_at: float) -> float:
    """Return when the holder stops. `renewed_at` is the last confirmed renewal by a heartbeat, if there is one."""
    return min(own.at + own.lease * LEASE_MARGIN, max(own.at, renewed_at) + own.renewal_lease * LEASE_MARGIN)


class ItemSnapshot(Struct, frozen=True, kw_only=True):
    """What the mirror shows of one item."""

    item: Item
    events: tuple[Event, ...] | None
    untrusted_actors: Collection[str] = ()
    """The accounts in `events` whose offers do not count, normalized."""
    top_claim: PostedClaim | None
    has_all_comments: bool = True
    notes: Sequence[Note] = ()
    """The comments that carry a record, in no order."""
    blockers: Sequence[str]
    """The ids of the open items that block it."""
    labels: Labels
    trust: Trust
    active_states: Sequence[str]
    instance: str
    now: float
    """By the tracker's clock."""


class ClaimDecision(Struct, frozen=True):
    action: Literal["claim", "take over", "recover", "leave"]
    reason: str
    until: float | None = None
    """When the decision may change with no change on the board, by the tracker's clock."""

    @property
    def is_allowed(self) -> bool:
        return self.action != "leave"


def is_candidate(item: Item, labels: Labels) -> bool:
    """Return False if no agent can claim `item`. This is much cheaper than `decide_claim`."""
    if not item.open or item.has(labels.tracking):
        return False
    is_assigned = bool(item.assignees or item.delegate) and not item.is_pull
    return is_assigned or item.has(labels.ready) or item.has(labels.claimed)


def decide_claim(snapshot: ItemSnapshot, identity: Identity, required_labels: Sequence[str]) -> ClaimDecision:
    """Decide whether the agent `identity` may claim the item. A new claim needs `required_labels` on it."""
    item, labels, top = snapshot.item, snapshot.labels, snapshot.top_claim
    if not item.open:
        return ClaimDecision("leave", "it is closed")
    if item.has(labels.tracking) or (item.is_pull and not is_candidate(item, labels)):
        return ClaimDecision("leave", "it is not a work item")
    if item.has(labels.hold):
        return ClaimDecision("leave", f"it is held by `{labels.hold}`")
    if get_claim_ownership(item, identity) == "other":
        return ClaimDecision("leave", f"it is assigned to {', '.join(item.assignees)}")
    is_claimed = item.has(labels.claimed)
    if top and top.claim.state != "released":
        owner = top.claim.prefix
        if top.is_held_by(snapshot.instance, identity.prefix) and (is_claimed or top.claim.state == "active"):
            return ClaimDecision("recover", "the claim is this instance's own")
        if top.claim.state == "active" and snapshot.now < top.expires_at:
            return ClaimDecision("leave", f"{owner} has claimed it", top.get_recheck_time(snapshot.now))
        if is_claimed and (top.claim.state == "waiting" or item.has(labels.needs_input)):
            if normalize_name(owner) == normalize_name(identity.prefix):
                return ClaimDecision("take over", "this prefix was waiting on it in another instance")
            return ClaimDecision("leave", f"{owner} is waiting on a person")
    if missing := [label for label in required_labels if not item.has(label)]:
        return ClaimDecision("leave", f"it lacks `{'`, `'.join(missing)}`")
    if is_claimed:
        if item.has(labels.needs_input):
            return ClaimDecision("leave", "it is waiting on a person")
        is_trusted_claim = top and top.claim.state != "released" and top.note.source != "outsider"
        if not is_trusted_claim and (refusal := _check_labeller(snapshot, labels.claimed)):
            return refusal
        is_expired = top and top.claim.state == "active"
        reason = "its claim has expired" if is_expired else "it is labelled claimed, with no claim"
        return ClaimDecision("take over", reason)
    return _decide_unclaimed(snapshot, identity)


def _decide_unclaimed(snapshot: ItemSnapshot, identity: Identity) -> ClaimDecision:
    item, ownership = snapshot.item, get_claim_ownership(snapshot.item, identity)
    if (
        snapshot.active_states
        and not item.is_pull
        and normalize_name(item.state) not in map(normalize_name, snapshot.active_states)
    ):
        return ClaimDecision("leave", f"its state, {item.state}, is not an active one")
    if snapshot.blockers:
        return ClaimDecision("leave", f"it is blocked by {', '.join(snapshot.blockers)}")
    if ownership == "reviewer" and not item.is_pull and not _is_fleet_assignment(snapshot, identity):
        return ClaimDecision("leave", "a person assigned it to the reviewer")
    if item.delegate and (delegate_refusal := _check_delegate(snapshot, identity)):
        return delegate_refusal
    ready, refusal = snapshot.labels.ready, None
    if item.has(ready) and not (refusal := _check_labeller(snapshot, ready)):
        return ClaimDecision("claim", f"it carries `{ready}`")
    if ownership == "mine" and identity.two_account and not item.is_pull and _is_newly_assigned(snapshot, identity):
        assigner = find_assigner(item, snapshot.events or (), identity.account, snapshot.trust)
        verb = "delegated" if item.delegate else "assigned"
        refusal = _check_actor(snapshot, assigner, f"it was {verb} to {identity.account}")
        return refusal or ClaimDecision("claim", f"a person {verb} it to {identity.account}")
    return refusal or ClaimDecision("leave", f"it does not carry `{ready}`")


def _check_delegate(snapshot: ItemSnapshot, identity: Identity) -> ClaimDecision | None:
    """Return the refusal if the delegate is another agent, or if an untrusted account made it override an assignee."""
    item = snapshot.item
    if not is_delegated(item, identity):
        return ClaimDecision("leave", f"it is delegated to {item.delegate}")
    delegator = find_assigner(item, snapshot.events or (), item.delegate, snapshot.trust)
    return _check_actor(snapshot, delegator, f"it was delegated to {item.delegate}") if item.assignees else None


def _check_labeller(snapshot: ItemSnapshot, label: str) -> ClaimDecision | None:
    return _check_actor(snapshot, find_labeller(snapshot.item, snapshot.events or (), label), f"`{label}` was applied")


def _check_actor(snapshot: ItemSnapshot, actor: str, action: str) -> ClaimDecision | None:
    """Return the refusal if `actor` is untrusted. With no `events`, the worker reads them and decides again."""
    is_untrusted = normalize_name(actor) in snapshot.untrusted_actors and not snapshot.trust.is_listed(actor)
    if snapshot.events is None or not is_untrusted:
        return None
    return ClaimDecision("leave", f"{action} by {actor}, who is not trusted; a trusted account must offer it again")


def _is_fleet_assignment(snapshot: ItemSnapshot, identity: Identity) -> bool:
    """Return True if a fleet, and no person, assigned the item to the reviewer, for a question or a review."""
    if snapshot.events is None:  # the worker reads the history, and decides again, before it posts the claim
        return snapshot.top_claim is not None or not snapshot.has_all_comments
    if assignments := list_events(snapshot.events, "assigned", identity.reviewer):
        return normalize_name(max(assignments, key=lambda event: event.position).actor) in snapshot.trust.machines
    # The tracker keeps no history. The fleet reverts its assignment after a question, but not after a review.
    posts = sorted((note for note in snapshot.notes if note.source == "agent"), key=lambda note: note.position)
    is_assigned = False
    for record in (note.record for note in posts if note.record):
        if record.delivered and record.delivered.hand_to:
            is_assigned = False
        elif record.delivered and (record.delivered.review or record.delivered.unresolved):
            is_assigned = True
    return is_assigned or bool(snapshot.top_claim and snapshot.top_claim.claim.question)


def _is_newly_assigned(snapshot: ItemSnapshot, identity: Identity) -> bool:
    if snapshot.events is None:
        return True  # the worker reads the history, and decides again, before it posts the claim
    if not (assignments := list_events(snapshot.events, "assigned", identity.account)):
        return snapshot.top_claim is None
    claimed_at = snapshot.top_claim.note.position if snapshot.top_claim else float("-inf")
    actors = (normalize_name(event.actor) for event in assignments if event.position > claimed_at)
    return any(actor not in snapshot.trust.machines for actor in actors)


def compute_claim_delay(claim_count: int) -> float:
    """Return the seconds to wait after `claim_count` claims on one item, since each is a visible comment."""
    return 0 if claim_count < 3 else min(4.0 ** min(claim_count - 3, 8), 4 * 3600)


def compute_rank(item: Item, labels: Labels, unblocks: bool) -> tuple[bool, int, float, float, int, str]:
    """Return the sort key of an offer: items that unblock others come first, then priority, manual order and age."""
    priorities = [index for index, label in enumerate(labels.priorities) if item.has(label)]
    priority = min([*priorities, item.priority or 99])
    sort_order = math.inf if item.sort_order is None else item.sort_order
    return (not unblocks, priority, sort_order, item.created_at, len(item.identifier), item.identifier)
