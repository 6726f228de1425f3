"""The doctor's check that each agent's credential can push, and open and merge pull requests. It writes nothing."""

from contextlib import AsyncExitStack
from dataclasses import replace

from runtime import plugins
from runtime.agent.push_access import check_push_access, describe_remedy, needs_push_access
from runtime.cli.setup.findings import Report
from runtime.cli.setup.read_probe import CHECK_TIMEOUT
from runtime.domain.model.settings import AgentSettings, RepoSettings, Settings
from runtime.domain.ports.forge import Forge, MergeAccess, select_repository
from runtime.domain.ports.tracker import Client
from runtime.execution.workspace import Workspaces
from runtime.tracker.connect import build_connection, open_checked_client
from runtime.tracker.pool import open_pool


async def check_pushing(
    settings: Settings, repo: RepoSettings, forge: Client | None, workspaces: Workspaces, report: Report
) -> None:
    """`repo` is a table of `settings`, with the `url` of one repository. `forge` has the fleet's credential."""
    is_sample = not settings.repos[repo.name].url
    for token, agent in _select_agents(settings, repo).items():
        subject = f"push {repo.name}" + (f" as {agent.prefix}" if token else "")
        with report.catch_failure(subject, describe_remedy(repo, agent), CHECK_TIMEOUT):
            async with AsyncExitStack() as stack:
                client = forge
                if token:
                    tracker = settings.trackers[repo.forge]
                    pool = await stack.enter_async_context(open_pool(plugins.load_kind("trackers", tracker.kind)))
                    connection = replace(build_connection(settings, tracker), api_key=token, is_polled=False)
                    client = await open_checked_client(pool, connection, agent.prefix)
                await check_push_access(workspaces, repo, client, is_sample=is_sample)
                await _check_merging(repo, client, subject.replace("push", "merge", 1), report)
            report.add_ok(subject, f"The credential may push{' and open pull requests' if repo.forge else ''}.")


async def _check_merging(repo: RepoSettings, client: Client | None, subject: str, report: Report) -> None:
    """Only a failure is reported, because a forge may have rules that the credential cannot read."""
    member = select_repository(client, repo.repository_id)
    if repo.merge == "approved" and isinstance(member, Forge) and isinstance(member, MergeAccess):
        with report.catch_failure(subject, f'Allow the merge, or set repos.{repo.name}.merge = "manual".'):
            await member.check_merge_access(repo.base or await member.default_branch())


def _select_agents(settings: Settings, repo: RepoSettings) -> dict[str, AgentSettings]:
    """Return one agent for each token that pushes to `repo`. The fleet's own token is the empty string."""
    agents = {}
    for agent in settings.agents.values():
        table = settings.repos.get(agent.repo)
        uses_repo = table and (table.name == repo.name or (not table.url and table.forge == repo.forge))
        if uses_repo and needs_push_access(agent, repo):
            agents[agent.api_key if agent.tracker == repo.forge else ""] = agent
    return agents
