"""The routes of discussions, draft notes, approvals, reviewers and diff versions."""

import hashlib

from tests.support.fakes.gitlab.forge_state import get_forge
from tests.support.fakes.gitlab.graphql import ROOT_FIELDS, SCHEMA_PARTS
from tests.support.fakes.gitlab.pull_routes import MERGE_REQUEST, get_merge_request
from tests.support.fakes.gitlab.render import format_time, render_note, render_user
from tests.support.fakes.gitlab.routing import HttpError, route
from tests.support.fakes.gitlab.state import DEVELOPER, GUEST
from tests.support.fakes.server import Response

_POSITION_KEYS = "base_sha start_sha head_sha old_path new_path old_line new_line line_range"


def _render_discussion(merge_request, thread, notes):
    rows = [render_note(merge_request.issuable, note) for note in notes]
    return {"id": thread, "individual_note": thread not in merge_request.discussions, "notes": rows}


@route("GET", f"{MERGE_REQUEST}/discussions")
def list_discussions(call):
    merge_request = get_merge_request(call)
    threaded = [note for notes in merge_request.discussions.values() for note in notes]
    rows = [
        (hashlib.sha1(f"note {note.id}".encode()).hexdigest(), [note])
        for note in merge_request.issuable.notes
        if note not in threaded
    ]
    rows = sorted([*rows, *merge_request.discussions.items()], key=lambda row: row[1][0].id)
    return call.paginate(rows, lambda row: _render_discussion(merge_request, *row))


def _get_thread(call):
    merge_request, thread = get_merge_request(call), call.arguments["thread"]
    if thread not in merge_request.discussions:
        assert call.request.method != "PUT", "GitLab answers with HTTP 500"
        raise HttpError(404, "404 Discussion Not Found")
    return merge_request, thread, merge_request.discussions[thread]


@route("GET", f"{MERGE_REQUEST}/discussions/:thread")
def get_discussion(call):
    return _render_discussion(*_get_thread(call))


@route("PUT", f"{MERGE_REQUEST}/discussions/:thread")
def resolve_discussion(call):
    merge_request, thread, notes = _get_thread(call)
    call.require_access(GUEST if call.username == merge_request.issuable.author else DEVELOPER)
    for note in notes:
        note.updated_at = call.instance.get_time()
        note.extra |= {"resolved": call.params["resolved"], "resolved_at": format_time(note.updated_at)}
        note.extra["resolved_by"] = render_user(call.instance, call.username)
    return _render_discussion(merge_request, thread, notes)


@route("POST", f"{MERGE_REQUEST}/discussions/:thread/notes")
def reply_to_discussion(call):
    merge_request, thread, _ = _get_thread(call)
    return render_note(merge_request.issuable, merge_request.add_reply(thread, call.username, call.params["body"]))


def create_draft(merge_request, username, text, position=None):
    has_line = position and merge_request.is_in_diff(position)
    draft = {
        "id": merge_request.instance.create_id("draft"),
        "author_id": merge_request.instance.get_user(username).id,
        "merge_request_id": merge_request.issuable.id,
        "resolve_discussion": False,
        "discussion_id": None,
        "note": text,
        "commit_id": None,
        "line_code": f"{'0' * 40}_1_1" if has_line else None,
        "position": dict.fromkeys(_POSITION_KEYS.split()) | {"position_type": "text"} | (position or {}),
    }
    merge_request.draft_notes.append(draft)
    if merge_request.reviewers.get(username) not in (None, "approved"):
        merge_request.set_reviewer_state(username, "review_started")
    return draft


@route("GET", f"{MERGE_REQUEST}/draft_notes")
def list_drafts(call):
    author_id = call.instance.get_user(call.username).id
    return [draft for draft in get_merge_request(call).draft_notes if draft["author_id"] == author_id]


@route("POST", f"{MERGE_REQUEST}/draft_notes")
def post_draft(call):
    return create_draft(get_merge_request(call), call.username, call.params["note"], call.params.get("position"))


def _get_draft(call):
    if draft := next((each for each in list_drafts(call) if str(each["id"]) == call.arguments["draft_id"]), None):
        return draft
    raise HttpError(404, "404 Not found")


def _publish_draft(call, draft):
    """Quick actions run now. A draft whose position is not in the diff is lost."""
    merge_request = get_merge_request(call)
    merge_request.draft_notes.remove(draft)
    if draft["line_code"]:
        merge_request.start_thread(call.username, draft["note"], draft["position"])
    elif draft["position"]["head_sha"] is None:
        merge_request.issuable.add_note(call.username, draft["note"])


@route("DELETE", f"{MERGE_REQUEST}/draft_notes/:draft_id")
def delete_draft(call):
    get_merge_request(call).draft_notes.remove(_get_draft(call))
    return Response(204)


@route("PUT", f"{MERGE_REQUEST}/draft_notes/:draft_id/publish")
def publish_draft(call):
    _publish_draft(call, _get_draft(call))
    return Response(204)


@route("POST", f"{MERGE_REQUEST}/draft_notes/bulk_publish")
def publish_drafts(call):
    for draft in list_drafts(call):
        _publish_draft(call, draft)
    if "reviewer_state" in call.params and get_forge(call.project).version >= (19, 2):
        get_merge_request(call).set_reviewer_state(call.username, call.params["reviewer_state"])
    return Response(204)


@route("GET", f"{MERGE_REQUEST}/approvals")
def get_approvals(call):
    merge_request = get_merge_request(call)
    rows = [
        {"user": render_user(call.instance, username)}
        | ({"approved_at": format_time(time)} if merge_request.forge.version > (18, 2) else {})
        for username, time in merge_request.approvals.items()
    ]
    has_approved = call.username in merge_request.approvals
    return {
        "user_has_approved": has_approved,
        "user_can_approve": not has_approved,
        "approved": bool(rows),
        "approved_by": rows,
    }


@route("POST", f"{MERGE_REQUEST}/approve")
def approve(call):
    merge_request = get_merge_request(call)
    if call.params["sha"] != merge_request.head:
        raise HttpError(409, f"SHA does not match HEAD of source branch: {merge_request.head}")
    if call.username in merge_request.approvals or call.project.get_access_level(call.username) < DEVELOPER:
        raise HttpError(401, "401 Unauthorized")
    merge_request.approve(call.username)
    return get_approvals(call)


@route("POST", f"{MERGE_REQUEST}/unapprove")
def unapprove(call):
    if call.username not in (merge_request := get_merge_request(call)).approvals:
        raise HttpError(404, "404 Not found")
    merge_request.unapprove(call.username)
    return get_approvals(call)


@route("GET", f"{MERGE_REQUEST}/reviewers")
def list_reviewers(call):
    def render_reviewer(row):
        return {
            "user": render_user(call.instance, row[0]),
            "state": row[1],
            "created_at": format_time(call.issuable.created_at),
        }

    return call.paginate(list(get_merge_request(call).reviewers.items()), render_reviewer)


@route("GET", f"{MERGE_REQUEST}/versions")
def list_versions(call):
    def render_version(version):
        return (
            {"id": version.id, "created_at": format_time(version.created_at), "merge_request_id": call.issuable.id}
            | {"head_commit_sha": version.head, "base_commit_sha": version.base, "start_commit_sha": version.start}
            | {"state": "collected", "real_size": "1", "patch_id_sha": version.head[::-1]}
        )

    return call.paginate(get_merge_request(call).versions[::-1], render_version)


def _request_review_again(call, input):
    merge_request = get_forge(call.instance.find_project(input["projectPath"])).merge_requests[int(input["iid"])]
    username = call.instance.find_user(int(input["userId"].rpartition("/")[2])).username
    if username not in merge_request.reviewers:
        return {"errors": ["Reviewer not found"]}
    merge_request.request_review_again(call.username, username)
    return {"errors": []}


ROOT_FIELDS["mergeRequestReviewerRereview"] = _request_review_again
SCHEMA_PARTS.append(
    """
    scalar UserID
    input MergeRequestReviewerRereviewInput { projectPath: ID! iid: String! userId: UserID! }
    type MergeRequestReviewerRereviewPayload { errors: [String!]! }
    extend type Mutation {
      mergeRequestReviewerRereview(input: MergeRequestReviewerRereviewInput!): MergeRequestReviewerRereviewPayload
    }
    """
)
