"""Connects a fleet to its trackers and repositories. A wrong setting stops it; an outage delays only some agents."""

import anyio
import structlog
from msgspec.structs import replace

from runtime.agent.push_access import describe_remedy, needs_push_access
from runtime.agent.services import Services
from runtime.domain.errors import (
    PushForbidden,
    RateLimited,
    RemoteUnavailable,
    RepoUnreachable,
    SettingsError,
    TrackerError,
    Unavailable,
    WorkspaceError,
    is_outage,
)
from runtime.domain.model.repositories import COORDINATION_ID
from runtime.domain.model.settings import AgentSettings, RepoSettings, Settings
from runtime.tracker.board import Board
from runtime.tracker.connect import connect_board, record_outage
from runtime.tracker.repo_resolver import resolve_repo, select_repository_id

STEP_TIMEOUT = 30
"""Seconds that start-up waits at each step: connecting to trackers, checking repositories, and the first poll."""
log = structlog.get_logger()


async def connect_trackers(services: Services) -> None:
    """Raises `SettingsError` in an exception group. A board that stays offline is connected later by its poller."""
    async with anyio.create_task_group() as tasks:
        for board in services.boards:
            tasks.start_soon(_connect_tracker, services, board)


async def _connect_tracker(services: Services, board: Board) -> None:
    has_poller = not (services.mode.terminal or services.mode.offline)
    try:
        with anyio.move_on_after(STEP_TIMEOUT if has_poller else None):
            await connect_board(board, services.boards.get_dependencies)
            return
        raise Unavailable(f"Its start-up checks did not finish within {STEP_TIMEOUT} s.")
    except TrackerError as error:
        if not is_outage(error):
            raise SettingsError(f"trackers.{board.name}: {error}") from None
        if not has_poller:
            raise Unavailable(f"Nothing was done, as the tracker {board.name} cannot be read: {error}") from None
        record_outage(board, error)
        board.retry_delay = error.retry_after if isinstance(error, RateLimited) else 0
        await board.mirror_writer.load_indexes()


async def check_repos(services: Services) -> None:
    """Raises `SettingsError`, in an exception group. One that does not answer stays in `fleet.unchecked_repos`."""
    services.unchecked_repos.update(agent.repo for agent in services.settings.agents.values() if agent.repo)
    async with anyio.create_task_group() as tasks:
        for name in sorted(services.unchecked_repos):
            tasks.start_soon(check_repo, services, name, STEP_TIMEOUT)


async def check_repo(services: Services, name: str, timeout: float | None = None) -> None:
    """Remove `name` from `fleet.unchecked_repos` if it can be read. Raises `SettingsError` unless that is an outage."""
    if agent := next((agent for agent in services.settings.agents.values() if agent.repo == name), None):
        if (forge := services.boards.get_forge(agent.prefix)) and not forge.is_connected:
            return
        workspaces = services.executors[agent.executor].workspaces
        try:
            with anyio.fail_after(timeout):
                if repo := select_checked_repo(services.settings, services.settings.repos[name], forge):
                    await workspaces.check(repo, services.get_git_authorizer(agent.prefix))
                    await _check_pushing(services, name, repo, forge)
        except (TimeoutError, RepoUnreachable, RemoteUnavailable) as error:
            cause = str(error) or f"repos.{name}.url did not answer within {timeout} s."
            if services.mode.terminal:
                raise RemoteUnavailable(f"Nothing was done, as {cause}") from None
            return record_repo_problem(services, name, cause)
        except TrackerError as error:
            raise SettingsError(f"repos.{name}.forge: {error}") from None
    services.unchecked_repos.discard(name)
    if services.problems.pop(f"repo {name}", None):
        log.info(f"The repository {name} answers again.")


async def _check_pushing(services: Services, name: str, repo: RepoSettings, forge: Board | None) -> None:
    """`repo` is selected for the table `name`. An organisation's other repositories are checked on first use."""
    settings = services.settings
    is_sample = bool(forge and forge.repositories.is_organisation and not settings.repos[name].url)
    agents = [agent for agent in settings.agents.values() if agent.repo == name and needs_push_access(agent, repo)]
    for agent in {agent.api_key: agent for agent in agents}.values():
        try:
            workspaces = services.executors[agent.executor].workspaces
            await services.ensure_push_access(agent, repo, workspaces, is_sample=is_sample)
        except WorkspaceError as error:  # the test itself failed, such as on a full disk
            raise RemoteUnavailable(f"the permission to push could not be tested: {error}") from None
        except PushForbidden as error:
            cause = str(error).rstrip(".")
            raise SettingsError(
                f"repos.{repo.name} cannot take work ({cause}). {describe_remedy(repo, agent)}"
            ) from None


def select_checked_repo(settings: Settings, table: RepoSettings, forge: Board | None) -> RepoSettings | None:
    """Return the one repository that is read to check `table`, or None if the tracker skips that one.

    A table for a whole organisation is checked on the coordination repository, which need not have its `base`.
    """
    if forge is None:
        return table
    repository_id = select_repository_id(table, forge, None) if table.url else COORDINATION_ID
    if repository_id is None:
        return table
    if forge.repositories.get_skip_reason(repository_id):
        return None
    if not table.url and forge.repositories.is_organisation:
        repository = forge.repositories.get_repository(repository_id)
        return replace(table, url=repository.url, base="") if repository else None
    return resolve_repo(settings, table, forge, repository_id)


def record_repo_problem(services: Services, name: str, cause: str) -> None:
    if f"repo {name}" not in services.problems:
        log.warning(f"The repository {name} cannot be read; its agents wait. {cause}")
    services.problems[f"repo {name}"] = cause


def list_missing_dependencies(services: Services, agent: AgentSettings | None = None) -> list[str]:
    """Name the trackers and repositories that `agent`, or else the fleet, needs and has not read since it started."""
    boards, repos = list(services.boards), sorted(services.unchecked_repos)
    if agent:
        needed = (
            services.boards[agent.tracker],
            services.boards.get_coordination_board(agent.tracker),
            services.boards.get_forge(agent.prefix),
        )
        boards, repos = [board for board in boards if board in needed], [name for name in repos if name == agent.repo]
    trackers = [f"the tracker {board.name}" for board in boards if not board.is_synced]
    return trackers + [f"the repository {name}" for name in repos]
