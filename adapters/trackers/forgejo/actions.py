"""Actions jobs, which the server shows as commit statuses: their trigger, cancellation, timeout and log."""

import re
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.cache import VersionedCache
from adapters.forge.logs import extract_log_tail
from adapters.trackers.forgejo.api import ForgejoApi, InternalServerError, Options
from adapters.trackers.forgejo.paging import PAGE_SIZE
from runtime.api import CheckResult, Connection, Http, Rejected, TrackerError, Unauthorized

MAX_LOG_BYTES = 256 << 10
"""How much of the end of a log is requested."""
MAX_UNRANGED_LOG_BYTES = 16 << 20
"""The largest log that is read if a proxy ignores the requested range."""
PERMISSION_RECHECK_INTERVAL = 3600
MAX_LIST_PAGES = 10
"""How many pages of a commit's runs, and of a run's jobs, are searched."""
_JOB_URL = re.compile(r"(?P<run>/actions/runs/\d+)/jobs/(?P<job>\d{1,18})\Z")
_EVENT_SUFFIX = re.compile(r" \((?P<event>[a-z_]+)\)\Z")
_CHANGE_EVENTS = ("push", "pull_request", "pull_request_target")
_CANCELLED_DESCRIPTION = re.compile(r"Has been cancelled|Cancell?ed after \S+")
_TIMEOUT_LINE = re.compile(rb"(exceeds the maximum run time|context deadline exceeded)\s*\Z")
_FAILED_STEP_MARKER = "❌  Failure - ".encode()


class _Row(Struct):
    """A run or a job."""

    id: int
    html_url: str = ""


class _Page(Struct):
    workflow_runs: list[_Row] | None = None
    jobs: list[_Row] | None = None


class Actions(ForgejoApi):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._has_timed_out = VersionedCache[bool]()
        self._has_run_access = VersionedCache[bool]()
        self._has_reported_problem = False

    async def refine_check(self, check: CheckResult) -> CheckResult:
        """Add what the name, description and log of an Actions job say. A cancelled job has the state `failure`."""
        if _JOB_URL.search(check.url) and (suffix := _EVENT_SUFFIX.search(check.name)):
            check = replace(check, is_triggered_by_change=suffix["event"] in _CHANGE_EVENTS)
            with suppress(TrackerError):
                await self._can_list_runs()  # so that the problem is reported before a log is needed
        if not (check.state == "failure" and _CANCELLED_DESCRIPTION.fullmatch(check.summary)):
            return check
        if (has_timed_out := self._has_timed_out.get(check.id)) is None:
            # A runner cancels a job that exceeds its time limit, and says so only in the log's last line.
            has_timed_out = bool(_TIMEOUT_LINE.search((await self._download_log_end(check))[-200:]))
            self._has_timed_out.put(check.id, has_timed_out)
        return replace(check, summary="Timed out") if has_timed_out else replace(check, state="cancelled")

    async def log_tail(self, check: CheckResult) -> str:
        return extract_log_tail(await self._download_log_end(check), _FAILED_STEP_MARKER)

    async def _download_log_end(self, check: CheckResult) -> bytes:
        """Return nothing if `check` is not an Actions job, its log has expired, or the server lacks these routes."""
        if not (url := _JOB_URL.search(check.url)):
            return b""
        headers = {"range": f"bytes=-{MAX_LOG_BYTES}"}
        with suppress(Rejected, Unauthorized, InternalServerError):
            if not await self._can_list_runs():
                # The web interface's route, which accepts no token and so serves only a public repository.
                path, headers["authorization"] = f"../../{self.repo_path.removeprefix('repos/')}{url[0]}/logs", ""
            elif job := await self._find_job(check.id.partition(":")[0], url):
                path = f"{self.repo_path}/actions/jobs/{job.id}/logs"
            else:
                return b""
            reply = await self.http.request("GET", path, headers=headers, max_bytes=MAX_UNRANGED_LOG_BYTES)
            if reply.headers.get("content-type", "").startswith("text/plain"):  # otherwise it is a login page
                end = reply.body[-MAX_LOG_BYTES:]
                return end if len(end) < MAX_LOG_BYTES else end.partition(b"\n")[2] or end
        return b""

    async def _can_list_runs(self) -> bool:
        """Gitea 1.25 lists runs only for an owner. Report a problem if that leaves no way to read a log."""
        period = self.connection.now() // PERMISSION_RECHECK_INTERVAL
        if (can_list := self._has_run_access.get(self.repo_name, period)) is None:
            reply = await self.request_repo("GET", "actions/runs", params={"page": 1, "limit": 1}, allow=(403, 404))
            can_list = reply.status == 200
            if reply.status == 403 and (await self.get_repository()).private:
                self._has_reported_problem = True
                self.connection.observer.problem(
                    "Actions logs",
                    f"The token of trackers.{self.connection.name} may not list the Actions runs of {self.repo_name}, "
                    "so agents get no logs. Its account must read Actions, and before Gitea 1.26 must be an owner.",
                )
            elif self._has_reported_problem:
                self.connection.observer.problem("Actions logs", None)
        return self._has_run_access.put(self.repo_name, can_list, period)

    async def _find_job(self, commit: str, url: re.Match[str]) -> _Row | None:
        """The numbers in `url` are ids or indexes, depending on the server's version, so the URLs are compared."""
        for query in ({"head_sha": commit}, {}):  # a `pull_request_target` run belongs to a commit of the base branch
            if run := await self._find_row("actions/runs", query, url["run"]):
                return await self._find_row(f"actions/runs/{run.id}/jobs", {}, url[0], int(url["job"]))
        return None

    async def _find_row(self, target: str, query: dict[str, str], url_end: str, index: int = 0) -> _Row | None:
        for page_number in range(1, MAX_LIST_PAGES + 1):
            params: dict[str, str | int] = {**query, "page": page_number, "limit": PAGE_SIZE}
            reply = await self.send_request("GET", f"{self.repo_path}/{target}", params=params)
            if reply.body.lstrip().startswith(b"["):  # Forgejo lists all jobs at once, and without their URLs
                return next(iter(reply.json(list[_Row])[index:]), None)
            page = reply.json(_Page)
            rows = page.workflow_runs or page.jobs or []
            row = next((row for row in rows if row.html_url.endswith(url_end)), None)
            if row or len(rows) < await self.get_page_size():
                return row
        return None
