"""The keys that this kind adds to a tracker's table."""

from typing import Literal

from msgspec import Struct


class Options(Struct, frozen=True, kw_only=True):
    team: str
    """Its key, such as `ENG`, or its name."""
    projects: str | tuple[str, ...] = ()
    """Slugs or addresses."""
    project_label: str = ""
    graphql: Literal["off", "queries", "mutations"] = "queries"
    """What the `linear_graphql` tool may send."""
    client_id: str = ""
    """An OAuth app's id. `api_key` is then its client secret."""
    activities: Literal["all", "status", "off"] = "all"
    """What an app's agent sessions show. `status` omits the agent's thoughts and tool calls."""

    def __post_init__(self) -> None:
        if not self.team.strip():
            raise ValueError("team must be a team's key, such as ENG")
        if not all(self.slugs):
            raise ValueError("projects must hold each project's slug or address")

    @property
    def slugs(self) -> list[str]:
        """The id at the end of each project's slug. The rest of a slug changes with the project's title."""
        written = (self.projects,) if isinstance(self.projects, str) else self.projects
        slugs = (each.split("/project/")[-1].split("/")[0].split("?")[0].split("#")[0] for each in written)
        return [slug.strip().lower().rpartition("-")[2] for slug in slugs]
