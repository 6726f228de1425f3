"""The items that agents could claim, in priority order. An update costs O(log n), and never scans the board.

An item that reaches the head of a heap while its repository is stopped is deferred: it leaves the heap until
`resume_deferred` finds that repository free. It therefore neither starves other repositories, nor slows a dispatch.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.agent.services import Services
from runtime.api import AgentSettings, Entry, build_item_key, get_repository_id, normalize_name, split_key
from runtime.domain.rules import claims
from runtime.tracker.plan_gate import get_parent_id

Rank = tuple[bool, int, float, float, int, str]


@dataclass(eq=False)
class AgentGroup:
    """Agents that would claim the same items, and the heap of those items."""

    agents: list[AgentSettings]
    is_for_fixes: bool
    heap: list[tuple[Rank, str]] = field(default_factory=list)


def _create_groups(agents: list[AgentSettings]) -> tuple[AgentGroup, AgentGroup]:
    """Return one group for ordinary items and one for fixes, which a CI-Blocker does not stop."""
    return AgentGroup(agents, False), AgentGroup(agents, True)


type IsStopped = Callable[[AgentGroup, str], bool]
"""Returns True if the state of its repository keeps the group from claiming the item with the given key."""
type Head = tuple[Rank, int, int, str, AgentGroup]


class Partition(NamedTuple):
    """The items of a group that are stopped and resumed together."""

    group: AgentGroup
    item_repository_id: str
    work_repository_id: str | None


class QueueEntry(NamedTuple):
    rank: Rank
    groups: tuple[AgentGroup, ...]
    since: float


class ReadyQueue:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._entries: dict[str, QueueEntry] = {}
        self._blocks: dict[str, set[str]] = {}
        self._blocked_by: dict[str, set[str]] = {}
        self._groups_by_tracker: dict[str, list[tuple[AgentGroup, AgentGroup]]] = {
            name: [] for name in services.settings.trackers
        }
        self._groups_by_prefix: dict[str, tuple[AgentGroup, AgentGroup]] = {}
        """For items that only the prefix that has claimed them may take."""
        self._nonempty_groups: dict[AgentGroup, None] = {}
        self._deferred: dict[Partition, set[str]] = {}
        self._partitions_by_key: dict[str, set[Partition]] = {}
        groups: dict[object, list[AgentSettings]] = {}
        for agent in services.settings.agents.values():
            if not agent.schedule:
                account = services.boards[agent.tracker].get_identity(agent.prefix).account
                labels = frozenset(map(normalize_name, agent.labels))
                groups.setdefault((agent.tracker, account, agent.repo, labels), []).append(agent)
                self._groups_by_prefix[normalize_name(agent.prefix)] = _create_groups([agent])
        for agents in groups.values():
            self._groups_by_tracker[agents[0].tracker].append(_create_groups(agents))

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def get_queued_at(self, key: str) -> float:
        return self._entries[key].since

    def remove_item(self, key: str) -> None:
        self._entries.pop(key, None)
        self._discard_deferred(key)

    def update_blockers(self, key: str, entry: Entry | None) -> set[str]:
        """Record the blockers of `entry`. Return the keys of the items whose rank may have changed as a result."""
        blockers = entry.item.blocked_by if entry and entry.item.open else None
        current = {build_item_key(entry.tracker, blocker.id) for blocker in blockers or ()} if entry else set()
        if entry and entry.item.open and (parent_id := get_parent_id(entry)):
            current.add(build_item_key(entry.tracker, parent_id))  # its progress and its hold decide when this starts
        previous = self._blocked_by.pop(key, set())
        if current:
            self._blocked_by[key] = current
        for blocker in previous - current:
            self._blocks[blocker].discard(key)
            if not self._blocks[blocker]:
                del self._blocks[blocker]
        for blocker in current - previous:
            self._blocks.setdefault(blocker, set()).add(key)
        return (current ^ previous) | self._blocks.get(key, set())

    def update_item(self, key: str, entry: Entry | None) -> float | None:
        """Add, re-rank or remove the item. Return the seconds until another instance's lease on it ends, if any."""
        old, was_deferred = self._entries.pop(key, None), self._discard_deferred(key)
        if entry is None:
            return None
        boards = self._services.boards
        board, item = boards[entry.tracker], entry.item
        if not (claims.is_candidate(item, board.labels) or key == boards.selected_key):
            return None
        if board.mirror.has_unread_blockers(item):
            return None
        snapshot, is_fix = board.build_snapshot(entry), item.has(board.labels.ci_blocker)
        top = snapshot.top_claim if snapshot.top_claim and snapshot.top_claim.claim.state != "released" else None
        own = self._groups_by_prefix.get(normalize_name(top.claim.prefix)) if top else None
        claimant = own[0].agents[0] if own else None
        has_lease = bool(top and snapshot.now < top.expires_at)
        groups, until = [], None
        if own and claimant and claimant.tracker == entry.tracker:
            groups += [own[is_fix]] if boards.decide_claim(entry, claimant, snapshot).is_allowed else []
        is_reserved = groups and top and (top.claim.state == "waiting" or has_lease)
        for pair in () if is_reserved else self._groups_by_tracker[entry.tracker]:
            agent = pair[0].agents[-1 if pair[0].agents[0] is claimant else 0]
            if is_fix or key == boards.selected_key or all(map(item.has, agent.labels)):
                decision = boards.decide_claim(entry, agent, snapshot)
                until = decision.until or until
                if decision.is_allowed:
                    groups.append(pair[is_fix])
        if own and top and top.claim.state == "active" and has_lease:  # the claimant may be on standby until then
            until = top.get_recheck_time(snapshot.now)
        if groups:
            rank = claims.compute_rank(item, board.labels, key in self._blocks)
            self._entries[key] = QueueEntry(rank, tuple(groups), old.since if old else self._services.now())
            for group in groups:
                if was_deferred or not (old and old.rank == rank and group in old.groups):
                    self._push_item(group, key)
        return None if until is None else until - snapshot.now

    def find_best_match(
        self, choose: Callable[[AgentGroup], AgentSettings | None], is_stopped: IsStopped
    ) -> tuple[str, AgentSettings] | None:
        """Return the first item for which `choose` finds an agent, preferring the agent with most `labels`."""
        groups = enumerate(list(self._nonempty_groups))
        heads = sorted(head for index, group in groups if (head := self._find_head(index, group)))
        while heads:
            _, _, index, key, group = heapq.heappop(heads)
            if (agent := choose(group)) is None:
                continue
            if not is_stopped(group, key):
                return key, agent
            if self._defer_head(group) and (head := self._find_head(index, group)):
                heapq.heappush(heads, head)
        return None

    def resume_deferred(self, is_stopped: IsStopped) -> None:
        """Return to their heaps the deferred items of each repository that is no longer stopped."""
        for partition, keys in list(self._deferred.items()):
            if not is_stopped(partition.group, next(iter(keys))):
                for key in self._deferred.pop(partition):
                    self._partitions_by_key[key].remove(partition)
                    self._push_item(partition.group, key)

    def _push_item(self, group: AgentGroup, key: str) -> None:
        heapq.heappush(group.heap, (self._entries[key].rank, key))
        self._nonempty_groups[group] = None

    def _find_head(self, index: int, group: AgentGroup) -> Head | None:
        while group.heap:
            rank, key = group.heap[0]
            if (entry := self._entries.get(key)) and entry.rank == rank and group in entry.groups:
                return rank, -len(group.agents[0].labels), index, key, group
            heapq.heappop(group.heap)
        del self._nonempty_groups[group]
        return None

    def _defer_head(self, group: AgentGroup) -> bool:
        """Return False, and defer nothing, if the group has one repository: all its items are then stopped alike."""
        boards, agent = self._services.boards, group.agents[0]
        if not (boards[agent.tracker].repositories.is_organisation or boards.has_several_repositories(agent.prefix)):
            return False
        _, key = heapq.heappop(group.heap)
        repo = boards.get_repo(agent.prefix, key)
        partition = Partition(group, get_repository_id(split_key(key)[1]), repo.repository_id if repo else None)
        self._deferred.setdefault(partition, set()).add(key)
        self._partitions_by_key.setdefault(key, set()).add(partition)
        return True

    def _discard_deferred(self, key: str) -> bool:
        """Return True if the item was deferred."""
        partitions = self._partitions_by_key.pop(key, ())
        for partition in partitions:
            self._deferred[partition].remove(key)
            if not self._deferred[partition]:
                del self._deferred[partition]
        return bool(partitions)
