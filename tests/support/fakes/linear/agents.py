"""Linear's OAuth apps, agent sessions and file storage."""

import uuid

from tests.support.fakes.linear.queries import make_error
from tests.support.fakes.server import Response

TOKEN_LIFETIME = 30 * 86400 - 1
CLIENT_ID, CLIENT_SECRET = "5d1c0ffee" * 3, "0123456789abcdef" * 2
STATUSES = {"elicitation": "awaitingInput", "response": "complete", "error": "error", "prompt": "pending"}
PLAN_STATUSES = ("pending", "inProgress", "completed", "canceled")


class OAuthApp:
    """The token endpoint, for one app with the client credentials grant."""

    def __init__(self, service, user):
        self.service, self.user = service, user
        self.is_enabled = True
        self.withheld_scopes = set()
        self.tokens = []

    def grant_token(self, request):
        form = request.data if request.media_type == "application/x-www-form-urlencoded" else {}
        if (form.get("client_id"), form.get("client_secret")) != (CLIENT_ID, CLIENT_SECRET):
            return Response(400, {"error": "invalid_client", "error_description": "Invalid client: client is invalid"})
        if form["grant_type"] != "client_credentials" or not self.is_enabled:
            description = "Client does not support the client_credentials grant type"
            return Response(400, {"error": "Error", "error_description": description})
        scopes = set(form["scope"].split(",")) - self.withheld_scopes
        self.user |= {"isAssignable": "app:assignable" in scopes, "isMentionable": "app:mentionable" in scopes}
        self.tokens.append(token := self.service.create_key(self.user, "lin_oauth_", TOKEN_LIFETIME))
        grant = {"access_token": token, "token_type": "Bearer", "expires_in": TOKEN_LIFETIME}
        return Response(200, grant | {"scope": " ".join(sorted(scopes))})

    def revoke_tokens(self):
        for token in self.tokens:
            self.service.keys.pop(f"Bearer {token}", None)


class Sessions:
    def __init__(self, workspace):
        self.workspace = workspace

    def open_session(self, app, issue, creator=None, root=None):
        if not app["supportsAgentSessions"]:
            raise make_error("Agent sessions are not enabled for this application.")
        body = f"This thread is for an agent session with {app['displayName']}."
        root = root or self.workspace.add_comment(None, issueId=issue["id"], body=body)
        fields = {"appUser": app, "issue": issue, "issueId": issue["id"], "creator": creator, "comment": root}
        root["agentSession"] = self.workspace.add_row("AgentSession", status="pending", **fields)
        return root["agentSession"]

    def add_activity(self, user, id=None, *, agentSessionId, content, has_comment=True, **fields):
        """A prompt, an elicitation, a response and an error also become comments in the session's thread."""
        session, kind = self.workspace.get("AgentSession", agentSessionId), content["type"]
        if kind != "prompt" and session["appUser"] is not user:
            raise make_error("Forbidden", "The session is another app's.", "FORBIDDEN", "forbidden")
        _validate_activity(content, fields)
        content = {**content, "__typename": f"AgentActivity{kind.title()}Content"}
        row = {"agentSession": session, "agentSessionId": agentSessionId, "type": kind, "content": content, **fields}
        activity = self.workspace.add_row("AgentActivity", id, user=user, **row)
        if kind in STATUSES and has_comment:
            comment = {"issueId": session["issueId"], "body": content["body"], "parent": session["comment"]}
            activity["sourceComment"] = self.workspace.add_comment(user, **comment)
        session["status"] = STATUSES.get(kind, "active")
        return activity

    def update_session(self, id, fields):
        for step in fields.get("plan", ()):
            assert step.keys() == {"content", "status"} and step["content"] and step["status"] in PLAN_STATUSES
        self.workspace.get("AgentSession", id).update(fields)


def _validate_activity(content, fields):
    kind = content["type"]
    assert content.keys() == ({"type", "action", "parameter"} if kind == "action" else {"type", "body"})
    assert kind in ("thought", "action") or not fields.get("ephemeral")
    if fields.get("signal") == "select":
        options = fields["signalMetadata"]["options"]
        assert kind == "elicitation" and 0 < len(options) <= 100
        assert all(0 < len(text) <= 256 for option in options for text in option.values())


class Storage:
    """`uploads.linear.app`, which takes the API's credentials."""

    def __init__(self, service):
        self.service, self.files, self._workspace_id = service, {}, uuid.uuid4()

    def upload_file(self, content):
        self.files[path := f"/{self._workspace_id}/{uuid.uuid4()}/{uuid.uuid4()}"] = content
        return f"https://uploads.linear.app{path}"

    def serve_file(self, request):
        if self.service.authenticate(request) is None:
            return Response(401, {"error": "unauthorized"})
        content = self.files.get(request.path)
        return content if isinstance(content, Response) else Response(404 if content is None else 200, content)
