"""Reads the pipelines of a branch or of a merge request's head, and the logs of their jobs."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from adapters.forge.cache import VersionedCache
from adapters.trackers.gitlab.check_logs import extract_job_log_tail
from adapters.trackers.gitlab.check_payloads import (
    Job,
    Pipeline,
    PipelineDetail,
    build_pipeline_check,
    convert_jobs,
    select_latest_pipelines,
)
from adapters.trackers.gitlab.errors import Forbidden
from adapters.trackers.gitlab.pull_payloads import Commit, MergeRequestDetail, build_pull_path
from adapters.trackers.gitlab.pulls import Pulls
from runtime.api import CheckResult, Checks, Connection, Http, NotFound, Rejected, build_path

MAX_CHILD_DEPTH = 2
"""GitLab's limit on nested child pipelines."""
_COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_JOB_ID = re.compile(r"job:(\d+):(\d+)")
_PUSH_SOURCES = ("push", "external")
"""`external` holds the statuses of another CI system, for a commit that has no other pipeline."""
_RERUN_SOURCES = ("web", "api", "trigger")


class _PipelineJobs(NamedTuple):
    jobs: list[Job]
    trigger_jobs: list[Job]


class PipelineReader(Pulls):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self._jobs = VersionedCache[_PipelineJobs]()
        self._trigger_job_routes = "trigger_jobs", "bridges"
        self._parent_ids = VersionedCache[list[str]]()
        self._startup_errors = VersionedCache[str]()

    async def list_required_checks(self, branch: str) -> list[str] | None:
        """GitLab requires no single job. "Pipelines must succeed" requires a pipeline, and all of its jobs."""
        return ["*"] if (await self.get_forge_settings()).only_allow_merge_if_pipeline_succeeds else None

    async def checks(self, ref: str) -> Checks:
        is_branch = not _COMMIT_ID.fullmatch(ref)
        if (commit := await self.find_branch_tip(ref) if is_branch else ref) is None:
            await self.get_repository()  # lost access also gives HTTP 404
            raise NotFound(f"The project {self.repo_name} has no branch {ref[:100]!r}.")
        try:
            checks = await self._list_checks(commit, ref if is_branch else None)
        except Forbidden as error:
            if (await self.get_forge_settings()).builds_access_level != "disabled":
                message = f"The pipelines of {self.repo_name} cannot be read, so no check is followed. {error}"
                self.connection.observer.problem("pipelines", f"{message} Give the account the Developer role.")
                raise
            checks = []
        self.connection.observer.problem("pipelines", None)
        return Checks(commit, tuple(sorted(checks, key=lambda check: check.name)))

    async def log_tail(self, check: CheckResult) -> str:
        if (match := _JOB_ID.fullmatch(check.id)) is None:
            return ""
        try:
            reply = await self.send_request("GET", f"projects/{match[1]}/jobs/{match[2]}/trace", download=True)
        except Rejected:  # it is too large, or needs a higher role because the job ran with `CI_DEBUG_TRACE`
            return ""
        return extract_job_log_tail(reply.body)

    async def _list_checks(self, commit: str, branch: str | None) -> list[CheckResult]:
        """Return one result for each name. Of two pipelines that have the same job, the one with precedence counts."""
        pull_id = None if branch else await self._find_pull_id(commit)
        if pull_id:
            pipelines = await self._list_pull_pipelines(pull_id, commit)
        else:
            pipelines = await self._list_push_pipelines(commit, branch)
        by_name: dict[str, CheckResult] = {}
        for index, pipeline in enumerate(select_latest_pipelines(pipelines)):
            checks = await self._read_pipeline(pipeline, omits_blocked=bool(branch), has_precedence=index == 0)
            by_name = {check.name: check for check in checks} | by_name
        return list(by_name.values())

    async def _list_push_pipelines(self, commit: str, branch: str | None) -> list[Pipeline]:
        """The server filters by source, because a schedule may have run thousands of pipelines on one commit."""
        query = {"sha": commit} | ({"ref": branch} if branch else {})
        for source in _PUSH_SOURCES:
            if pipelines := await self.list_rows("pipelines", Pipeline, query | {"source": source}):
                return pipelines
        return []

    async def _find_pull_id(self, head: str) -> str | None:
        if pull_id := self.pull_ids_by_head.get(head):
            return pull_id
        rows = await self.list_rows(f"repository/commits/{head}/merge_requests", MergeRequestDetail)
        return next((row.item_id for row in rows if row.sha == head and row.is_open), None)

    async def _list_pull_pipelines(self, pull_id: str, head: str) -> list[Pipeline]:
        """Return the pipelines of `head`. A merge train's is left out, because it belongs to the merge itself."""
        rows = await self.list_rows(f"{build_pull_path(pull_id)}/pipelines", Pipeline)
        pipelines = [
            row
            for row in rows
            if row.sha == head and (row.source in (*_PUSH_SOURCES, *_RERUN_SOURCES) or row.is_for_merge_request("head"))
        ]
        merged = max((row for row in rows if row.is_for_merge_request("merge")), key=lambda row: row.id, default=None)
        if merged and (await self._list_parent_ids(merged.sha))[-1:] == [head]:
            pipelines.append(merged)
        return pipelines

    async def _list_parent_ids(self, commit: str) -> list[str]:
        if (parent_ids := self._parent_ids.get(commit)) is None:
            target = build_path("repository", "commits", commit)
            reply = await self.request_repo("GET", target, params={"stats": "false"}, allow=(404,))
            parent_ids = (
                [] if reply.status == 404 else self._parent_ids.put(commit, reply.json(Commit).parent_ids or [])
            )
        return parent_ids

    async def _read_pipeline(
        self, pipeline: Pipeline, *, omits_blocked: bool, has_precedence: bool = True, depth: int = 0
    ) -> list[CheckResult]:
        """Return the results of the jobs of `pipeline`, of its external statuses and of its child pipelines."""
        jobs, trigger_jobs = await self._list_jobs(pipeline)
        statuses = [] if depth else await self._list_external_statuses(pipeline, [*jobs, *trigger_jobs])
        is_interrupted = any(job.state in ("failure", "cancelled") for job in (*jobs, *trigger_jobs))
        checks = [
            check
            for id_prefix, rows in (("job", jobs), ("trigger", trigger_jobs), ("status", statuses))
            for check in convert_jobs(
                pipeline, rows, id_prefix, is_interrupted=is_interrupted, omits_blocked=omits_blocked
            )
        ]
        if has_precedence and (check := build_pipeline_check(pipeline, checks)):
            summary = await self._get_startup_error(pipeline) if check.is_startup_failure else ""
            checks.append(replace(check, summary=summary))
        for job in trigger_jobs if depth < MAX_CHILD_DEPTH else ():
            child = job.downstream_pipeline
            if child and child.project_id == pipeline.project_id and not job.allow_failure:
                child_checks = await self._read_pipeline(child, omits_blocked=omits_blocked, depth=depth + 1)
                checks += [replace(check, name=f"{job.name} / {check.name}") for check in child_checks]
        return checks

    async def _list_jobs(self, pipeline: Pipeline) -> _PipelineJobs:
        """Return the latest attempt of each job. A child pipeline can change while its parent does not."""
        path, version = _build_pipeline_path(pipeline), (pipeline.status, pipeline.updated_at)
        cached = self._jobs.get(pipeline.id, version)
        if cached and not cached.trigger_jobs:
            return cached
        jobs = cached.jobs if cached else await self.list_rows(f"{path}/jobs", Job)
        result = _PipelineJobs(jobs, await self._list_trigger_jobs(path))
        is_final = pipeline.is_idle and all(
            job.state != "pending" or job.status in ("manual", "created") for job in jobs
        )
        return self._jobs.put(pipeline.id, result, version) if is_final else result

    async def _list_trigger_jobs(self, pipeline_path: str) -> list[Job]:
        """GitLab 19.2 renamed the route `bridges`. The name that answered last is tried first."""
        first, second = self._trigger_job_routes
        try:
            return await self.list_rows(f"{pipeline_path}/{first}", Job)
        except NotFound:
            jobs = await self.list_rows(f"{pipeline_path}/{second}", Job)
            self._trigger_job_routes = second, first
            return jobs

    async def _list_external_statuses(self, pipeline: Pipeline, jobs: list[Job]) -> list[Job]:
        """Return the statuses that other systems added to `pipeline`. GitLab lists them together with its `jobs`."""
        target = f"/{build_path('projects', pipeline.project_id, 'repository', 'commits', pipeline.sha, 'statuses')}"
        job_names = {job.name for job in jobs}
        statuses = await self.list_rows(target, Job, {"pipeline_id": pipeline.id})
        return [status for status in statuses if status.pipeline_id == pipeline.id and status.name not in job_names]

    async def _get_startup_error(self, pipeline: Pipeline) -> str:
        if (error := self._startup_errors.get(pipeline.id)) is None:
            detail = (await self.request_repo("GET", _build_pipeline_path(pipeline))).json(PipelineDetail)
            error = detail.yaml_errors or "The pipeline failed before it created any job. Check the CI configuration."
        return self._startup_errors.put(pipeline.id, error)


def _build_pipeline_path(pipeline: Pipeline) -> str:
    """A fork's pipeline belongs to the fork."""
    return f"/projects/{pipeline.project_id}/pipelines/{pipeline.id}"
