"""Resolves the team, projects and account that the fleet uses."""

from dataclasses import dataclass
from typing import Any

import anyio

from adapters.trackers.linear.api import Api
from adapters.trackers.linear.options import Options
from adapters.trackers.linear.payloads import Issue, Page, Payload, Reference, Viewer
from runtime.api import Connection, SettingsError, normalize_name

ENDPOINT = "https://api.linear.app/graphql"
Filter = dict[str, Any]

_SCOPE = """query Scope($team: String!, $slugs: [String!]!, $label: String!) {
  viewer { id displayName app isAssignable isMentionable supportsAgentSessions }
  teams(first: 5, filter: {or: [{key: {eqIgnoreCase: $team}}, {name: {eqIgnoreCase: $team}}]}) { nodes { id key } }
  projects(first: 100, filter: {slugId: {in: $slugs}}) { nodes { id slugId teams(first: 20) { nodes { id } } } }
  projectLabels(first: 20, filter: {name: {eqIgnoreCase: $label}}) { nodes { id } }
}"""
_PROJECT = "query Project($filter: ProjectFilter!) { found: projects(first: 1, filter: $filter) { nodes { id } } }"


class _Team(Payload):
    id: str
    key: str


class _Project(Payload):
    id: str
    slug_id: str
    teams: Page[Reference]


class _ScopeResult(Payload):
    viewer: Viewer
    teams: Page[_Team]
    projects: Page[_Project]
    project_labels: Page[Reference]


@dataclass(frozen=True)
class Scope:
    viewer: Viewer
    team: str
    projects: dict[str, str]
    """From slug to id, in the order of the fleet file."""
    project_labels: list[str]

    @property
    def team_filter(self) -> Filter:
        return {"team": {"id": {"eq": self.team}}}

    def build_filter(self, tracking_ids: list[str]) -> Filter:
        """Return the filter for the issues in scope. Tracking issues are included whatever their project."""
        clauses: list[Filter] = [{"project": {"id": {"in": list(self.projects.values())}}}] if self.projects else []
        if self.project_labels:
            clauses.append({"project": build_label_filter(self.project_labels)})
        if clauses and tracking_ids:
            clauses.append(build_label_filter(tracking_ids))
        return {"and": [self.team_filter, {"or": clauses}]} if clauses else self.team_filter

    def contains(self, issue: Issue, tracking_ids: list[str]) -> bool:
        """Evaluate `build_filter` locally. Trashed issues, and issues that were archived while open, are excluded."""
        if issue.team.id != self.team or issue.trashed or (issue.archived_at and not issue.state.is_closed):
            return False
        if not (self.projects or self.project_labels) or set(tracking_ids) & set(issue.label_ids):
            return True
        project = issue.project
        return bool(project and (project.slug_id in self.projects or {*project.label_ids} & {*self.project_labels}))


def build_label_filter(ids: list[str]) -> Filter:
    return {"labels": {"some": {"id": {"in": ids}}}}


class ScopedApi(Api):
    def __init__(self, connection: Connection[Options]) -> None:
        super().__init__(connection)
        self._scope: Scope | None = None
        self._scope_lock = anyio.Lock()

    async def get_scope(self) -> Scope:
        if self._scope is None:
            async with self._scope_lock:
                self._scope = self._scope or await self._resolve_scope()
        return self._scope

    async def whoami(self) -> str:
        return (await self.get_scope()).viewer.display_name

    async def get_board_uid(self) -> str:
        return (await self._resolve_scope()).team

    async def fetch_home_project_id(self) -> str | None:
        """Return the project in which a new work item is in scope, or None if there is none."""
        scope = await self.get_scope()
        if scope.projects or not scope.project_labels:
            return next(iter(scope.projects.values()), None)
        team_filter = {"accessibleTeams": {"some": {"id": {"eq": scope.team}}}}
        project_filter = build_label_filter(scope.project_labels) | team_filter
        result = await self.request_one(_PROJECT, {"filter": project_filter}, Page[Reference])
        return result.nodes[0].id if result.nodes else None

    def make_settings_error(self, key: str, message: str) -> SettingsError:
        return SettingsError(f"trackers.{self.connection.name}.{key} {message}")

    async def _resolve_scope(self) -> Scope:
        options, make_error = self.connection.options, self.make_settings_error
        name, label = options.team.strip(), options.project_label.strip()
        result = await self.send(_SCOPE, {"team": name, "slugs": options.slugs, "label": label}, _ScopeResult)
        missing = f"does not exist or is hidden from {result.viewer.display_name}."
        key_matches = [team for team in result.teams.nodes if normalize_name(team.key) == normalize_name(name)]
        if len(teams := key_matches or result.teams.nodes) != 1:
            remedy = "Give the app access to it" if result.viewer.app else "Give the account and the key access to it"
            cause = "matches several teams: use a key." if teams else f"{missing} {remedy} in Linear's settings."
            raise make_error("team", f"names {name}, which {cause}")
        projects = {project.slug_id: project for project in result.projects.nodes}
        for slug in options.slugs:
            if slug not in projects:
                raise make_error("projects", f"names the slug {slug}, which {missing}")
            if len(project_teams := projects[slug].teams.nodes) < 20 and Reference(teams[0].id) not in project_teams:
                raise make_error("projects", f"names the slug {slug}, which is not a project of {teams[0].key}.")
        label_ids = [node.id for node in result.project_labels.nodes] if label else []
        if label and not label_ids:
            raise make_error("project_label", f"names {label!r}, which is not a project label.")
        return Scope(result.viewer, teams[0].id, {slug: projects[slug].id for slug in options.slugs}, label_ids)
