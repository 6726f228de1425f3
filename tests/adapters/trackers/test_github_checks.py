"""CI results, logs and required checks on the fake GitHub."""

from fnmatch import fnmatchcase
from unittest.mock import Mock

import anyio
import pytest

from adapters.trackers.github import provider
from adapters.trackers.github.options import Options
from runtime.cli.setup.findings import Report
from runtime.cli.setup.forge_checks import check_forge_reads
from runtime.cli.setup.read_probe import open_probe
from runtime.domain.errors import Unauthorized, Unavailable
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.tracker import Connection
from tests.support.fakes.github import create_server, serve_log_store
from tests.support.fakes.github.harness import with_github
from tests.support.fakes.github.repository import REPO, compute_sha

TIMEOUT_ANNOTATION = "The job has exceeded the maximum execution time of 20m0s"
FINE_GRAINED = ("checks/",)
with_both_tokens = pytest.mark.parametrize("denied_operations", [(), FINE_GRAINED])


async def get_states(client, ref="main"):
    return {check.name: check.state for check in (await client.checks(ref)).checks}


@with_github
async def test_failures_on_later_pages_of_both_kinds_count(github):
    assert not (await github.client.checks("imp/7")).passed
    github.repo.add_check_run("imp/7", "lint", "timed_out")
    for index in range(120):
        github.repo.add_check_run("imp/7", f"test {index}", "success")
        github.repo.add_status("imp/7", f"ci {index}", "success")
    github.repo.add_status("imp/7", "deploy", "error")
    checks = await github.client.checks("imp/7")
    assert (checks.commit, len(checks.checks)) == (compute_sha("imp/7"), 242)
    assert [check.name for check in checks.failed] == ["lint", "deploy"]
    github.repo.add_check_run("imp/7", "lint", "skipped")
    github.repo.add_status("imp/7", "deploy", "success")
    assert (await github.client.checks(checks.commit)).passed


@pytest.mark.parametrize(
    ("conclusion", "expected"), [(None, "pending"), ("action_required", "pending"), ("cancelled", "cancelled")]
)
@with_github
async def test_a_run_without_a_result_is_no_failure(github, conclusion, expected):
    github.repo.add_check_run("main", "test", conclusion)
    assert await get_states(github.client) == {"test": expected}


@with_both_tokens
@with_github
async def test_a_job_that_was_cancelled_by_its_timeout_is_a_failure(github, denied_operations):
    github.service.denied_operations = denied_operations
    github.repo.files[".github/workflows/1.yml"] = b"jobs:\n  test:\n    timeout-minutes: 20 # slow\n"
    github.repo.add_workflow_run("main", 1, 1, conclusion="cancelled")
    github.repo.add_check_run("main", "hung", "cancelled", seconds=1215, annotations=[TIMEOUT_ANNOTATION])
    github.repo.add_check_run("main", "early", "cancelled", seconds=1190, annotations=["The operation was canceled."])
    github.repo.add_check_run("main", "late", "cancelled", seconds=1500)
    assert await get_states(github.client) == {"hung": "failure", "early": "cancelled", "late": "cancelled"}
    assert [check.summary for check in (await github.client.checks("main")).failed] == ["timed out"]


@pytest.mark.parametrize("conclusion", ["failure", "startup_failure"])
@with_both_tokens
@with_github
async def test_an_invalid_workflow_file_is_a_failure(github, denied_operations, conclusion):
    github.service.denied_operations = denied_operations
    github.repo.add_workflow_run("main", 1, 1)
    github.repo.add_check_run("main", "lint", "success")
    github.repo.add_workflow_run("main", 2, 2, conclusion=conclusion)
    (failed,) = (await github.client.checks("main")).failed
    assert failed.is_triggered_by_change and ".github/workflows/2.yml" in failed.summary
    assert await github.client.log_tail(failed) == ""


@with_github
async def test_a_workflow_between_two_jobs_has_not_passed(github):
    github.repo.add_workflow_run("main", 1, 1, conclusion=None)
    github.repo.add_check_run("main", "build", "success")
    assert await get_states(github.client) == {"build": "success", "workflow 1": "pending"}


@with_both_tokens
@with_github
async def test_only_pushes_and_pull_requests_count_as_changes(github, denied_operations):
    github.service.denied_operations = denied_operations
    events = ("push", "pull_request", "schedule", "issues", "issue_comment", "workflow_run")
    for suite, event in enumerate(events):
        github.repo.add_workflow_run("main", 1, suite, event)
        github.repo.add_check_run("main", event, "success", suite=suite)
    github.repo.add_check_run("main", "push", "failure", suite=events.index("schedule"))
    github.repo.add_status("main", "other-ci", "success")
    checks = await github.client.checks("main")
    changes = [check.name for check in checks.checks if check.is_triggered_by_change]
    assert (changes, len(checks.checks), checks.failed) == (["push", "pull_request", "other-ci"], 7, ())


@with_github
async def test_a_push_run_is_found_behind_pages_of_comment_runs(github):
    github.service.denied_operations = FINE_GRAINED
    github.repo.add_workflow_run("main", 1, 1, conclusion="failure")
    github.repo.add_check_run("main", "test", "failure")
    for suite in range(2, 1200):
        github.repo.add_workflow_run("main", 2, suite, "issue_comment", "skipped")
    async with github.record_requests() as requests:
        assert await get_states(github.client) == {"test": "failure"}
    assert len(requests) == 9


@with_github
async def test_a_newer_run_replaces_its_own_workflow_s_results_and_no_other_s(github):
    for workflow, suite, conclusion in ((1, 10, "failure"), (2, 11, "timed_out"), (1, 12, "success")):
        github.repo.add_workflow_run("main", workflow, suite)
        github.repo.add_check_run("main", "build", conclusion, suite=suite)
    assert [check.summary for check in (await github.client.checks("main")).checks] == ["success", "timed out"]


@pytest.mark.parametrize(
    ("denied_operations", "expected_names", "missing"),
    [
        (FINE_GRAINED, ["job", "status"], None),
        (("actions/",), ["job", "status"], "Actions"),
        (("checks/", "actions/"), ["status", "Unreadable CI results"], "Actions"),
        (("repos/get-combined",), ["job", "Unreadable CI results"], "Commit statuses"),
    ],
)
@with_github
async def test_a_missing_permission_is_reported_and_hides_no_failure(
    github, denied_operations, expected_names, missing
):
    github.repo.add_workflow_run("main", 1, 1)
    github.repo.add_check_run("main", "job", "success")
    github.repo.add_status("main", "status", "success")
    github.service.denied_operations = denied_operations
    async with github.connect(observer=(observer := Mock())) as client:
        checks = await client.checks("main")
        assert (checks.commit, [check.name for check in checks.checks]) == (compute_sha("main"), expected_names)
        assert checks.passed == (expected_names == ["job", "status"])
        async with github.record_requests() as requests:
            assert await client.checks("main") == checks
        assert set(requests) == {("GET", 304)}
        github.service.denied_operations = ()
        await anyio.sleep(601)
        assert await get_states(client) == {"job": "success", "status": "success"}
    messages = [call.args[1] and call.args[1].partition("read access to ")[2] for call in observer.problem.mock_calls]
    assert messages == ([f"{missing}.", None] if missing else [])


@pytest.mark.parametrize(("status", "expected"), [(401, Unauthorized), (502, Unavailable)])
@with_github
async def test_unreadable_checks_raise_an_error(github, status, expected):
    github.repo.add_status("main", "ci", "success")
    github.server.inject_fault("GET", "check-runs", status, times=3)
    with pytest.raises(expected):
        await github.client.checks("main")


@with_github
async def test_required_checks_come_from_branch_protection_and_rulesets(github):
    assert await github.client.list_required_checks("release/1") is None
    github.repo.required_contexts = ["lint", "test [3.15]"]
    github.repo.add_rule("deletion")
    github.repo.add_rule("required_status_checks", required_status_checks=[{"context": "lint"}, {"context": "e2e *"}])
    patterns = await github.client.list_required_checks("release/1")
    names = ("lint", "test [3.15]", "e2e *", "test 3", "e2e docs")
    assert [[name for name in names if fnmatchcase(name, pattern)] for pattern in patterns] == [[n] for n in names[:3]]
    github.server.inject_fault(
        "GET", "rules/branches", 403, {"message": "Upgrade to GitHub Pro to enable this feature."}
    )
    assert await github.client.list_required_checks("release/1") == patterns[:2]


@pytest.mark.anyio
async def test_log_tails():
    lines = ["noise"] * 20_000 + ["\x1b[31mFAILED test_sum\x1b[0m", "##[error]Exit code 1."] + ["cleanup"] * 5000
    log = "".join(f"2027-01-01T00:00:00.1234567Z {line}\r\n" for line in lines).encode()
    with create_server() as server, serve_log_store(repo := server.fake.repo) as store:
        repo.add_check_run("main", "job", "failure", log=log)
        repo.add_check_run("main", "expired", "failure")
        repo.add_check_run("main", "outside", "failure", app="other-ci", summary="Two failed", text="a and b")
        repo.add_check_run("main", "unstarted", "failure", annotations=["The job was not started."])
        repo.add_status("main", "status", "failure")
        connection = Connection(name="main", options=Options(REPO), endpoint=server.url, api_key="token-of-agent")
        async with provider.connect(connection) as client:
            tails = {check.name: await client.log_tail(check) for check in (await client.checks("main")).failed}
    job = tails.pop("job")
    assert job.endswith("noise\nFAILED test_sum\n##[error]Exit code 1.") and len(job) <= 8000
    assert tails.pop("unstarted") == ".github:1: The job was not started."
    assert tails == {"expired": "", "outside": "Two failed\n\na and b", "status": ""}
    assert not server.violations and not store.violations


@pytest.mark.anyio
async def test_the_doctor_names_a_missing_permission():
    report, repo = Report(lambda finding: None), RepoSettings(name="app", url="unused", forge="main")
    with create_server() as server:
        connection = Connection(name="main", options=Options(REPO), endpoint=server.url, api_key="token-of-agent")
        for server.fake.denied_operations in ((), FINE_GRAINED, ("checks/", "actions/")):
            async with open_probe(provider, connection, "app", report) as probe:
                await check_forge_reads(probe, repo, ())
    (finding,) = [each for each in report.findings if each.status in ("warning", "failed")]
    assert (finding.subject, finding.status) == ("checks app", "warning")
    assert finding.detail.endswith("give it read access to Actions.")
