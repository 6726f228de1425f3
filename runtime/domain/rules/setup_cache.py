"""When a prepared result may be used, and when it is deleted."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from runtime.domain.model.setup_cache import CacheEntry, SetupWait

MAX_DRIFT = 500
"""The number of changed files above which a result is moved to the base branch's commit, once for all workspaces."""
MAX_CHARGED_WORKSPACES = 3
"""How many workspaces count the failures of one `setup` as attempts. Their holds tell a person; the rest only wait."""


def compute_setup_key(
    *,
    repository: str,
    base: str,
    setup: str,
    inputs: Mapping[str, Sequence[str]],
    environment: str,
    missing_content: Collection[str],
) -> str:
    """Return a digest of all that the result of `setup` is taken to depend on.

    `inputs` has the mode and object id of each input, by path. `missing_content` names the submodules and Git LFS
    objects that could not be fetched. With `base`, one branch's code never prepares the workspaces of another.
    """
    parts = [repository, base, setup, sorted(inputs.items()), environment, sorted(missing_content)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def is_usable(entry: CacheEntry, now: float) -> bool:
    return not entry.is_discarded and now < entry.expires_at


def is_current(entry: CacheEntry, now: float, max_age: float) -> bool:
    """`max_age` may have been lowered since. A time far in the future shows that the clock was wrong."""
    return is_usable(entry, now) and abs(now - entry.setup_at) < max_age


def select_evictions(
    entries: Sequence[CacheEntry], used_ids: Collection[str], now: float, max_size: int
) -> list[CacheEntry]:
    """Return the results to delete: all that are no longer usable, then the least recently used over `max_size`.

    A result in `used_ids` is never selected, but its size counts.
    """
    selected, size = [], sum(entry.size for entry in entries)
    for entry in sorted(entries, key=lambda entry: (is_usable(entry, now), entry.used_at)):
        if entry.id not in used_ids and (size > max_size or not is_usable(entry, now)):
            selected.append(entry)
            size -= entry.size
    return selected


def describe_wait(wait: SetupWait) -> str:
    """Return the rest of a sentence whose subject is the agent."""
    if wait.stage == "running":
        return f"runs the set-up of {wait.repo}"
    return f"waits for the set-up of {wait.repo} that another run started"


@dataclass
class SetupFailures:
    """The failures of `setup` for one key. They decide which workspace may run it again.

    A workspace may, unless another one's run of `setup` has failed since it last asked. So the workspaces that retry
    after their backoff cause about one run for each backoff period, whatever their number.
    """

    count: int = 0
    message: str | None = None
    """That of the last failure, until a success."""
    _seen_counts: dict[str, int] = field(default_factory=dict)
    _charged_names: set[str] = field(default_factory=set)

    def register_workspace(self, name: str) -> None:
        """A workspace is not postponed for the failures from before its first request."""
        self._seen_counts.setdefault(name, self.count)

    def record_failure(self, name: str, message: str) -> None:
        self.count, self.message = self.count + 1, message
        self._seen_counts[name] = self.count
        if len(self._charged_names) < MAX_CHARGED_WORKSPACES:
            self._charged_names.add(name)

    def is_charged(self, name: str) -> bool:
        """Return True if a failure is a failed attempt for the workspace `name`, whichever one ran `setup`."""
        return name in self._charged_names

    def record_success(self) -> None:
        self.message = None
        self._charged_names.clear()

    def take_unseen_failure(self, name: str) -> str | None:
        """Return the message of the last failure, if the workspace `name` has not seen it."""
        seen_count, self._seen_counts[name] = self._seen_counts.get(name, self.count), self.count
        return self.message if seen_count < self.count else None
