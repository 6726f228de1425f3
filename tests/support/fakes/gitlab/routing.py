"""The registry of the fake's REST routes, and what a route's function receives.

    @route("GET", "projects/:project/merge_requests/:iid/approvals")
    def get_approvals(call):
        return {"approved": ...}  # or a `Response`

A module with routes is listed in `service.ROUTE_MODULES`. Of two routes that match, the one in the later module wins.
"""

import re
from dataclasses import dataclass
from urllib.parse import unquote, urlencode

from tests.support.fakes.gitlab.state import PLANNER
from tests.support.fakes.server import Request, Response

ROUTES = []


class HttpError(Exception):
    def __init__(self, status, message, key="message"):
        self.response = Response(status, {key: message}, checked=False)


def route(method, template):
    """In `template`, `:name` matches one segment. `:collection` matches `issues` or `merge_requests`."""
    pattern = template.replace(":collection", "(?P<collection>issues|merge_requests)")
    pattern = re.compile(re.sub(r":(\w+)", r"(?P<\1>[^/]+)", pattern))

    def register_route(function):
        ROUTES.insert(0, (method, pattern, function))
        return function

    return register_route


def find_route(method, path):
    """Return the route's function and its decoded path parameters, or None."""
    for route_method, pattern, function in ROUTES:
        if route_method == method and (match := pattern.fullmatch(path)):
            return function, {name: unquote(value) for name, value in match.groupdict().items()}
    return None


def can_read_issuable(issuable, username):
    is_involved = username == issuable.author or username in issuable.assignees
    return not issuable.confidential or is_involved or issuable.project.get_access_level(username) >= PLANNER


@dataclass
class Call:
    service: object
    request: Request
    username: str
    arguments: dict[str, str]
    """The path parameters."""

    @property
    def instance(self):
        return self.service.instance

    @property
    def params(self):
        return self.request.query | (self.request.data or {})

    @property
    def collection(self):
        return self.arguments.get("collection") or (
            "merge_requests" if "/merge_requests" in self.request.path else "issues"
        )

    @property
    def project(self):
        project = self.instance.find_project(name := self.arguments["project"])
        if project is None or not project.is_visible_to(self.username):
            raise HttpError(404, "404 Project Not Found")
        if name.lower() not in (project.path.lower(), str(project.id)):
            error = HttpError(405, "Non GET methods are not allowed for moved projects")
            if self.request.method == "GET":
                path = re.sub(r"projects/[^/]+", f"projects/{project.id}", self.request.path)
                location = f"{path}?{urlencode(self.request.query)}".rstrip("?")
                error.response = Response(301, None, {"location": location}, checked=False)
            raise error
        return project

    @property
    def issuable(self):
        """The issue or merge request `:iid`."""
        project, iid = self.project, self.arguments["iid"]
        issuable = getattr(project, self.collection).get(int(iid)) if iid.isdecimal() else None
        is_disabled = project.settings.get(f"{self.collection}_access_level") == "disabled"
        if issuable is None or is_disabled or not can_read_issuable(issuable, self.username):
            raise HttpError(404, "404 Not found")
        return issuable

    def require_access(self, access_level):
        """Refuse a write by an account below `access_level`, or in an archived project."""
        if self.project.settings["archived"] or self.project.get_access_level(self.username) < access_level:
            raise HttpError(403, "403 Forbidden")

    def paginate(self, rows, render, is_visible=lambda row: True):
        """Return one page by offset. As in GitLab, rows that are not visible are dropped after paging."""
        page, size = (
            int(self.params.get("page", 1)),
            min(int(self.params.get("per_page", 20)), self.service.max_page_size),
        )
        has_next = page * size < len(rows)
        headers = {
            "x-page": page,
            "x-per-page": size,
            "x-next-page": page + 1 if has_next else "",
            "x-total": len(rows),
        }
        if has_next:
            query = urlencode(self.request.query | {"page": page + 1})
            headers["link"] = f'<{self.instance.site}{self.request.path}?{query}>; rel="next"'
        return Response(200, [render(row) for row in rows[(page - 1) * size : page * size] if is_visible(row)], headers)
