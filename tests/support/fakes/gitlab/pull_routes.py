"""The routes of merge requests, branches and commits."""

from tests.support.fakes.gitlab import issue_routes
from tests.support.fakes.gitlab.forge_state import get_forge
from tests.support.fakes.gitlab.render import format_time, render_issuable
from tests.support.fakes.gitlab.routing import HttpError, route
from tests.support.fakes.gitlab.state import DEVELOPER
from tests.support.fakes.server import Response

MERGE_REQUEST = "projects/:project/merge_requests/:iid"
_NULL_DETAILS = (
    "latest_build_started_at latest_build_finished_at first_deployed_to_production_at pipeline head_pipeline"
)


def get_merge_request(call):
    """One that a test created as a plain `Issuable` gets a branch now."""
    forge, issuable = get_forge(call.project), call.issuable
    if issuable.iid not in forge.merge_requests:
        forge.adopt_issuable(issuable)
    (merge_request := forge.merge_requests[issuable.iid]).refresh()
    return merge_request


def _can_merge(call, merge_request):
    return call.project.get_access_level(call.username) >= merge_request.forge.merge_access_level


def render_merge_request(call, merge_request):
    merge_request.refresh()
    version = merge_request.versions[-1]
    payload = render_issuable(merge_request.issuable) | dict.fromkeys(_NULL_DETAILS.split())
    payload |= {"subscribed": True, "changes_count": "1", "merge_error": merge_request.merge_error}
    payload |= {"diff_refs": {"base_sha": version.base, "head_sha": version.head, "start_sha": version.start}}
    if merge_request.fork:
        payload |= dict.fromkeys(
            ("allow_collaboration", "allow_maintainer_to_push"), payload.get("allow_collaboration")
        )
    if call.params.get("include_diverged_commits_count"):
        payload["diverged_commits_count"] = merge_request.diverged_count
    if call.params.get("include_rebase_in_progress"):
        payload["rebase_in_progress"] = merge_request.is_rebasing
    return payload | {"first_contribution": False, "user": {"can_merge": _can_merge(call, merge_request)}}


def render_commit(project, commit_id):
    commit, time = get_forge(project).repository.read_commit(commit_id), format_time(project.created_at)
    return (
        {"id": commit_id, "short_id": commit_id[:8], "parent_ids": list(commit.parent_ids)}
        | {"title": "Change", "message": "Change\n", "trailers": {}, "extended_trailers": {}}
        | {"author_name": "Author", "committer_name": "Author", "web_url": f"{project.web_url}/-/commit/{commit_id}"}
        | dict.fromkeys(("author_email", "committer_email"), commit.author)
        | dict.fromkeys(("created_at", "authored_date", "committed_date"), time)
    )


@route("GET", MERGE_REQUEST)
def read_merge_request(call):
    """Background jobs advance by one step after each read."""
    merge_request = get_merge_request(call)
    if merge_request.merge_status == "unchecked":
        merge_request.merge_status = "checking"
    payload = render_merge_request(call, merge_request)
    if merge_request.merge_status == "checking":
        merge_request.check_mergeability()
    if merge_request.is_rebasing:
        merge_request.finish_rebase()
    return payload


@route("POST", "projects/:project/merge_requests")
def create_merge_request(call):
    call.require_access(DEVELOPER)
    params, forge = call.params, get_forge(call.project)
    branch, base = params["source_branch"], params["target_branch"]
    if call.project.settings.get("merge_requests_access_level") == "disabled":
        raise HttpError(403, "403 Forbidden")
    if branch == base:
        raise HttpError(422, ["You can't use same project/branch for source and target"])
    if not (forge.repository.get_tip(branch) and forge.repository.get_tip(base)):
        raise HttpError(400, {"source_branch": ["does not exist"]})
    if len(params["title"]) > 255:
        raise HttpError(400, {"title": ["is too long (maximum is 255 characters)"]})
    for other in forge.merge_requests.values():
        if (other.branch, other.base, other.fork, other.issuable.state) == (branch, base, None, "opened"):
            raise HttpError(
                409, [f"Another open merge request already exists for this source branch: !{other.issuable.iid}"]
            )
    merge_request = forge.open_merge_request(call.username, branch, params["title"], params.get("description"), base)
    merge_request.issuable.extra |= dict.fromkeys(("squash", "squash_on_merge"), params.get("squash", False))
    merge_request.issuable.extra["force_remove_source_branch"] = params.get("remove_source_branch")
    return render_merge_request(call, merge_request)


@route("PUT", MERGE_REQUEST)
def update_merge_request(call):
    merge_request = get_merge_request(call)
    issue_routes.apply_update(call, merge_request.issuable)
    users = [call.instance.find_user(user_id) for user_id in call.params.get("reviewer_ids", ())]
    if users and all(call.project.is_visible_to(user.username) for user in users):
        merge_request.set_reviewers(call.username, [user.username for user in users])
    return render_merge_request(call, merge_request)


@route("GET", f"{MERGE_REQUEST}/commits")
def list_merge_request_commits(call):
    merge_request = get_merge_request(call)
    commit_ids = merge_request.repository.list_missing_commits(merge_request.head, merge_request.versions[-1].base)
    return call.paginate(commit_ids, lambda commit_id: render_commit(call.project, commit_id))


@route("PUT", f"{MERGE_REQUEST}/rebase")
def rebase_merge_request(call):
    call.require_access(DEVELOPER)
    get_merge_request(call).is_rebasing = True
    return Response(202, {"rebase_in_progress": True})


def _check_merge(call, refusal_status):
    merge_request = get_merge_request(call)
    if not _can_merge(call, merge_request):
        raise HttpError(401, "401 Unauthorized")
    merge_request.check_mergeability()
    status = merge_request.get_detailed_status()
    if status != "mergeable" and not (status == "ci_still_running" and call.params.get("auto_merge")):
        raise HttpError(refusal_status, "Branch cannot be merged")
    if call.params["sha"] != merge_request.head:
        raise HttpError(409, f"SHA does not match HEAD of source branch: {merge_request.head}")
    return merge_request, status


@route("PUT", f"{MERGE_REQUEST}/merge")
def merge_merge_request(call):
    """As in GitLab, this bypasses a merge train."""
    merge_request, status = _check_merge(call, 405)
    if status == "mergeable":
        merge_request.merge(call.username)
    else:
        merge_request.auto_merge_sha = call.params["sha"]
    return render_merge_request(call, merge_request)


@route("POST", "projects/:project/merge_trains/merge_requests/:iid")
def add_to_merge_train(call):
    if not call.project.settings.get("merge_trains_enabled"):
        raise HttpError(403, "403 Forbidden")
    merge_request, status = _check_merge(call, 400)
    merge_request.auto_merge_sha, merge_request.is_in_train = call.params["sha"], status == "mergeable"
    return Response(201 if merge_request.is_in_train else 202, [])


@route("POST", f"{MERGE_REQUEST}/cancel_merge_when_pipeline_succeeds")
def cancel_auto_merge(call):
    merge_request = get_merge_request(call)
    if not (_can_merge(call, merge_request) or merge_request.issuable.author == call.username):
        raise HttpError(401, "401 Unauthorized")
    merge_request.auto_merge_sha, merge_request.is_in_train = None, False
    return {"status": "success"}


@route("GET", "projects/:project/repository/branches/:branch")
def get_branch(call):
    name = call.arguments["branch"]
    if (tip := get_forge(call.project).repository.get_tip(name)) is None:
        raise HttpError(404, "404 Branch Not Found")
    return (
        {"name": name, "commit": render_commit(call.project, tip), "web_url": f"{call.project.web_url}/-/tree/{name}"}
        | dict.fromkeys(("protected", "default"), name == "main")
        | {"merged": False, "developers_can_push": False, "developers_can_merge": False, "can_push": name != "main"}
    )


@route("GET", "projects/:project/protected_branches")
def list_branch_rules(call):
    def render_grant(fields):
        grant = {"id": 1, "access_level": 40, "access_level_description": "Maintainers", "deploy_key_id": None}
        return grant | (dict.fromkeys(("user_id", "group_id")) if call.instance.is_paid else {}) | fields

    def render_rule(name):
        levels = {"push_access_levels": [render_grant({})], "merge_access_levels": [render_grant(rules[name])]}
        return {"id": 1, "name": name, "allow_force_push": False} | levels

    forge = get_forge(call.project)
    rules = {"main": {"access_level": forge.merge_access_level}} | forge.merge_grants
    return call.paginate(list(rules), render_rule)


def _get_commit_id(call, commit_id):
    if get_forge(call.project).repository.read_commit(commit_id) is None:
        raise HttpError(404, "404 Commit Not Found")
    return commit_id


@route("GET", "projects/:project/repository/commits/:sha")
def get_commit(call):
    payload = render_commit(call.project, _get_commit_id(call, call.arguments["sha"]))
    return payload | {"status": None, "project_id": call.project.id, "last_pipeline": None}


@route("GET", "projects/:project/repository/commits/:sha/merge_requests")
def list_commit_merge_requests(call):
    commit_id, forge = _get_commit_id(call, call.arguments["sha"]), get_forge(call.project)
    rows = [
        each.issuable
        for each in forge.merge_requests.values()
        if commit_id in forge.repository.list_missing_commits(each.head, each.versions[-1].base)
    ]
    return call.paginate(rows, render_issuable)


@route("GET", "projects/:project/repository/compare")
def compare_commits(call):
    old_id, new_id = (_get_commit_id(call, call.params[key]) for key in ("from", "to"))
    flags = dict.fromkeys(
        ("collapsed", "too_large", "new_file", "renamed_file", "deleted_file", "generated_file"), False
    )
    diffs = [
        {"diff": diff, "new_path": path, "old_path": path, "a_mode": "100644", "b_mode": "100644"} | flags
        for path, diff in get_forge(call.project).repository.compute_diffs(old_id, new_id).items()
    ]
    commit, url = render_commit(call.project, new_id), f"{call.project.web_url}/-/compare/{old_id}...{new_id}"
    return {"commit": commit, "commits": [commit], "diffs": diffs, "web_url": url} | dict.fromkeys(
        ("compare_timeout", "compare_same_ref"), False
    )
