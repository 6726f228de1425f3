"""Pipelines and job logs on the fake GitLab."""

import pytest

from adapters.trackers.gitlab.check_logs import extract_job_log_tail
from runtime.domain.errors import NotFound, Rejected
from tests.support.fakes.gitlab.forge_state import get_forge, open_change
from tests.support.fakes.gitlab.harness import with_gitlab
from tests.support.fakes.gitlab.repository import Commit


async def read_states(gitlab, ref):
    return {check.name: check.state for check in (await gitlab.client.checks(ref)).checks}


def start_main_pipeline(gitlab, source="push", **job_statuses):
    forge = get_forge(gitlab.project)
    return forge.start_pipeline(forge.repository.get_tip("main"), "main", source, **job_statuses)


@pytest.mark.parametrize(
    ("status", "fields", "expected"),
    [
        ("running", {"allow_failure": True}, "pending"),
        ("waiting_for_resource", {}, "pending"),
        ("manual", {}, "pending"),
        ("manual", {"allow_failure": True}, "success"),
        ("failed", {"allow_failure": True}, "success"),
        ("skipped", {}, "success"),
        ("canceled", {}, "cancelled"),
        ("failed", {"failure_reason": "ci_quota_exceeded"}, "cancelled"),
        ("failed", {"failure_reason": "job_execution_timeout"}, "failure"),
        ("failed", {"kind": "external"}, "failure"),
        ("failed", {"kind": "trigger"}, "failure"),
    ],
)
@with_gitlab
async def test_the_state_of_a_job(gitlab, status, fields, expected):
    merge_request = open_change(gitlab.project)
    merge_request.forge.start_pipeline(merge_request.head, "feature").set_job("test", status, **fields)
    assert await read_states(gitlab, merge_request.head) == {"test": expected}


@with_gitlab
async def test_a_job_that_a_failure_skipped_has_not_passed_and_a_retry_replaces_its_job(gitlab):
    pipeline = start_main_pipeline(gitlab, build="failed", test="skipped")
    assert await read_states(gitlab, "main") == {"build": "failure", "test": "cancelled"}
    (first,) = (await gitlab.client.checks("main")).failed
    pipeline.set_job("build", "failed", log=b"\x1b[31mno such module\x1b[0m\n")
    (second,) = (await gitlab.client.checks("main")).failed
    assert first.id != second.id and await gitlab.client.log_tail(second) == "no such module"
    assert await gitlab.client.log_tail(first) == ""


@with_gitlab
async def test_only_a_push_counts_on_a_branch_and_a_blocked_deployment_does_not(gitlab):
    pipeline = start_main_pipeline(gitlab, test="success", deploy="manual", verify="created")
    for source in ("schedule", "web", "api", "trigger", "pipeline"):
        start_main_pipeline(gitlab, source, test="failed")
    pipeline.project.forge.start_pipeline(pipeline.sha, "other", test="failed")
    assert await read_states(gitlab, "main") == {"test": "success"}
    with gitlab.record_requests() as requests:
        await gitlab.client.checks("main")
    assert len(requests) == 3
    with pytest.raises(NotFound, match="no branch 'gone'"):
        await gitlab.client.checks("gone")


@with_gitlab
async def test_an_external_status_shows_although_its_pipeline_is_unchanged(gitlab):
    pipeline = start_main_pipeline(gitlab, test="success")
    await gitlab.client.checks("main")
    pipeline.set_job("jenkins", "success", kind="external", log=b"12 passed")
    check, _ = (await gitlab.client.checks("main")).checks
    assert (check.name, check.summary, await gitlab.client.log_tail(check)) == ("jenkins", "12 passed", "")


@with_gitlab
async def test_a_pipeline_without_jobs_is_a_check_itself(gitlab):
    pipeline = start_main_pipeline(gitlab)
    for status, expected in (
        ("created", {"pipeline": "pending"}),
        ("canceled", {"pipeline": "cancelled"}),
        ("skipped", {}),
    ):
        pipeline.status = status
        assert await read_states(gitlab, "main") == expected
    pipeline.status, pipeline.yaml_errors = "failed", "jobs:test config contains unknown keys: scrpt"
    (check,) = (await gitlab.client.checks("main")).failed
    assert (check.summary, check.is_startup_failure) == (pipeline.yaml_errors, True)


@with_gitlab
async def test_a_child_pipeline_counts_although_its_parent_has_passed(gitlab):
    parent, child = start_main_pipeline(gitlab), start_main_pipeline(gitlab, "parent_pipeline", unit="running")
    other = get_forge(gitlab.instance.add_project("acme/deploy")).start_pipeline("0" * 40, deploy="failed")
    parent.set_job("backend", "success", kind="trigger", downstream=child)
    parent.set_job("release", "success", kind="trigger", downstream=other)
    assert await read_states(gitlab, "main") == {
        "backend": "success",
        "backend / unit": "pending",
        "release": "success",
    }
    child.set_job("unit", "failed", log=b"assertion failed")
    (check,) = (await gitlab.client.checks("main")).failed
    assert (check.name, await gitlab.client.log_tail(check)) == ("backend / unit", "assertion failed")


@with_gitlab
async def test_a_head_gets_its_merged_results_pipeline_but_not_a_merge_trains(gitlab):
    merge_request = open_change(gitlab.project)
    forge, head = merge_request.forge, merge_request.head
    merged = forge.repository.write_commit(Commit((merge_request.target_tip, head), {}))
    forge.start_pipeline(merged, "refs/merge-requests/1/merge", "merge_request_event", test="failed")
    forge.start_pipeline(head, "feature", test="success", lint="failed")
    forge.start_pipeline(head, "feature", "web", lint="success")
    forge.start_pipeline(head, "feature", "schedule", nightly="failed")
    forge.start_pipeline(merged, "refs/merge-requests/1/train", "merge_request_event", test="running")
    assert await read_states(gitlab, head) == {"lint": "success", "test": "failure"}
    head = forge.push_files("feature", {"more.py": "two\n"})
    assert await read_states(gitlab, head) == {}
    forge.start_pipeline(head, "refs/merge-requests/1/head", "merge_request_event", test="success")
    assert await read_states(gitlab, head) == {"test": "success"}


@with_gitlab
async def test_a_forks_pipeline_is_read_from_the_fork(gitlab):
    fork = gitlab.instance.add_project("teammate/app", visibility="public")
    head = open_change(gitlab.project, "teammate", fork=fork).head
    get_forge(fork).start_pipeline(head, "feature").set_job("test", "failed", log=b"in the fork")
    (check,) = (await gitlab.client.checks(head)).failed
    assert await gitlab.client.log_tail(check) == "in the fork"


@with_gitlab
async def test_project_settings_decide_what_is_required_and_whether_a_refusal_is_a_problem(gitlab):
    gitlab.project.settings["only_allow_merge_if_pipeline_succeeds"] = True
    assert await gitlab.client.list_required_checks("main") == ["*"]
    gitlab.server.inject_fault("GET", "/pipelines$", 403, {"message": "403 Forbidden"})
    with pytest.raises(Rejected):
        await gitlab.client.checks("main")
    assert "Developer role" in gitlab.observer.problems["pipelines"]
    gitlab.project.settings["builds_access_level"] = "disabled"
    assert await read_states(gitlab, "main") == {} == gitlab.observer.problems


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_a_log_ends_with_the_script_and_the_runners_error(has_timestamps):
    lines = [
        ("O ", "section_start:1700000000:step_script[collapsed=true]\r\x1b[0K"),
        ("O+", "\x1b[32;1m$ pytest\x1b[0;m"),
        ("O ", "10%\r100%\r"),
        ("E ", "FAILED test_app.py"),
        ("O ", "section_end:1700000009:step_script\r\x1b[0K"),
        ("O+", "section_start:1700000009:upload_artifacts_on_failure\r\x1b[0KUploading"),
        *[("O ", "Cleaning up")] * 2000,
        ("O ", "\x1b[31;1mERROR: Job failed: exit code 1"),
    ]
    if has_timestamps:
        log = "".join(f"2026-01-02T03:04:05.000006Z 00{kind}{text}\n" for kind, text in lines)
    else:
        log = "".join(("" if kind[1] == "+" else "\n") + text for kind, text in lines)
    assert extract_job_log_tail(log.encode()) == "$ pytest\n100%\nFAILED test_app.py\nERROR: Job failed: exit code 1"


def test_a_log_without_sections_is_cut_at_its_start():
    assert extract_job_log_tail(b"\xff" * 500_000 + b"\nend") == "\ufffd" * 7996 + "\nend"


@pytest.mark.parametrize(
    ("version", "expected"), [((19, 2), ["trigger_jobs"] * 2), ((19, 1), ["trigger_jobs", "bridges", "bridges"])]
)
@with_gitlab
async def test_trigger_jobs_are_read_by_the_route_that_the_server_has(gitlab, version, expected):
    forge = get_forge(gitlab.project)
    forge.version = version
    forge.start_pipeline(forge.repository.get_tip("main")).set_job("deploy", "failed", kind="trigger")
    with gitlab.record_requests() as requests:
        for _ in range(2):
            assert [check.name for check in (await gitlab.client.checks("main")).failed] == ["deploy"]
    routes = [request.path.rpartition("/")[2] for request in requests]
    assert [route for route in routes if route in ("trigger_jobs", "bridges")] == expected
