"""The payloads of pipelines and jobs, and the rules that turn them into check results."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from runtime.api import CheckResult

PIPELINE_CHECK_NAME = "pipeline"
_FINISHED_STATUSES = ("success", "failed", "canceled", "skipped")
_ENVIRONMENT_FAILURES = frozenset(
    {
        *("ci_quota_exceeded", "no_matching_runner", "runner_unsupported", "runner_provisioning_timeout"),
        *("builds_disabled", "user_blocked", "stale_schedule", "archived_failure", "scheduler_failure"),
        *("forward_deployment_failure", "failed_outdated_deployment_job", "deployment_rejected"),
    }
)
"""The job never ran, for a reason that no commit can fix."""


class Pipeline(Struct, frozen=True, kw_only=True):
    id: int
    project_id: int
    sha: str
    status: str
    ref: str | None = None
    source: str | None = None
    updated_at: str | None = None
    web_url: str | None = None

    @property
    def is_idle(self) -> bool:
        """True if no job changes until a person acts, which changes `status` too."""
        return self.status in (*_FINISHED_STATUSES, "manual")

    def is_for_merge_request(self, ref_kind: Literal["head", "merge"]) -> bool:
        """A merge request's pipeline runs on its `head`, on the result of the `merge`, or on a merge train."""
        return self.source == "merge_request_event" and (self.ref or "").endswith(f"/{ref_kind}")


class PipelineDetail(Struct, frozen=True):
    yaml_errors: str | None = None


class Job(Struct, frozen=True, kw_only=True):
    """A job, a trigger job, or a commit status."""

    id: int
    name: str
    status: str
    allow_failure: bool | None = None
    failure_reason: str | None = None
    web_url: str | None = None
    downstream_pipeline: Pipeline | None = None
    description: str | None = None
    target_url: str | None = None
    pipeline_id: int | None = None

    @property
    def state(self) -> Literal["pending", "success", "failure", "cancelled"]:
        if self.allow_failure and self.status in ("failed", "canceled", "manual"):
            return "success"
        if self.status == "canceled" or (self.status == "failed" and self.failure_reason in _ENVIRONMENT_FAILURES):
            return "cancelled"
        return "failure" if self.status == "failed" else "success" if self.status in _FINISHED_STATUSES else "pending"


def select_latest_pipelines(pipelines: Iterable[Pipeline]) -> list[Pipeline]:
    """Return the newest pipeline of each source, in order of precedence: a merge request's, then the newest."""
    latest = {pipeline.source: pipeline for pipeline in sorted(pipelines, key=lambda pipeline: pipeline.id)}
    return sorted(
        latest.values(), key=lambda each: (each.source != "merge_request_event", each.source == "external", -each.id)
    )


def convert_jobs(
    pipeline: Pipeline, jobs: Sequence[Job], id_prefix: str, *, is_interrupted: bool, omits_blocked: bool
) -> list[CheckResult]:
    """Return the result of each of `jobs`.

    With `is_interrupted`, a skipped job did not run because another did not pass, so it is no success.
    With `omits_blocked`, the jobs that wait for a person to start one, such as a deployment, are left out.
    """
    is_blocked = omits_blocked and pipeline.status == "manual"
    return [
        CheckResult(
            name=job.name,
            state="cancelled" if is_interrupted and job.status == "skipped" else job.state,
            summary=job.description or (job.failure_reason or job.status).replace("_", " "),
            url=job.web_url or job.target_url or "",
            id=f"{id_prefix}:{pipeline.project_id}:{job.id}",
        )
        for job in jobs
        if not (is_blocked and job.status in ("manual", "created") and job.state == "pending")
    ]


def build_pipeline_check(pipeline: Pipeline, checks: Sequence[CheckResult]) -> CheckResult | None:
    """Return a result for `pipeline` itself if it has not passed although all of its `checks`, if any, have."""
    if pipeline.status in ("success", "skipped", "manual") or any(check.state != "success" for check in checks):
        return None
    return CheckResult(
        name=PIPELINE_CHECK_NAME,
        # With jobs that have all passed, `failed` is a status that a background job has yet to update.
        state="pending"
        if checks or not pipeline.is_idle
        else "failure"
        if pipeline.status == "failed"
        else "cancelled",
        url=pipeline.web_url or "",
        id=f"pipeline:{pipeline.project_id}:{pipeline.id}",
        is_startup_failure=pipeline.status == "failed" and not checks,
    )
