"""Linear's endpoint. It executes the published schema, so every request and reply is checked against it."""

import os
import re
import uuid
from functools import cache
from math import ceil, inf
from pathlib import Path

import graphql

from tests.support import components
from tests.support.fakes.linear.agents import Sessions, Storage
from tests.support.fakes.linear.queries import make_error
from tests.support.fakes.linear.workspace import normalize_markdown
from tests.support.fakes.server import Response

MAX_COMPLEXITY = 10_000
HOUR = 3600
LISTS = ("Issue", "Comment", "User", "Team", "Project", "ProjectLabel", "IssueLabel", "WorkflowState")


@cache
def load_schema():
    file = Path(os.environ.get("BOARDMATE_TEST_SPECS", ""), "linear.graphql")
    if not file.is_file():
        components.report_missing("linear.graphql (set BOARDMATE_TEST_SPECS to its directory)")
    return graphql.build_schema(file.read_text(), assume_valid=True, assume_valid_sdl=True, no_location=True)


@cache
def parse_and_validate(source):
    try:
        document = graphql.parse(source)
    except graphql.GraphQLError as error:
        return None, [error]
    return document, graphql.validate(load_schema(), document)


def describe_request(request):
    if request.path != "/graphql":
        return request.path, False
    kind, name = re.match(r"\s*(query|mutation|) ?(\w*)", (request.data or {}).get("query", "")).groups()
    return name or "anonymous", kind == "mutation"


def compute_complexity(selections, variables, fragments):
    """A property costs 0.1 and an object 1. A connection's nodes are multiplied by the requested page size."""
    total = 0
    for node in selections:
        if isinstance(node, graphql.FragmentSpreadNode):
            node = fragments[node.name.value]
        inner = node.selection_set.selections if node.selection_set else ()
        if not isinstance(node, graphql.FieldNode):
            total += compute_complexity(inner, variables, fragments)
            continue
        arguments = {a.name.value: graphql.value_from_ast_untyped(a.value, variables) for a in node.arguments or ()}
        total += 1 if inner else 0.1
        for child in inner:
            paged = isinstance(child, graphql.FieldNode) and child.name.value in ("nodes", "edges")
            total += compute_complexity([child], variables, fragments) * (
                (arguments.get("first") or 50) if paged else 1
            )
    return total


class Bucket:
    def __init__(self, limit, clock):
        self.limit, self.remaining, self.clock, self.refilled_at = limit, limit, clock, clock()

    def refill(self):
        now = self.clock()
        self.remaining, self.refilled_at = (
            min(self.limit, self.remaining + (now - self.refilled_at) * self.limit / HOUR),
            now,
        )

    def render_headers(self, name):
        full_at = self.refilled_at + (self.limit - self.remaining) * HOUR / self.limit
        values = {"limit": self.limit, "remaining": int(self.remaining), "reset": int(full_at * 1000)}
        return {f"x-ratelimit-{name}-{key}": value for key, value in values.items()}


class Service:
    def __init__(self, workspace):
        load_schema()
        self.workspace = workspace
        self.keys = {}
        self.read_only_users = set()
        self.budgets = {}
        self.costs = []
        self.violations = []
        self.app = None
        self.storage = Storage(self)

    def authenticate(self, request):
        user, expires_at = self.keys.get(request.headers.get("authorization"), (None, 0))
        return user if self.workspace.clock() < expires_at else None

    def create_key(self, user, prefix="lin_api_", lifetime=inf):
        key = f"{prefix}{uuid.uuid4().hex}"
        self.keys[f"Bearer {key}" if prefix == "lin_oauth_" else key] = user, self.workspace.clock() + lifetime
        clock = self.workspace.clock
        self.budgets[user["id"]] = {"requests": Bucket(2500, clock), "complexity": Bucket(3_000_000, clock)}
        return key

    def __call__(self, request):
        if request.headers.get("host") == "uploads.linear.app":
            return self.storage.serve_file(request)
        if (request.method, request.path) == ("POST", "/oauth/token") and self.app:
            return self.app.grant_token(request)
        if (request.method, request.path) != ("POST", "/graphql"):
            return Response(404, b"Not Found")
        user = self.authenticate(request)
        if user is None:
            return _make_error_response(
                401, make_error("Authentication required", None, "AUTHENTICATION_ERROR", "authentication error")
            )
        document, errors = parse_and_validate(request.data["query"])
        if errors:
            self.violations += map(str, errors)
            return _make_error_response(
                400, make_error(errors[0].message, None, "GRAPHQL_VALIDATION_FAILED", "graphql error")
            )
        variables, operation = request.data.get("variables") or {}, graphql.get_operation_ast(document)
        fragments = {d.name.value: d for d in document.definitions if isinstance(d, graphql.FragmentDefinitionNode)}
        cost = ceil(compute_complexity(operation.selection_set.selections, variables, fragments))
        if cost > MAX_COMPLEXITY:
            return _make_error_response(
                400, make_error("Query too complex", f"Complexity: {cost}. Maximum: {MAX_COMPLEXITY}.")
            )
        budgets, charges = self.budgets[user["id"]], {"requests": 1, "complexity": cost}
        for bucket in budgets.values():
            bucket.refill()
        if any(bucket.remaining < charges[name] for name, bucket in budgets.items()):
            response = _make_error_response(400, make_error("Rate limit exceeded", None, "RATELIMITED", "ratelimited"))
        else:
            for name, bucket in budgets.items():
                bucket.remaining -= charges[name]
            self.costs.append(cost)
            response = self._execute(user, document, operation, variables)
        for name, bucket in budgets.items():
            response.headers |= bucket.render_headers(name)
        return response

    def _execute(self, user, document, operation, variables):
        is_mutation = operation.operation is graphql.OperationType.MUTATION
        if is_mutation and user["id"] in self.read_only_users:
            return _make_error_response(
                400, make_error("Invalid scope: `write` required", None, "FORBIDDEN", "forbidden")
            )
        root = Mutations(self.workspace, user) if is_mutation else self._build_query_root(user)
        result = graphql.execute_sync(load_schema(), document, root, variable_values=variables)
        self.violations += [str(error) for error in result.errors or () if not error.extensions]
        return Response(200, result.formatted)

    def _build_query_root(self, user):
        workspace = self.workspace
        root = {f"{kind[0].lower()}{kind[1:]}s": workspace.make_connection(kind) for kind in LISTS}
        for kind in ("Issue", "Comment", "Project", "Team"):
            root[kind.lower()] = lambda _, id, kind=kind: workspace.get(kind, id)
        root["agentSessions"] = workspace.make_connection("AgentSession")
        return {**root, "agentActivities": workspace.make_connection("AgentActivity"), "viewer": user}


def _make_error_response(status, error):
    return Response(status, {"errors": [error.formatted]})


class Mutations:
    def __init__(self, workspace, user):
        self.workspace, self.user = workspace, user

    def agentSessionCreateOnIssue(self, _, input):
        issue = self.workspace.get("Issue", input["issueId"])
        return {"success": True, "agentSession": Sessions(self.workspace).open_session(self.user, issue)}

    def agentSessionUpdate(self, _, id, input):
        Sessions(self.workspace).update_session(id, input)
        return {"success": True}

    def agentActivityCreate(self, _, input):
        return {"success": True, "agentActivity": Sessions(self.workspace).add_activity(self.user, **input)}

    def issueCreate(self, _, input):
        return {"success": True, "issue": self.workspace.create_issue(self.user, **input)}

    def issueUpdate(self, _, id, input):
        issue = self.workspace.get("Issue", id)
        return {"success": True, "issue": self.workspace.update_issue(self.user, issue, **input)}

    def issueAddLabel(self, _, id, labelId):
        return self.issueUpdate(_, id, {"addedLabelIds": [labelId]})

    def issueRemoveLabel(self, _, id, labelId):
        return self.issueUpdate(_, id, {"removedLabelIds": [labelId]})

    def commentCreate(self, _, input):
        return {"success": True, "comment": self.workspace.add_comment(self.user, **input)}

    def commentUpdate(self, _, id, input):
        comment = self.workspace.get_own_comment(self.user, id)
        comment |= {"body": normalize_markdown(input["body"]), "updatedAt": self.workspace.now()}
        return {"success": True, "comment": comment}

    def commentDelete(self, _, id):
        del self.workspace.tables["Comment"][self.workspace.get_own_comment(self.user, id)["id"]]
        return {"success": True}

    def issueLabelCreate(self, _, input):
        return {
            "success": True,
            "issueLabel": self.workspace.add_label(input["name"], self.workspace.get("Team", input["teamId"])),
        }

    def issueRelationCreate(self, _, input):
        return {"success": True, "issueRelation": self.workspace.add_relation(**input)}
