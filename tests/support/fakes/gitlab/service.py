"""The fake's middleware: the sub-path, tokens and their scopes, and the rate limit."""

from importlib import import_module
from urllib.parse import urlsplit

from tests.support.fakes.gitlab.graphql import execute_graphql
from tests.support.fakes.gitlab.routing import Call, HttpError, find_route
from tests.support.fakes.server import Response

ROUTE_MODULES = (
    "account_routes",
    "issue_routes",
    "project_routes",
    "pull_routes",
    "review_routes",
    "check_routes",
    "work_items",
)
for _name in ROUTE_MODULES:
    import_module(f"{__package__}.{_name}")


def is_graphql(request):
    return request.path.endswith("/api/graphql")


def describe_request(request):
    """Return the name to log for `request`, and whether it is a write."""
    is_write = request.data["query"].startswith("mutation") if is_graphql(request) else request.method != "GET"
    return request.path, is_write


def _build_oauth_error(status, error, description, **fields):
    return Response(status, {"error": error, "error_description": description, **fields}, checked=False)


class Service:
    """An account's token is `token-of-<username>`."""

    def __init__(self, instance):
        self.instance = instance
        self.scopes = ["api"]
        self.token_kind = "personal"
        """Or `oauth`, which cannot read its own details."""
        self.token_expires_at = None
        """A Unix time."""
        self.max_page_size = 100
        self.requests_per_minute = None
        self._request_times = []

    def __call__(self, request):
        prefix = f"{urlsplit(self.instance.site).path}/api/"
        if not request.path.startswith(prefix):
            return Response(404, b"<html>Page not found</html>", checked=False)
        username = request.headers.get("authorization", "").partition("Bearer token-of-")[2]
        headers = self._count_request()
        response = self._refuse_request(request, username, headers) or self._serve_request(request, username, prefix)
        response.headers |= headers
        return response

    def _count_request(self):
        if self.requests_per_minute is None:
            return {}
        now = self.instance.clock()
        self._request_times = [time for time in self._request_times if time // 60 == now // 60] + [now]
        remaining, reset = self.requests_per_minute - len(self._request_times), int(now // 60 + 1) * 60
        headers = {"ratelimit-limit": self.requests_per_minute, "ratelimit-remaining": max(0, remaining)}
        return headers | {"ratelimit-reset": reset} | ({"retry-after": reset - int(now)} if remaining < 0 else {})

    def _refuse_request(self, request, username, headers):
        if "retry-after" in headers:
            return Response(429, b"Retry later\n", checked=False)
        if not username:
            return Response(401, {"message": "401 Unauthorized"}, checked=False)
        if self.token_expires_at and self.instance.clock() >= self.token_expires_at:
            return _build_oauth_error(401, "invalid_token", "Token is expired.")
        sufficient = {"api"} if describe_request(request)[1] else {"api", "read_api"}
        if not sufficient & set(self.scopes) and not request.path.endswith("/personal_access_tokens/self"):
            return _build_oauth_error(403, "insufficient_scope", "More privileges are required.", scope="api")
        return None

    def _serve_request(self, request, username, prefix):
        if is_graphql(request):
            return Response(200, execute_graphql(Call(self, request, username, {})), checked=False)
        found = find_route(request.method, request.path.removeprefix(f"{prefix}v4/"))
        if found is None:
            return Response(404, {"error": "404 Not Found"}, checked=False)
        function, arguments = found
        try:
            result = function(Call(self, request, username, arguments))
        except HttpError as error:
            return error.response
        return result if isinstance(result, Response) else Response(201 if request.method == "POST" else 200, result)
