"""The routes of issues, and those that merge requests share with them: lists, notes and label events."""

from datetime import datetime

from tests.support.fakes.gitlab.render import format_time, render_issuable, render_label, render_note, render_user
from tests.support.fakes.gitlab.routing import HttpError, can_read_issuable, route
from tests.support.fakes.gitlab.state import DEVELOPER, GUEST, MAINTAINER, PLANNER
from tests.support.fakes.server import Response


def _split_names(value):
    return [name.strip() for each in ([value] if isinstance(value, str) else value) for name in each.split(",")]


def _get_usernames(call, user_ids):
    return [user.username for user in map(call.instance.find_user, user_ids) if user]


def _matches_filters(row, params):
    def parse_time(name, default):
        return datetime.fromisoformat(params[name]).timestamp() if name in params else default

    return (
        params.get("state", "all") in ("all", row.state)
        and ("iids" not in params or str(row.iid) in _split_names(params["iids"]))
        and row.updated_at >= parse_time("updated_after", 0)
        and parse_time("created_after", 0) <= row.created_at
        and set(_split_names(params.get("labels", ()))) <= set(row.label_names)
        and all(params[key] == render_issuable(row)[key] for key in ("source_branch", "target_branch") if key in params)
    )


@route("GET", "projects/:project/:collection")
def list_issuables(call):
    project = call.project
    if project.settings.get(f"{call.collection}_access_level") == "disabled":
        if call.collection == "merge_requests":
            raise HttpError(403, "403 Forbidden")
        return call.paginate([], render_issuable)
    return _paginate_issuables(call, [project])


@route("GET", "groups/:group/:collection")
def list_group_issuables(call):
    if (group := call.instance.find_group(call.arguments["group"])) is None:
        raise HttpError(404, "404 Group Not Found")
    projects = [each for each in call.instance.projects if group in each.groups and not each.settings["archived"]]
    return _paginate_issuables(call, [each for each in projects if each.is_visible_to(call.username)])


def _paginate_issuables(call, projects):
    params, rows = call.params, [row for project in projects for row in getattr(project, call.collection).values()]
    rows = [row for row in rows if can_read_issuable(row, call.username) and _matches_filters(row, params)]
    order_by = params.get("order_by", "created_at")
    rows.sort(key=lambda row: (getattr(row, order_by), row.id), reverse=params.get("sort", "desc") == "desc")
    return call.paginate(rows, render_issuable)


@route("GET", "projects/:project/:collection/:iid")
def get_issuable(call):
    return render_issuable(call.issuable)


@route("POST", "projects/:project/issues")
def create_issue(call):
    call.require_access(GUEST)
    params, project = call.params, call.project
    if project.settings["issues_access_level"] == "disabled":
        raise HttpError(403, "403 Forbidden")
    if not 0 < len(params["title"].strip()) <= 255:
        raise HttpError(400, {"title": ["is blank or too long"]})
    labels, assignees = _split_names(params.get("labels", ())), _get_usernames(call, params.get("assignee_ids", ()))
    issue = project.create_issue(
        call.username, params["title"], params.get("description"), labels=labels, assignees=assignees
    )
    return render_issuable(issue)


def apply_update(call, issuable):
    """Apply the parameters that issues and merge requests share. Without the role, labels are dropped silently."""
    params, actor = call.params, call.username
    access_level = PLANNER if issuable.collection == "issues" else DEVELOPER
    call.require_access(GUEST if actor in (issuable.author, *issuable.assignees) else access_level)
    if not params:
        raise HttpError(400, "at least one parameter must be provided", "error")
    assert "labels" not in params, "`labels` replaces those that someone added meanwhile"
    if issuable.project.get_access_level(actor) >= access_level:
        issuable.change_labels(actor, *(_split_names(params.get(key, ())) for key in ("add_labels", "remove_labels")))
        if "assignee_ids" in params:
            issuable.set_assignees(actor, _get_usernames(call, params["assignee_ids"]))
    if "title" in params:
        issuable.edit_text(actor, title=params["title"].strip())
    if "description" in params:
        issuable.edit_text(actor, description=issuable.run_quick_actions(actor, params["description"]))
    if "state_event" in params and issuable.state != "merged":
        issuable.set_state(actor, {"close": "closed", "reopen": "opened"}[params["state_event"]])


@route("PUT", "projects/:project/:collection/:iid")
def update_issuable(call):
    apply_update(call, issuable := call.issuable)
    return render_issuable(issuable)


@route("GET", "projects/:project/:collection/:iid/notes")
def list_notes(call):
    params, issuable = call.params, call.issuable
    notes = issuable.comments if params.get("activity_filter") == "only_comments" else issuable.notes
    order_by, is_descending = params.get("order_by", "created_at"), params.get("sort", "desc") == "desc"
    notes = sorted(notes, key=lambda note: (getattr(note, order_by), note.id), reverse=is_descending)
    can_read_internal = call.project.get_access_level(call.username) >= PLANNER
    return call.paginate(
        notes, lambda note: render_note(issuable, note), lambda note: can_read_internal or not note.internal
    )


def _render_saved_note(issuable, note):
    return (
        render_note(issuable, note) if note else Response(202, {"commands_changes": {}, "summary": []}, checked=False)
    )


@route("POST", "projects/:project/:collection/:iid/notes")
def create_note(call):
    issuable = call.issuable
    call.require_access(0)
    if not call.params["body"].strip():
        raise HttpError(400, '400 Bad request - Note {:note=>["can\'t be blank"]}')
    return _render_saved_note(issuable, issuable.add_note(call.username, call.params["body"]))


def _get_writable_note(call):
    note = next((note for note in call.issuable.notes if str(note.id) == call.arguments["note_id"]), None)
    if note is None:
        raise HttpError(404, "404 Not found")
    call.require_access(GUEST if note.author == call.username and not note.system else MAINTAINER)
    return note


@route("PUT", "projects/:project/:collection/:iid/notes/:note_id")
def edit_note(call):
    note = call.issuable.edit_note(call.username, _get_writable_note(call), call.params["body"])
    return _render_saved_note(call.issuable, note)


@route("DELETE", "projects/:project/:collection/:iid/notes/:note_id")
def delete_note(call):
    call.issuable.notes.remove(_get_writable_note(call))
    return Response(204)


@route("GET", "projects/:project/:collection/:iid/resource_label_events")
def list_label_events(call):
    def render_event(event):
        return {
            "id": event.id,
            "user": render_user(call.instance, event.actor),
            "created_at": format_time(event.created_at),
            "resource_type": "Issue" if call.collection == "issues" else "MergeRequest",
            "resource_id": call.issuable.id,
            "label": render_label(event.label) if event.label in call.project.list_labels() else None,
            "action": event.action,
        }

    return call.paginate(call.issuable.label_events, render_event)


@route("GET", "projects/:project/issues/:iid/links")
def list_links(call):
    issue, rows = call.issuable, []
    for index, (source, target, link_type) in enumerate(call.instance.links):
        other = target if source is issue else source
        is_visible = other.project.is_visible_to(call.username) and can_read_issuable(other, call.username)
        if issue in (source, target) and is_visible:
            link_type = "is_blocked_by" if link_type == "blocks" and target is issue else link_type
            times = dict.fromkeys(("link_created_at", "link_updated_at"), format_time(other.created_at))
            rows.append(render_issuable(other) | {"issue_link_id": index + 1, "link_type": link_type} | times)
    return rows


@route("POST", "projects/:project/issues/:iid/links")
def create_link(call):
    issue, link_type = call.issuable, call.params.get("link_type", "relates_to")
    call.require_access(GUEST)
    project = call.instance.find_project(str(call.params["target_project_id"]))
    if (other := project and project.issues.get(int(call.params["target_issue_iid"]))) is None:
        raise HttpError(404, "404 Not found")
    if link_type != "relates_to" and not call.instance.is_paid:
        raise HttpError(403, "Blocked issues not available for current license")
    if any({issue, other} == {source, target} for source, target, _ in call.instance.links):
        raise HttpError(409, "Issue(s) already assigned")
    call.instance.links.append((other, issue, "blocks") if link_type == "is_blocked_by" else (issue, other, link_type))
    for each in (issue, other):
        each.add_note(call.username, "marked this issue as related to another", system=True)
    return {"source_issue": render_issuable(issue), "target_issue": render_issuable(other), "link_type": link_type}
