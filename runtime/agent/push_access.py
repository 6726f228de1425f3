"""Verifies that a credential can push to a repository and open pull requests there, before a run is paid for."""

from runtime.domain.errors import PushForbidden, Rejected, RemoteUnavailable, TrackerError, Unauthorized
from runtime.domain.model.settings import AgentSettings, RepoSettings
from runtime.domain.ports.forge import Forge, PullAccess, select_repository
from runtime.domain.ports.workspace import PushAccess, WorkspaceSource


def needs_push_access(agent: AgentSettings, repo: RepoSettings) -> bool:
    """A scheduled agent claims no items, so it pushes nothing."""
    return repo.require_push and not agent.schedule


async def check_push_access(
    workspaces: WorkspaceSource, repo: RepoSettings, client: object, *, is_sample: bool = False
) -> None:
    """Raise `PushForbidden` if the credential of the forge's `client` is refused, or `RemoteUnavailable` in an outage.

    With `is_sample`, `repo` stands for all repositories of its forge, so it need not accept pull requests itself.
    """
    if isinstance(workspaces, PushAccess):
        await workspaces.check_push_access(repo, client.git_authorization if isinstance(client, Forge) else None)
    if isinstance(client := select_repository(client, repo.repository_id), PullAccess):
        try:
            await client.check_pull_access()
        except (Unauthorized, Rejected) as error:
            if isinstance(error, Unauthorized) or not is_sample:
                raise PushForbidden(f"no pull request can be opened: {error}") from None
        except TrackerError as error:
            raise RemoteUnavailable(str(error)) from None


def describe_remedy(repo: RepoSettings, agent: AgentSettings) -> str:
    if repo.forge:
        has_own_token = agent.api_key and agent.tracker == repo.forge
        key = f"agents.{agent.prefix}.api_key" if has_own_token else f"trackers.{repo.forge}.api_key"
        grant = f"Let {key} push and open pull requests"
    else:
        grant = "Let your own git credential push there"
    return f"{grant}, or set repos.{repo.name}.require_push = false if its agents only read."
