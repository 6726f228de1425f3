"""Linear's filters, paging and errors, over entities that are plain dicts."""

import operator
from datetime import UTC, datetime

from graphql import GraphQLError

MAX_PAGE = 250

COMPARATORS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "in": lambda value, expected: value in expected,
    "nin": lambda value, expected: value not in expected,
    "eqIgnoreCase": lambda value, expected: value.lower() == expected.lower(),
    "contains": operator.contains,
    "gte": lambda value, expected: datetime.fromisoformat(value) >= datetime.fromisoformat(expected),
}


def format_timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def make_error(message, user_message=None, code="INPUT_ERROR", kind="invalid input"):
    return GraphQLError(
        message,
        extensions={"type": kind, "code": code, "userError": True, "userPresentableMessage": user_message or message},
    )


def make_not_found_error(kind):
    return make_error(f"Entity not found: {kind}", f"Could not find referenced {kind}.")


def matches(value, expected):
    return all(_matches_condition(value, key, test) for key, test in expected.items())


def _matches_condition(value, key, test):
    if key in ("and", "or"):
        return (all if key == "and" else any)(matches(value, each) for each in test)
    if key == "null":
        return (value is None) == test
    if value is None:
        return False
    if key == "some":
        return any(matches(each, test) for each in value.source())
    return matches(value[key], test) if isinstance(value, dict) else COMPARATORS[key](value, test)


class PagedQuery:
    """A GraphQL connection: newest first, 50 per page, without archived rows, and lagging behind new ones."""

    def __init__(self, workspace, source):
        self.workspace = workspace
        self.source = source

    def __call__(self, _info, first=50, after=None, orderBy="createdAt", includeArchived=False, **keywords):
        if first > MAX_PAGE:
            raise make_error("Argument Validation Error", f"first must not be greater than {MAX_PAGE}.")
        visible_until = format_timestamp(self.workspace.clock() - self.workspace.lag) if self.workspace.lag else "9"
        rows = sorted(self.source(), key=lambda row: (row[orderBy], row["id"]), reverse=True)
        if after is not None:
            ids = [row["id"] for row in rows]
            if after not in ids:
                raise make_not_found_error("Cursor")
            rows = rows[ids.index(after) + 1 :]
        rows = [
            row
            for row in rows
            if (includeArchived or not row["archivedAt"])
            and (keywords.get("includeDisabled") or row.get("active", True))
            and row["createdAt"] <= visible_until
            and matches(row, keywords.get("filter") or {})
        ]
        page = rows[:first]
        return {
            "nodes": page,
            "edges": [{"node": row, "cursor": row["id"]} for row in page],
            "pageInfo": {"hasNextPage": len(rows) > first, "endCursor": page[-1]["id"] if page else None},
        }
