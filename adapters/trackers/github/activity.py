"""Finds when each of many repositories last changed, with one GraphQL request for every 100.

REST lists issues across repositories only for a classic token, and the search index lags. This query works with every
credential, and names each repository that it covers.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import batched
from math import ceil, inf

import anyio
from msgspec import Struct

from adapters.forge.payloads import Repository
from adapters.trackers.github.graphql import GraphqlApi

MAX_NODES = 100
REPOSITORIES_PER_POINT = 50
"""A query costs one point for every 100 connections, and each repository has two."""
HOURLY_BUDGET = 2500
"""Half of the points, or requests, that GitHub allows in an hour."""
BURST_SECONDS = 300

_QUERY = """query($ids: [ID!]!, $issueStates: [IssueState!], $pullStates: [PullRequestState!]) {
  nodes(ids: $ids) { ... on Repository {
    nameWithOwner isPrivate isArchived
    issues(first: 1, states: $issueStates, orderBy: {field: UPDATED_AT, direction: DESC}) { nodes { updatedAt } }
    pullRequests(first: 1, states: $pullStates, orderBy: {field: UPDATED_AT, direction: DESC}) { nodes { updatedAt } }
  } }
}"""
_OPEN_STATES = {"issueStates": ["OPEN"], "pullStates": ["OPEN"]}
_ALL_STATES = {"issueStates": ["OPEN", "CLOSED"], "pullStates": ["OPEN", "CLOSED", "MERGED"]}


class _Node(Struct, rename="camel"):
    updated_at: datetime


class _Connection(Struct):
    nodes: list[_Node | None] | None

    def list_times(self) -> list[float]:
        nodes: Sequence[_Node | None] = [None] if self.nodes is None else self.nodes
        return [node.updated_at.timestamp() if node else inf for node in nodes]


class RepositoryActivity(Struct, rename="camel"):
    name_with_owner: str
    is_private: bool
    is_archived: bool
    issues: _Connection
    pull_requests: _Connection

    @property
    def updated_at(self) -> float:
        """The time of the last update of an issue or pull request: `-inf` with none, and `inf` if it is unreadable."""
        return max((*self.issues.list_times(), *self.pull_requests.list_times()), default=-inf)

    def matches(self, repository: Repository) -> bool:
        known = repository.full_name, repository.private, repository.archived
        return (self.name_with_owner, self.is_private, self.is_archived) == known


class _Nodes(Struct):
    nodes: list[RepositoryActivity | None]


class Budget:
    """A token bucket that refills at `HOURLY_BUDGET`, and may be overdrawn by one charge."""

    def __init__(self) -> None:
        self._empty_at = -inf

    def get_delay(self) -> float:
        """Return the seconds until it is no longer overdrawn."""
        return max(0, self._empty_at - anyio.current_time())

    def charge(self, cost: int) -> None:
        self._empty_at = max(self._empty_at, anyio.current_time() - BURST_SECONDS) + cost * 3600 / HOURLY_BUDGET


class ActivityReader:
    def __init__(self, client: GraphqlApi) -> None:
        self._client = client
        self._budget = Budget()

    async def read_activity(
        self, repositories: Sequence[Repository], *, only_open: bool
    ) -> list[RepositoryActivity | None]:
        """Return a value for each of `repositories`, which is None if the query cannot read it. Wait for the budget."""
        if delay := self._budget.get_delay():
            await anyio.sleep(delay)
        result: list[RepositoryActivity | None] = []
        for batch in batched(repositories, MAX_NODES, strict=False):
            variables: dict[str, object] = {
                "ids": [each.node_id for each in batch],
                **(_OPEN_STATES if only_open else _ALL_STATES),
            }
            result += (await self._client.query_partially(_QUERY, variables, _Nodes)).nodes
            self._budget.charge(ceil(len(batch) / REPOSITORIES_PER_POINT))
        return result
