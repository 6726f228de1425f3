"""`boardmate doctor`: checks everything that a fleet file names, and continues after a failure.

It takes no lock and uses neither the fleet's port nor its state directory, so it can run beside the fleet.
"""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from runtime.agent.prompts import Prompts
from runtime.cli.setup.executor_checks import ReadableRepo, check_executors
from runtime.cli.setup.findings import Report
from runtime.cli.setup.mcp_checks import check_mcp_servers
from runtime.cli.setup.organisation_checks import check_repositories, select_checked_repos
from runtime.cli.setup.push_checks import check_pushing
from runtime.cli.setup.read_probe import CHECK_TIMEOUT
from runtime.cli.setup.tracker_checks import CheckedTracker, check_forge, check_tracker
from runtime.control import access
from runtime.domain.errors import BoardmateError, SettingsError
from runtime.domain.model.repositories import Repository
from runtime.domain.model.settings import RepoSettings, Settings
from runtime.domain.ports.forge import Forge, Organisation, Repositories
from runtime.domain.ports.tracker import Client
from runtime.domain.rules.announcements import get_repo_slug
from runtime.execution.workspace import Workspaces
from runtime.settings.load import load_settings
from runtime.state.memory import Memory
from runtime.telemetry import nudges
from runtime.tracker.connect import list_site_urls
from runtime.tracker.mirror.repositories import restrict_to_site


async def run_checks(path: Path, report: Report, *, nudge: bool = False) -> None:
    settings, has_secrets = _check_fleet_file(path, report)
    if settings is None:
        return
    report.secrets = settings.secrets
    _check_state_directory_and_port(settings, report)
    async with AsyncExitStack() as stack:
        workspaces = Workspaces(Path(stack.enter_context(TemporaryDirectory(prefix="boardmate-"))))
        checked: dict[str, CheckedTracker] = {}
        for name, tracker in settings.trackers.items():
            if has_secrets:
                checked[name] = await check_tracker(settings, tracker, report, stack)
            else:
                report.add_skipped(f"tracker {name}", "It needs the fleet file's credentials.")
        clients = {name: tracker.client for name, tracker in checked.items()}
        readable: dict[str, ReadableRepo] = {}
        for repo in _select_repos(settings, clients, report):
            forge = clients.get(repo.forge)
            table = settings.repos.get(repo.name)
            if await _check_repo(repo, forge, workspaces, report, is_general=bool(table and not table.url)) and table:
                readable[repo.name] = ReadableRepo(repo, forge.git_authorization if isinstance(forge, Forge) else None)
                await check_pushing(settings, repo, forge, workspaces, report)
                if repo.forge:
                    await check_forge(settings, repo, checked[repo.forge], report)
        await check_executors(settings, workspaces, readable, report)
    await check_mcp_servers(settings, report, has_secrets=has_secrets)
    prompts = Prompts()
    for agent in settings.agents.values():
        if agent.prompt:
            with report.catch_failure(f"prompt {agent.prefix}", f"Edit {agent.prompt}."):
                prompts.check(agent)
                report.add_ok(f"prompt {agent.prefix}", f"{agent.prompt.name} can be filled in.")
    await _check_memory(settings, report)
    if has_secrets:
        await _check_nudges(settings, report, send=nudge)


def _check_fleet_file(path: Path, report: Report) -> tuple[Settings | None, bool]:
    """Return the settings, and whether they include credentials. Without those, some checks can still run."""
    with report.catch_failure("fleet file", f"Edit {path}." if path.exists() else "Write one with `boardmate init`."):
        if not os.path.lexists(path):
            raise BoardmateError(f"There is no {path}.")
        settings = load_settings(path)
        report.add_ok("fleet file", f"{path} is valid.")
        return settings, True
    try:
        return load_settings(path, secrets=False), False
    except SettingsError:
        return None, False


def _check_state_directory_and_port(settings: Settings, report: Report) -> None:
    server, directory = settings.server, settings.state_dir
    subject = "state folder"  # scripts select findings of `--json` by subject
    with report.catch_failure(subject, "Make it writable, or name another as `state_dir`."):
        nearest = next(path for path in (directory, *directory.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise BoardmateError(f"{directory} cannot be written.")
        if address_and_token := access.find_running_fleet(directory):
            return report.add_ok(subject, f"A fleet is running in it, at {address_and_token[0]}.")
        report.add_ok(subject, f"{directory} can be written.")
    try:
        family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
        socket.create_server((server.host, server.port), family=family).close()
    except OSError as error:
        detail = f"The fleet cannot listen on {server.host}:{server.port}: {error.strerror}."
        report.add_failure("server", detail, "Set another `port` under [server]; 0 selects any free one.")


def _select_repos(settings: Settings, clients: Mapping[str, Client | None], report: Report) -> list[RepoSettings]:
    """Report on each organisation, and return the tables to check, each with the `url` of one repository."""
    repos = dict(settings.repos)
    for name, client in clients.items():
        listed: Sequence[Repository] = client.get_repositories() if isinstance(client, Repositories) else ()
        site_urls = list_site_urls(settings, settings.trackers[name])
        repositories = [restrict_to_site(repository, site_urls) for repository in listed]
        if repositories and isinstance(client, Organisation):
            check_repositories(settings, name, repositories, report)
        if len(repositories) > 1:
            repos = {key: repo for key, repo in repos.items() if repo.forge != name}
        repos |= {repo.name: repo for repo in select_checked_repos(settings, name, repositories)}
    return list(repos.values())


async def _check_repo(
    repo: RepoSettings, forge: Client | None, workspaces: Workspaces, report: Report, *, is_general: bool
) -> bool:
    """Return True if `repo` can be read. With `is_general`, it is one of the many that its table is for."""
    subject = f"repo {repo.name}"
    if repo.forge and forge is None:
        report.add_skipped(subject, f"It needs the tracker {repo.forge}.")
        return False
    if repo.forge and not isinstance(forge, Forge):
        fix = f"Leave out repos.{repo.name}.forge."
        report.add_failure(subject, f"The tracker {repo.forge} has no pull requests.", fix)
        return False
    if not repo.url:
        if not isinstance(forge, Repositories):
            report.add_failure(
                subject, f"The tracker {repo.forge} lists no repositories.", f"Set repos.{repo.name}.url."
            )
        return False
    reader = f"the token of trackers.{repo.forge}" if repo.forge else "your own git set-up"
    with report.catch_failure(subject, f"Check its `url` and `base`, and that {reader} may read it.", CHECK_TIMEOUT):
        await workspaces.check(repo, forge.git_authorization if isinstance(forge, Forge) else None)
        verified = "" if repo.verify else " With `verify`, work would have to pass your tests before it is pushed."
        report.add_ok(subject, f"{get_repo_slug(repo) if is_general else 'It'} can be read with {reader}.{verified}")
        return True
    return False


async def _check_memory(settings: Settings, report: Report) -> None:
    async with Memory(settings.memory.path, watch=False) as memory:
        for message in await memory.check_files():
            cause, _, fix = message.rpartition("; ")
            report.add_failure("memory", f"{cause}.", f"{fix[:1].upper()}{fix[1:]}")


async def _check_nudges(settings: Settings, report: Report, *, send: bool) -> None:
    for number, url in enumerate(settings.nudge.urls, 1):
        with report.catch_failure(f"nudge {number}", "Correct the address in nudge.urls."):
            try:
                nudges.check_targets([url])
            except SettingsError as error:
                raise SettingsError(str(error).replace("address 1", f"address {number}")) from None
            if send and (
                cause := await nudges.send_nudge([url], "Boardmate", "This is a test from `boardmate doctor`.")
            ):
                raise SettingsError(cause)
            detail = (
                "It accepted a test message." if send else "The address is well formed. --nudge sends a test message."
            )
            report.add_ok(f"nudge {number}", detail)
    if not settings.nudge.urls:
        report.add_skipped("nudge", "There is no target, so questions show on the board and in `boardmate status`.")
