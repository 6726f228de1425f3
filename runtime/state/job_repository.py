"""The jobs: one for each item that this instance has claimed or is claiming."""

from collections.abc import Iterator

from msgspec.structs import replace

from runtime.domain.model.jobs import Job
from runtime.domain.model.review_state import Acceptance
from runtime.state.store.store import Store


class JobRepository:
    """The only writer of jobs, and their only copy. `key` is an item key."""

    def __init__(self, store: Store) -> None:
        self._jobs = store.jobs

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def get_job(self, key: str) -> Job | None:
        return self._jobs.get(key)

    def save_job(self, job: Job) -> None:
        """Store `job`. The dispatcher calls this to create a job, and after that only the item's worker does."""
        self._jobs.put(job.key, job)

    def remove_job(self, key: str) -> None:
        self._jobs.delete(key)

    def clear_backoff(self, key: str) -> None:
        if job := self.get_job(key):
            self.save_job(replace(job, attempt=replace(job.attempt, retry_at=0)))

    def set_acceptance(self, key: str, acceptance: Acceptance | None) -> None:
        """Only the control API passes an `acceptance`."""
        if job := self.get_job(key):
            self.save_job(replace(job, delivery=replace(job.delivery, acceptance=acceptance)))

    def mark_stale(self, key: str, reason: str) -> None:
        if job := self.get_job(key):
            self.save_job(replace(job, stale_reason=reason))
