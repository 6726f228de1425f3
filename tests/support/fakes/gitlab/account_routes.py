"""The routes of accounts, tokens and members."""

from tests.support.fakes.gitlab.render import format_time, render_current_user, render_user
from tests.support.fakes.gitlab.routing import HttpError, route


@route("GET", "user")
def get_current_user(call):
    return render_current_user(call.instance, call.username)


@route("GET", "users")
def list_users(call):
    names = [name for name in call.instance.users if name.lower() == call.params["username"].lower()]
    return call.paginate(names, lambda name: render_user(call.instance, name))


@route("GET", "personal_access_tokens/self")
def get_token(call):
    if call.service.token_kind != "personal":
        raise HttpError(400, "400 Bad request - This endpoint requires token type to be a personal access token")
    expires_at, created_at = call.service.token_expires_at, format_time(call.instance.project.created_at)
    return {
        "id": 1,
        "name": "fleet",
        "revoked": False,
        "created_at": created_at,
        "description": None,
        "scopes": call.service.scopes,
        "user_id": call.instance.get_user(call.username).id,
        "last_used_at": created_at,
        "active": True,
        "expires_at": expires_at and format_time(expires_at)[:10],
    }


@route("GET", "projects/:project/members/all/:user_id")
def get_member(call):
    project, user = call.project, call.instance.find_user(int(call.arguments["user_id"]))
    if not (access_level := user and project.get_access_level(user.username)):
        raise HttpError(404, "404 Not found")
    fields = {"access_level": access_level, "created_at": format_time(project.created_at), "expires_at": None}
    paid_fields = {"membership_state": "active"} if call.instance.is_paid else {}
    return render_user(call.instance, user.username) | fields | paid_fields
