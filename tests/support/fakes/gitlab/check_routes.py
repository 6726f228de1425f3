"""The routes of pipelines, jobs and commit statuses."""

from tests.support.fakes.gitlab.forge_state import get_forge
from tests.support.fakes.gitlab.pull_routes import MERGE_REQUEST, get_merge_request, render_commit
from tests.support.fakes.gitlab.render import format_time, render_user
from tests.support.fakes.gitlab.routing import HttpError, route
from tests.support.fakes.server import Response


def _list_project_pipelines(call):
    if call.project.settings.get("builds_access_level") == "disabled":
        raise HttpError(403, "403 Forbidden")
    return get_forge(call.project).pipelines


def _get_pipeline(call):
    if found := [each for each in _list_project_pipelines(call) if str(each.id) == call.arguments["pipeline_id"]]:
        return found[0]
    raise HttpError(404, "404 Not found")


def _render_pipeline(pipeline):
    return (
        {key: getattr(pipeline, key) for key in ("id", "sha", "ref", "status", "source")}
        | {"iid": pipeline.id, "project_id": pipeline.project.id}
        | dict.fromkeys(("created_at", "updated_at"), format_time(pipeline.updated_at))
        | {"web_url": f"{pipeline.project.web_url}/-/pipelines/{pipeline.id}"}
    )


def _render_common_fields(pipeline, job):
    return (
        {key: getattr(job, key) for key in ("id", "status", "name", "allow_failure")}
        | {"ref": pipeline.ref, "coverage": None}
        | dict.fromkeys(("created_at", "started_at", "finished_at"), format_time(pipeline.updated_at))
    )


def _render_job(call, pipeline, job):
    payload = _render_common_fields(pipeline, job) | {
        "stage": "test",
        "tag": False,
        "erased_at": None,
        "duration": 1.5,
        "queued_duration": 0.5,
        "user": render_user(call.instance, "agent"),
        "commit": render_commit(call.project, get_forge(call.project).repository.get_tip("main"))
        | {"id": pipeline.sha},
        "pipeline": _render_pipeline(pipeline),
        "web_url": f"{pipeline.project.web_url}/-/jobs/{job.id}",
        "project": {"ci_job_token_scope_enabled": False},
    }
    payload |= {"failure_reason": job.failure_reason} if job.status == "failed" else {}
    if job.kind == "trigger":
        return payload | {"downstream_pipeline": job.downstream and _render_pipeline(job.downstream)}
    payload |= dict.fromkeys(("runner", "runner_manager", "artifacts_expire_at"))
    return payload | {"artifacts": [], "archived": False, "tag_list": []}


@route("GET", "projects/:project/pipelines")
def list_pipelines(call):
    rows = [
        each
        for each in reversed(_list_project_pipelines(call))
        if each.source != "parent_pipeline"
        if all(getattr(each, key) == call.params[key] for key in ("sha", "ref", "source") if key in call.params)
    ]
    return call.paginate(rows, lambda pipeline: _render_pipeline(pipeline) | {"name": None})


@route("GET", f"{MERGE_REQUEST}/pipelines")
def list_merge_request_pipelines(call):
    return call.paginate(get_merge_request(call).list_pipelines(), _render_pipeline)


@route("GET", "projects/:project/pipelines/:pipeline_id")
def get_pipeline(call):
    pipeline = _get_pipeline(call)
    status = dict.fromkeys(("text", "label", "group", "tooltip"), pipeline.status) | {
        "icon": f"status_{pipeline.status}"
    }
    status |= {"has_details": True, "details_path": "/", "illustration": None, "favicon": "/favicon.png"}
    return (
        _render_pipeline(pipeline)
        | {"before_sha": "0" * 40, "tag": False, "yaml_errors": pipeline.yaml_errors, "detailed_status": status}
        | dict.fromkeys(
            ("started_at", "finished_at", "committed_at", "duration", "queued_duration", "coverage", "name")
        )
        | {"user": render_user(call.instance, "agent")}
    )


def _paginate_jobs(call, kind):
    pipeline = _get_pipeline(call)
    jobs = sorted((job for job in pipeline.jobs.values() if job.kind == kind), key=lambda job: -job.id)
    return call.paginate(jobs, lambda job: _render_job(call, pipeline, job))


@route("GET", "projects/:project/pipelines/:pipeline_id/jobs")
def list_jobs(call):
    return _paginate_jobs(call, "job")


@route("GET", "projects/:project/pipelines/:pipeline_id/bridges")
def list_bridges(call):
    return _paginate_jobs(call, "trigger")


@route("GET", "projects/:project/pipelines/:pipeline_id/trigger_jobs")
def list_trigger_jobs(call):
    if get_forge(call.project).version < (19, 2):
        raise HttpError(404, "404 Not Found", key="error")
    return _paginate_jobs(call, "trigger")


@route("GET", "projects/:project/repository/commits/:sha/statuses")
def list_statuses(call):
    def render_status(row):
        pipeline, job = row
        is_external = job.kind == "external"
        return (
            _render_common_fields(pipeline, job)
            | {"sha": pipeline.sha, "pipeline_id": pipeline.id, "author": render_user(call.instance, "agent")}
            | {"target_url": f"https://ci.example.org/{job.id}" if is_external else None}
            | {"description": job.log.decode() if is_external else None}
        )

    rows = [
        (pipeline, job)
        for pipeline in _list_project_pipelines(call)
        if pipeline.sha == call.arguments["sha"] and pipeline.source != "parent_pipeline"
        if call.params.get("pipeline_id", str(pipeline.id)) == str(pipeline.id)
        for job in pipeline.jobs.values()
    ]
    return call.paginate(rows, render_status)


@route("GET", "projects/:project/jobs/:job_id/trace")
def get_job_log(call):
    for pipeline in _list_project_pipelines(call):
        for job in pipeline.jobs.values():
            if str(job.id) == call.arguments["job_id"] and job.kind == "job":
                return Response(200, job.log, {"content-type": "text/plain"}, checked=False)
    raise HttpError(404, "404 Not found")
