"""What is paused: executors and git remotes that keep failing, or the whole fleet by the operator."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from runtime.domain.model.executors import ExecutorHealth
from runtime.domain.model.messages import BlockersChanged, ExecutorChanged
from runtime.domain.model.outcomes import Failure, Postponed
from runtime.domain.model.remotes import RemoteHealth
from runtime.domain.model.settings import AgentSettings, RepoSettings
from runtime.domain.rules import escalation, remotes
from runtime.kernel import Bus
from runtime.state.store.store import Store

OPERATOR = "operator"
REMOTES = "remotes"
"""The store's values that hold a `RemoteHealth` for each remote id."""
RECOVERED = "recovered"
"""The store's values that hold, by executor, the signature of the last pause that a successful run ended."""


def get_remote_id(repo: RepoSettings) -> str:
    """Return an id that a rename keeps for a repository of an organisation.

    For any other it is a digest of `repo.url`, which may contain a password. A changed `url` is then another remote.
    """
    if repo.full_name:
        return f"{repo.forge}/{repo.repository_id}"
    return hashlib.sha256(repo.url.encode(errors="replace")).hexdigest()[:12]


@dataclass(frozen=True)
class CircuitBreaker:
    """Publishes `ExecutorChanged`, or `BlockersChanged` for a remote, whenever a pause begins, changes or ends.

    The messages that it is given are stored and announced, so their secrets must be masked.
    """

    store: Store
    bus: Bus
    now: Callable[[], float]

    def is_fleet_paused(self) -> bool:
        return bool(self.store.kv.get(OPERATOR, "paused"))

    def get_pause_version(self) -> str:
        """Return a token that differs for each pause of the fleet."""
        return str(self.store.open_values(OPERATOR).get("pause_count", 0))

    def set_fleet_paused(self, is_paused: bool) -> None:
        values = self.store.open_values(OPERATOR)
        values.update(paused=is_paused, pause_count=values.get("pause_count", 0) + is_paused)
        self.bus.publish(BlockersChanged())

    def get_executor_pause(self, executor: str) -> ExecutorHealth | None:
        """Return the health of `executor` if it is paused."""
        health = self.store.health.get(executor)
        return health if health and escalation.is_paused(health, self.now()) else None

    def select_executor(self, chain: Iterable[str]) -> str:
        """Return the executor of `chain` that takes the next run."""
        return escalation.select_executor({name: self.store.health.get(name) for name in chain}, self.now())

    def has_recovered(self, executor: str, signature: str) -> bool:
        """Return True if `executor` was last paused for `signature`, and a run has ended well on it since."""
        return not self.get_executor_pause(executor) and self.store.open_values(RECOVERED).get(executor) == signature

    def record_failure(self, agent: AgentSettings, key: str, failure: Failure, jitter: float) -> None:
        """Count a failed attempt on the item `key` towards a pause of `agent.executor`, if that can be its cause."""
        if failure.kind in escalation.EXECUTOR_FAILURES:
            self._count_failure(agent, key, failure.signature, failure.message, jitter)

    def record_provider_fault(self, agent: AgentSettings, key: str, outcome: Postponed, jitter: float) -> None:
        """A pause keeps each freed slot from claiming another item that cannot run."""
        if outcome.fault == "quota":
            before = self.store.health.get(agent.executor) or ExecutorHealth()
            health = escalation.apply_spent_quota(before, outcome.reason, outcome.reset_at, self.now())
            self._set_executor_health(agent.executor, health)
        else:
            self._count_failure(agent, key, escalation.RATE_LIMIT, outcome.reason, jitter, outcome.reset_at)

    def record_success(self, executor: str) -> None:
        """End the pause of `executor`. A run that began before its quota was spent does not."""
        health = self.store.health.get(executor)
        if health and not escalation.get_quota_wait(health, self.now()):
            if health.probe_at is not None:
                self.store.open_values(RECOVERED)[executor] = health.signature
            self.reset_executor(executor)

    def end_executor_wait(self, executor: str) -> bool:
        """Let `executor` be tried now. Return False if it is not paused."""
        if health := self.get_executor_pause(executor):
            self._set_executor_health(executor, replace(health, probe_at=self.now()))
        return health is not None

    def reset_executor(self, executor: str) -> None:
        """Forget the failures of `executor`, which ends its pause."""
        if self.store.health.get(executor):
            self.store.health.delete(executor)
            self.bus.publish(ExecutorChanged(executor))

    def _count_failure(
        self, agent: AgentSettings, key: str, signature: str, message: str, jitter: float, reset_at: float | None = None
    ) -> None:
        before, now = self.store.health.get(agent.executor) or ExecutorHealth(), self.now()
        if not escalation.get_quota_wait(before, now):
            policy = escalation.build_retry_policy(agent.limits.retry_backoff)
            probe_at = now + policy.compute_delay(before.probes + 1, jitter)
            health = escalation.apply_failure(before, key, signature, message, max(probe_at, reset_at or now))
            self._set_executor_health(agent.executor, health)

    def _set_executor_health(self, executor: str, health: ExecutorHealth) -> None:
        before = self.store.health.get(executor) or ExecutorHealth()
        self.store.health.put(executor, health)
        if health.probe_at != before.probe_at:
            self.bus.publish(ExecutorChanged(executor))

    def get_remote_pause(self, repo: RepoSettings | None) -> RemoteHealth | None:
        """Return the health of `repo` if it is paused."""
        health = self._get_health(repo) if repo else None
        return health if health and health.probe_at is not None else None

    def list_refusing_ids(self, forge: str) -> list[str]:
        """Return the ids of the repositories of the organisation `forge` that have refused their last push."""
        parts = (remote_id.rpartition("/") for remote_id in self.store.kv.get_group(REMOTES))
        return [repository_id for name, _, repository_id in parts if name == forge]

    def get_pause_reason(self, repo: RepoSettings | None, key: str = "") -> str | None:
        """Return why no work run may start on the item `key` in `repo`, or None if one may."""
        health = self.get_remote_pause(repo)
        if repo is None or health is None or (key and key == health.probe_key):
            return None
        return remotes.describe_pause(repo.display_name, health)

    def record_refusal(self, repo: RepoSettings, key: str, message: str, *, is_forbidden: bool) -> None:
        before = self._get_health(repo) or RemoteHealth()
        self._set_health(repo, remotes.apply_refusal(before, key, message, self.now(), is_forbidden=is_forbidden))

    def admit_probe(self, repo: RepoSettings | None, key: str) -> None:
        """Let the item `key` run, if `repo` is paused."""
        if repo and (health := self.get_remote_pause(repo)):
            self._set_health(repo, remotes.apply_probe(health, key, self.now()))

    def end_probe_wait(self, repo: RepoSettings) -> None:
        if health := self.get_remote_pause(repo):
            self._set_health(repo, replace(health, probe_at=self.now()))

    def reset_remote(self, repo: RepoSettings) -> None:
        """Forget the refusals of `repo`, which ends its pause."""
        if self.get_remote_pause(repo):
            self.bus.publish(BlockersChanged())
        self.store.kv.delete(REMOTES, get_remote_id(repo))

    def _get_health(self, repo: RepoSettings) -> RemoteHealth | None:
        rows = self.store.kv.get_group(REMOTES)
        return msgspec.convert(rows.get(get_remote_id(repo)), RemoteHealth | None) if rows else None

    def _set_health(self, repo: RepoSettings, health: RemoteHealth) -> None:
        self.store.open_values(REMOTES)[get_remote_id(repo)] = health
        if health.probe_at is not None:
            self.bus.publish(BlockersChanged())
