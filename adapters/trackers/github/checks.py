"""The CI results of a commit, from its statuses, check runs and workflow runs, and the logs of failed ones."""

from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from adapters.forge.logs import MAX_LOG_CHARACTERS, extract_log_tail
from adapters.forge.payloads import decode_rows
from adapters.forge.pulls import CommitStatus
from adapters.forge.repository import parse_number
from adapters.trackers.github.api import PAGE_SIZE
from adapters.trackers.github.check_sources import CheckSources, Permission
from adapters.trackers.github.limits import PermissionDenied
from adapters.trackers.github.options import Options
from adapters.trackers.github.workflows import (
    CHANGE_EVENTS,
    Annotation,
    CheckRun,
    Job,
    WorkflowRun,
    list_latest_runs,
    parse_timeouts,
)
from runtime.api import CheckResult, Checks, Connection, Http, Rejected, Reply, Unauthorized, build_path

MAX_CACHED_CANCELLATIONS = 2000


class _File(Struct):
    content: str = ""
    """Missing for a symbolic link and a submodule."""


def _decode_file(reply: Reply) -> bytes:
    """Return no content for a directory, which is a list."""
    shape: Any = _File | list[Raw]
    return b64decode(file.content) if isinstance(file := reply.json(shape), _File) else b""


class CheckReader(CheckSources):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._missing_permissions: list[Permission] = []
        self._timed_out: dict[tuple[int, int | None], bool] = {}
        """For each cancelled job's id and annotation count, whether a timeout cancelled it."""

    async def checks(self, ref: str) -> Checks:
        commit, statuses = await self.list_statuses(ref)
        check_runs = await self.list_check_runs(commit)
        workflow_runs = await self.list_workflow_runs(commit)  # read last, so it has the run of every listed job
        results = []
        for check_run in check_runs or ():
            if not check_run.is_job or not workflow_runs:
                results.append(await self._convert_job(check_run, None))
        for run in list_latest_runs(workflow_runs or ()):
            jobs = [job for job in check_runs or () if job.is_job and job.suite_id == run.check_suite_id]
            results += await self._convert_run(run, jobs or await self.list_jobs(run))
        results += [status.to_check("status") for status in statuses or ()]
        # A scheduled run may have a job with the name of a required check.
        names = {result.name for result in results if result.is_triggered_by_change}
        results = [result for result in results if result.is_triggered_by_change or result.name not in names]
        return Checks(commit, (*results, *self._report_denials(statuses, check_runs, workflow_runs)))

    async def _convert_run(self, run: WorkflowRun, jobs: Sequence[Job]) -> list[CheckResult]:
        """The run gets a result of its own if it failed before any job, or has yet to create its next job."""
        results = [await self._convert_job(job, run) for job in jobs]
        run_result, states = run.to_check(), {result.state for result in results}
        if run_result.state != "success" and states <= {"success"}:
            results.append(run_result)
        return [replace(result, is_triggered_by_change=run.event in CHANGE_EVENTS) for result in results]

    async def _convert_job(self, job: Job, run: WorkflowRun | None) -> CheckResult:
        """GitHub reports a job that exceeds `timeout-minutes` as cancelled."""
        if job.conclusion != "cancelled":
            return job.to_check()
        key = job.id, job.output.annotations_count if isinstance(job, CheckRun) else None
        if (is_timed_out := self._timed_out.get(key)) is None:
            is_timed_out = self._timed_out[key] = await self._detect_timeout(job, run)
            if len(self._timed_out) > MAX_CACHED_CANCELLATIONS:
                del self._timed_out[next(iter(self._timed_out))]
        return replace(job.to_check(), state="failure", summary="timed out") if is_timed_out else job.to_check()

    async def _detect_timeout(self, job: Job, run: WorkflowRun | None) -> bool:
        """Only an annotation states the cause. Without access to those, the job's duration shows it."""
        with suppress(Rejected, PermissionDenied):
            if isinstance(job, CheckRun):
                annotations = await self._list_annotations(job.id) if job.output.annotations_count else ()
                return any(annotation.reports_timeout for annotation in annotations)
            if run is not None:
                target = build_path("contents", run.path)
                reply = await self.request_repo("GET", target, params={"ref": run.head_sha})
                return job.has_reached_timeout(parse_timeouts(_decode_file(reply)))
        return False

    async def _list_annotations(self, check_run_id: int) -> list[Annotation]:
        """Return the first page. A linter may add thousands."""
        reply = await self.request_repo("GET", f"check-runs/{check_run_id}/annotations", params={"per_page": PAGE_SIZE})
        return decode_rows(reply, Annotation)

    def _report_denials(
        self,
        statuses: list[CommitStatus] | None,
        check_runs: list[CheckRun] | None,
        workflow_runs: list[WorkflowRun] | None,
    ) -> list[CheckResult]:
        """Tell the operator of missing permissions. Return a pending result if one of them may hide a failure."""
        missing: list[Permission] = []
        if statuses is None:
            missing.append("Commit statuses")
        if workflow_runs is None:
            missing.append("Actions")
        if check_runs is None and self.app:  # a fine-grained token cannot have it
            missing.append("Checks")
        message = (
            f"The credential of trackers.{self.connection.name} cannot read all CI results of {self.repo_name}; "
            f"give it read access to {' and '.join(missing)}."
        )
        if missing != self._missing_permissions:  # another credential's client may have reported its own
            self._missing_permissions = missing
            self.connection.observer.problem("CI results", message if missing else None)
        may_hide_failure = statuses is None or (check_runs is None and bool(missing))
        return [CheckResult(name="Unreadable CI results", state="pending", summary=message)] if may_hide_failure else []

    async def log_tail(self, check: CheckResult) -> str:
        kind, _, run_id = check.id.partition(":")
        if kind == "job":
            with suppress(Rejected, Unauthorized):  # the log has expired, is too large, or may not be read
                path = f"{self.repo_path}/actions/jobs/{parse_number(run_id)}/logs"
                return extract_log_tail((await self.send_request("GET", path, download=True)).body)
        if kind in ("job", "run"):
            with suppress(Rejected, PermissionDenied):
                return (await self._describe_check_run(parse_number(run_id)))[-MAX_LOG_CHARACTERS:]
        return ""

    async def _describe_check_run(self, check_run_id: int) -> str:
        """Return its output and its failures. For a job that never started, an annotation gives the cause."""
        output = (await self.request_repo("GET", f"check-runs/{check_run_id}")).json(CheckRun).output
        failures = [
            f"{annotation.path}:{annotation.start_line}: {annotation.message}"
            for annotation in (await self._list_annotations(check_run_id) if output.annotations_count else ())
            if annotation.annotation_level == "failure"
        ]
        return "\n\n".join(filter(None, (output.summary, output.text, "\n".join(failures))))
