"""The routes of projects, groups, labels and uploads."""

from tests.support.fakes.gitlab.render import render_label, render_project
from tests.support.fakes.gitlab.routing import HttpError, route
from tests.support.fakes.gitlab.state import GUEST, PLANNER
from tests.support.fakes.server import Response


@route("GET", "projects/:project")
def get_project(call):
    return render_project(call.project, call.username)


def _paginate_projects(call, projects):
    assert (call.params["order_by"], call.params["sort"]) == ("id", "asc")
    minimum = int(call.params.get("min_access_level", 0))
    rows = [each for each in projects if each.is_visible_to(call.username)]
    return call.paginate([each for each in rows if each.get_access_level(call.username) >= minimum], render_project)


@route("GET", "groups/:group/projects")
def list_group_projects(call):
    if (group := call.instance.find_group(call.arguments["group"])) is None:
        raise HttpError(404, "404 Group Not Found")
    assert call.params["with_shared"] == "false", "the default lists the projects of other groups too"
    projects = [each for each in call.instance.projects if group in each.groups]
    if call.params.get("include_subgroups") != "true":
        projects = [each for each in projects if each.path.rpartition("/")[0] == group.path]
    return _paginate_projects(call, projects)


@route("GET", "users/:username/projects")
def list_user_projects(call):
    if (username := call.arguments["username"]) not in call.instance.users:
        raise HttpError(404, "404 User Not Found")
    return _paginate_projects(call, [each for each in call.instance.projects if each.path.startswith(f"{username}/")])


def _render_project_label(project, label):
    return render_label(label) | {"subscribed": False, "priority": None, "is_project_label": label in project.labels}


@route("GET", "projects/:project/labels")
def list_labels(call):
    labels = sorted(call.project.list_labels(), key=lambda label: label.name)
    return call.paginate(labels, lambda label: _render_project_label(call.project, label))


@route("POST", "projects/:project/labels")
def create_label(call):
    call.require_access(PLANNER)
    if "," in (name := call.params["name"].strip()) or not call.params["color"].startswith("#"):
        raise HttpError(400, {"title": ["is invalid"]})
    if call.project.find_label(name):
        raise HttpError(409, "Label already exists")
    return _render_project_label(call.project, call.project.create_label(name))


@route("GET", "projects/:project/uploads/:secret/:file_name")
def download_upload(call):
    if call.project.get_access_level(call.username) < GUEST:
        raise HttpError(403, "403 Forbidden")
    if (content := call.project.uploads.get((call.arguments["secret"], call.arguments["file_name"]))) is None:
        raise HttpError(404, "404 Not found")
    return Response(200, content, {"content-type": "application/octet-stream"}, checked=False)
