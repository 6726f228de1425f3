"""Decides when a resource is low and which command to stop, and formats the reason. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from runtime.domain.text.sizes import format_size
from runtime.execution.names import format_names

type Resource = Literal["memory", "disk", "processes"]

_MAX_RESERVES: Mapping[Resource, int] = {"memory": 2**30, "disk": 2 * 2**30, "processes": 4096}
_REMEDIES: Mapping[Resource, str] = {
    "memory": "Use less at once, for example with fewer parallel jobs or fewer files in /tmp",
    "disk": "Delete the files that are not needed before anything else",
    "processes": "Start fewer processes at once",
}


@dataclass(frozen=True)
class Capacity:
    """The host's total and free amount of one resource."""

    total: int
    free: int


@dataclass(frozen=True, kw_only=True)
class DiskUsage:
    """The bytes in a workspace and its home."""

    total: int = 0
    written: int = 0
    """In files that have changed since the command started."""
    recent: int = 0
    """The part of `written` that changed in the last minute."""
    entries: Mapping[str, int] = field(default_factory=dict)
    """`total` by top-level name."""
    large_files: Mapping[str, int] = field(default_factory=dict)
    """The largest files that the command wrote outside `.git`. A name in the home starts with `~/`."""


def get_reserve(resource: Resource, capacity: Capacity) -> int:
    """Return the amount that is kept free for the host and the fleet."""
    return min(capacity.total // 10, _MAX_RESERVES[resource])


class Gauge:
    """Tracks the free amount of one resource. `is_low` is True for one update at each step towards exhaustion."""

    def __init__(self, resource: Resource, capacity: Capacity) -> None:
        self._resource, self.capacity = resource, capacity
        self._threshold = 0
        self.growth = 0
        """The decrease in the free amount since the previous update; negative for an increase."""
        self.is_low = False
        self.update(capacity)

    def update(self, capacity: Capacity) -> None:
        reserve = get_reserve(self._resource, capacity)
        self.growth, self.capacity = self.capacity.free - capacity.free, capacity
        forecast = capacity.free - min(2 * self.growth, reserve)
        self.is_low = self.growth > 0 and forecast < self._threshold
        # A host that stays below its reserve is reported again only after it has lost another quarter.
        self._threshold = min(reserve, max(0 if self.is_low else self._threshold, capacity.free * 3 // 4))


def get_min_stop_usage(resource: Resource, capacity: Capacity) -> int:
    """Return the minimum usage for which a command is stopped in a shortage. Stopping a smaller one would not help."""
    reserve = get_reserve(resource, capacity)
    return max(min(reserve, capacity.free) // 4, reserve // 64, 1)


def select_largest_consumer[T](usages: Mapping[T, int], min_usage: int) -> T | None:
    """Return the key with the largest usage, or None if that is less than `min_usage`."""
    return max((key for key in usages if usages[key] >= min_usage), key=usages.__getitem__, default=None)


def get_disk_headroom(usage: DiskUsage, limit: int) -> int:
    """Return how much more the command may write. It is over its limit if that is negative.

    A command may always write a tenth of `limit`, so that one that finds the workspace full can delete files.
    """
    return max(limit - usage.total, limit // 10 - usage.written)


def select_deletions(usage: DiskUsage, capacity: Capacity) -> list[str]:
    """Return the files whose deletion restores twice the reserve, largest first. A small file is never selected."""
    reserve = get_reserve("disk", capacity)
    missing, names = 2 * reserve - capacity.free, []
    for name, size in sorted(usage.large_files.items(), key=lambda entry: -entry[1]):
        if missing > 0 and size >= reserve // 16:
            missing -= size
            names.append(name)
    return names


def describe_excess(resource: Resource, used: int, limit: int, detail: str = "") -> str:
    setting = f"limits.run_{resource}"
    return (
        f"The run was stopped because it used {_describe_amount(resource, used)}, and {setting} is "
        f"{limit if resource == 'processes' else format_size(limit)}.{detail} "
        f"{_REMEDIES[resource]}; if the work needs more, the operator must raise {setting}."
    )


def describe_shortage(resource: Resource, used: int, capacity: Capacity, detail: str = "") -> str:
    free = max(capacity.free, 0)
    return (
        f"The run was stopped because it used {_describe_amount(resource, used)} while the host had only "
        f"{free if resource == 'processes' else format_size(free)} left.{detail} {_REMEDIES[resource]}; if the work "
        f"needs more, the operator must provide it or lower `concurrency`. A higher limits.run_{resource} cannot help."
    )


def describe_temporary_files(byte_count: int) -> str:
    return f" Of that, {format_size(byte_count)} is files in /tmp or another tmpfs." if byte_count >= 2**20 else ""


def describe_entries(usage: DiskUsage, deleted: Sequence[str] = ()) -> str:
    largest = sorted(usage.entries.items(), key=lambda entry: -entry[1])[:3]
    names = [f"{name} ({format_size(size)})" for name, size in largest if size >= usage.total // 10]
    text = f" Most of it is in {format_names(names)}." if names else ""
    return text + (f" To keep the disk usable, the fleet deleted {format_names(deleted)}." if deleted else "")


def _describe_amount(resource: Resource, amount: int) -> str:
    if resource == "processes":
        return f"{amount} processes"
    return f"{format_size(amount)} of {'memory' if resource == 'memory' else 'disk space'}"
