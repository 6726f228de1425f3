"""Reads the three lists of a commit's CI results. Each needs its own permission, which the credential may lack."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from msgspec import Struct

from adapters.forge.pulls import CHECK_READ_ATTEMPTS, CommitStatus
from adapters.forge.repository import Query
from adapters.trackers.github.api import PAGE_SIZE, GitHubApi
from adapters.trackers.github.limits import PermissionDenied
from adapters.trackers.github.options import Options
from adapters.trackers.github.workflows import CHANGE_EVENTS, CheckRun, Job, WorkflowRun
from runtime.api import Connection, Http, NotFound, Reply, Unavailable, build_path

Permission = Literal["Commit statuses", "Checks", "Actions"]
DENIAL_LIFETIME = 600
"""Seconds until a request that lacked a permission is sent again. Unlike HTTP 304, HTTP 403 costs quota."""


class _Page(Struct):
    total_count: int
    sha: str = ""
    statuses: list[CommitStatus] = []
    check_runs: list[CheckRun] = []
    workflow_runs: list[WorkflowRun] = []
    jobs: list[Job] = []


class _Commit(Struct):
    sha: str


class CheckSources(GitHubApi):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._denial_times: dict[Permission, float] = {}

    async def list_statuses(self, ref: str) -> tuple[str, list[CommitStatus] | None]:
        """Return the commit that `ref` names, and its statuses, or None if they may not be read."""
        target = build_path("commits", ref, "status")
        snapshot = await self._read_if_permitted(
            "Commit statuses", lambda: self._read_snapshot(target, lambda page: page.statuses)
        )
        return snapshot or ((await self.request_repo("GET", build_path("commits", ref))).json(_Commit).sha, None)

    async def list_check_runs(self, commit: str) -> list[CheckRun] | None:
        """Return None if they may not be read, as with a fine-grained token on a private repository."""
        target = build_path("commits", commit, "check-runs")
        snapshot = await self._read_if_permitted(
            "Checks", lambda: self._read_snapshot(target, lambda page: page.check_runs, {"filter": "latest"})
        )
        return snapshot[1] if snapshot else None

    async def list_workflow_runs(self, commit: str) -> list[WorkflowRun] | None:
        """Return at least the runs for `CHANGE_EVENTS`, or None if they may not be read."""
        try:
            return await self._read_if_permitted("Actions", lambda: self._read_workflow_runs(commit))
        except NotFound:  # Actions is disabled on the server
            return []

    async def list_jobs(self, run: WorkflowRun) -> list[Job]:
        try:
            return (await self._read_snapshot(f"actions/runs/{run.id}/jobs", lambda page: page.jobs))[1]
        except NotFound:  # the run was just deleted
            return []

    async def _read_workflow_runs(self, commit: str) -> list[WorkflowRun]:
        query: Query = {"head_sha": commit, "exclude_pull_requests": "true"}
        page = (await self.request_repo("GET", "actions/runs", params={**query, "per_page": PAGE_SIZE})).json(_Page)
        if page.total_count <= PAGE_SIZE:
            return page.workflow_runs
        # Schedules and comments keep adding runs to the default branch's tip, and GitHub lists only 1,000.
        runs = [run for run in page.workflow_runs if run.event not in CHANGE_EVENTS]
        for event in CHANGE_EVENTS:
            snapshot = await self._read_snapshot(
                "actions/runs", lambda page: page.workflow_runs, {**query, "event": event}
            )
            runs += snapshot[1]
        return runs

    async def _read_if_permitted[T](self, permission: Permission, read: Callable[[], Awaitable[T]]) -> T | None:
        denial_time = self._denial_times.get(permission)
        if denial_time is not None and self.http.now() - denial_time < DENIAL_LIFETIME:
            return None
        try:
            return await read()
        except PermissionDenied:
            self._denial_times[permission] = self.http.now()
            return None

    async def _read_snapshot[Row: (CommitStatus, CheckRun, WorkflowRun, Job)](
        self, target: str, get_rows: Callable[[_Page], list[Row]], query: Query | None = None
    ) -> tuple[str, list[Row]]:
        """Return the commit and rows of `target`. A result or push between two pages can hide a row, so it retries."""
        versions: set[tuple[str, int]] = set()

        def decode_page(reply: Reply) -> Sequence[Row]:
            page = reply.json(_Page)
            versions.add((page.sha, page.total_count))
            return get_rows(page)

        for _ in range(CHECK_READ_ATTEMPTS):
            rows = await self.collect_pages(target, decode_page, query)
            if len(versions) == 1 and len({row.id for row in rows}) == len(rows):
                return versions.pop()[0], rows
            versions.clear()
        raise Unavailable(f"The checks of {self.repo_name} kept changing while they were read.")
