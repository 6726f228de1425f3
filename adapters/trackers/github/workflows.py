"""The payloads of check runs and of GitHub Actions, and their conversion to check results. No I/O.

A workflow run has one check suite. Each of its jobs is also a check run in that suite, with the same id and name.
"""

import re
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.pulls import to_check_state
from runtime.api import CheckResult

CHANGE_EVENTS = ("push", "pull_request", "pull_request_target", "merge_group")
"""Runs for most other events, such as `schedule` and `issue_comment`, attach to the default branch's tip."""
DEFAULT_TIMEOUT_MINUTES = 360
CANCELLATION_SECONDS = 60
"""How long a job may take to stop after its timeout."""
_TIMEOUT_MINUTES = re.compile(rb"^[ \t]+timeout-minutes:[ \t]*['\"]?(\d{1,6})\b", re.MULTILINE)


class Output(Struct, frozen=True):
    title: str | None = None
    summary: str | None = None
    text: str | None = None
    annotations_count: int = 0


class Annotation(Struct):
    path: str
    start_line: int
    annotation_level: str | None = None
    message: str | None = None

    @property
    def reports_timeout(self) -> bool:
        return "exceeded the maximum execution time" in (self.message or "")


class _Reference(Struct, frozen=True):
    id: int = 0
    slug: str = ""


class Job(Struct, kw_only=True):
    id: int
    name: str
    conclusion: str | None = None
    html_url: str | None = None
    started_at: datetime | None = None
    completed_at: datetime | None = None

    def to_check(self) -> CheckResult:
        return CheckResult(
            name=self.name,
            state=to_check_state(self.conclusion),
            summary=(self.conclusion or "").replace("_", " "),
            url=self.html_url or "",
            id=f"job:{self.id}",
        )

    def has_reached_timeout(self, timeouts: Iterable[int]) -> bool:
        """Return True if the job ended just after one of `timeouts`, which are in minutes."""
        if self.started_at is None or self.completed_at is None:
            return False
        seconds = (self.completed_at - self.started_at).total_seconds()
        return any(0 <= seconds - 60 * minutes < CANCELLATION_SECONDS for minutes in timeouts)


class CheckRun(Job, kw_only=True):
    output: Output
    check_suite: _Reference | None = None
    app: _Reference | None = None

    @property
    def is_job(self) -> bool:
        return self.app is not None and self.app.slug == "github-actions"

    @property
    def suite_id(self) -> int | None:
        return self.check_suite.id if self.check_suite else None

    def to_check(self) -> CheckResult:
        check = super().to_check()
        check_id = check.id if self.is_job else f"run:{self.id}"
        return replace(check, summary=self.output.title or check.summary, id=check_id)


class WorkflowRun(Struct):
    id: int
    workflow_id: int
    event: str
    path: str
    head_sha: str
    html_url: str
    name: str | None = None
    conclusion: str | None = None
    run_attempt: int = 1
    check_suite_id: int = 0

    def to_check(self) -> CheckResult:
        """Return a result for the run itself, for when its jobs do not show its state."""
        state, summary = to_check_state(self.conclusion), (self.conclusion or "").replace("_", " ")
        if state == "failure":
            summary = f"The run failed outside its jobs. {self.path}, or a workflow that it calls, may be invalid."
        return CheckResult(
            name=self.name or self.path,
            state=state,
            summary=summary,
            url=self.html_url,
            id=f"workflow:{self.id}-{self.run_attempt}",
            is_startup_failure=state == "failure",
        )


def list_latest_runs(runs: Iterable[WorkflowRun]) -> list[WorkflowRun]:
    """Return the newest of `runs` for each workflow and event. Job names are not unique across workflows."""
    return list({(run.workflow_id, run.event): run for run in sorted(runs, key=lambda run: run.id)}.values())


def parse_timeouts(workflow: bytes) -> frozenset[int]:
    """Return every literal `timeout-minutes` in the file `workflow`, and the default."""
    return frozenset((DEFAULT_TIMEOUT_MINUTES, *map(int, _TIMEOUT_MINUTES.findall(workflow)))) - {0}
