"""Follows the default branch of each repository with a forge: red raises a CI-Blocker, and green clears it.

A table with a `url` is always followed. A table for a whole organisation follows only the repositories that have a
job or an open CI-Blocker. A claim in any other waits for its first read: see `runtime.tracker.forge.ci_reads`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import anyio

from runtime.api import (
    FLEET,
    Condition,
    Forge,
    Kind,
    Message,
    Notice,
    SettingsChanged,
    Tick,
    TrackerError,
    compute_write_key,
)
from runtime.domain.model.messages import CiReadRequested
from runtime.domain.model.settings import RepoSettings
from runtime.domain.rules.announcements import get_repo_slug, is_repo_affected
from runtime.domain.rules.checks import CheckStatus, is_match
from runtime.tracker.fix_items import cancel_fix
from runtime.tracker.forge.checks import CheckReader, describe_failed_checks
from runtime.tracker.forge.ci_reads import FIRST_READ_TIMEOUT, get_read_event, is_watched_on_demand
from runtime.tracker.repo_resolver import select_repository_id
from runtime.tracker.scopes import select_announcement_target

FIRST_CHECK_TIMEOUT = 10
"""Seconds that start-up waits for the first check, so that nothing is claimed while CI is already failing."""
MISSING_CHECK_TIMEOUT = 10 * 60
"""Seconds that a blocker waits for a required check that has not reported. It may run only on pull requests."""
PARALLEL_READS = 4


@dataclass
class _WatchedBranch:
    name: str = ""
    reader: CheckReader = field(default_factory=CheckReader)
    failed_names: tuple[str, ...] = ()
    """The checks that failed last."""
    status: CheckStatus | None = None
    changed_at: float = 0
    is_reading: bool = False

    def record_status(self, status: CheckStatus) -> None:
        if status != self.status:
            self.status, self.changed_at = status, anyio.current_time()
        self.failed_names = tuple(check.name for check in status.failed) or self.failed_names

    def has_recovered(self) -> bool:
        if (status := self.status) is None or status.is_passed:
            return status is not None
        is_overdue = anyio.current_time() >= self.changed_at + MISSING_CHECK_TIMEOUT
        is_failed_missing = any(is_match(name, pattern) for name in self.failed_names for pattern in status.missing)
        return bool(status.passed) and status._replace(missing=()).is_passed and is_overdue and not is_failed_missing


class CiWatch(Kind):
    subscribes = (SettingsChanged, CiReadRequested)

    async def start(self) -> None:
        self._branches = defaultdict[tuple[str, str], _WatchedBranch](_WatchedBranch)
        """By table name and repository id."""
        self._busy_tables: set[str] = set()
        await self.receive(SettingsChanged())
        with anyio.move_on_after(FIRST_CHECK_TIMEOUT):
            for table in self._iterate_watched_tables():
                for repo in self._list_watched_repos(table):
                    await self._read_repo(repo)

    async def receive(self, message: Message) -> None:
        context = self.context
        if isinstance(message, CiReadRequested):
            job = context.jobs.get_job(message.name)
            if job and (repo := context.boards.get_repo(job.prefix, job.key)):
                context.background(self._read_repo, repo)
            return
        for table in self._iterate_watched_tables():
            if isinstance(message, SettingsChanged):
                context.every(table.ci_interval, Tick(table.name))
            elif message == Tick(table.name):
                repos = self._list_watched_repos(table)
                self._forget_idle_repos(table, repos)
                if table.url or not context.boards[table.forge].repositories.is_organisation:
                    await self._read_repos(repos)
                elif repos and table.name not in self._busy_tables:  # in the background, so that no claim waits for it
                    self._busy_tables.add(table.name)
                    context.background(self._read_table, table.name, repos)

    def _iterate_watched_tables(self) -> Iterator[RepoSettings]:
        """Skips a table until its forge, and the board that would hold its blocker, have been read."""
        boards = self.context.boards
        for table in self.context.settings.repos.values():
            if table.forge and table.watch_ci:
                tracker = self._get_tracker(table)
                if all(
                    board.is_synced
                    for board in (boards[table.forge], boards[tracker], boards.get_coordination_board(tracker))
                ):
                    yield table

    def _list_watched_repos(self, table: RepoSettings) -> list[RepoSettings]:
        context, boards = self.context, self.context.boards
        forge = boards[table.forge]
        if table.url or not forge.repositories.is_organisation:
            repository_id = select_repository_id(table, forge, None)
            repo = None if repository_id is None else boards.resolve_repo(table, repository_id)
            return [repo] if repo else []
        names = (each.condition.repo for each in boards.list_announcements() if each.priority == "CI-Blocker")
        blocked = (boards.find_named_repo(table, name) for name in names if name)
        in_hand = (boards.get_repo(job.prefix, job.key) for job in context.jobs)
        repos = (repo for repo in (*blocked, *in_hand) if repo and repo.name == table.name)
        return list({repo.repository_id: repo for repo in repos}.values())

    def _forget_idle_repos(self, table: RepoSettings, watched: list[RepoSettings]) -> None:
        """The next claim in one of the others then waits for a new read."""
        kept = {repo.repository_id for repo in watched}
        for states in (self._branches, self.context.boards[table.forge].ci_reads):
            for key in [key for key in states if key[0] == table.name and key[1] not in kept]:
                del states[key]

    async def _read_table(self, name: str, repos: list[RepoSettings]) -> None:
        async with anyio.create_task_group() as readers:
            remaining = iter(repos)
            for _ in range(PARALLEL_READS):
                readers.start_soon(self._read_repos, remaining)
        self._busy_tables.remove(name)

    async def _read_repos(self, repos: Iterable[RepoSettings]) -> None:
        for repo in repos:
            await self._read_repo(repo)

    async def _read_repo(self, repo: RepoSettings) -> None:
        boards, watched = self.context.boards, self._branches[repo.name, repo.repository_id]
        if watched.is_reading:
            return
        event = get_read_event(boards, repo) if is_watched_on_demand(boards.settings, repo) else None
        watched.is_reading = True
        try:
            if not boards[repo.forge].repositories.get_skip_reason(repo.repository_id):
                await self._check_branch(repo, watched)
        finally:
            watched.is_reading = False
        if event:
            event.set()

    def _get_tracker(self, repo: RepoSettings) -> str:
        """Return the tracker of an agent that has the table `repo`, or else a table for every repository."""
        settings = self.context.settings
        general = [table.name for table in settings.repos.values() if table.forge == repo.forge and not table.url]
        agents = (agent for name in (repo.name, *general) for agent in settings.agents.values() if agent.repo == name)
        return next((agent.tracker for agent in agents), repo.forge)

    def _list_condition_keys(self, repo: RepoSettings) -> list[str]:
        """Return the keys that the blocker of `repo` may have: first those in use, which may have a former name."""
        key, tracking = f"ci:{get_repo_slug(repo)}", self.context.tracking
        if (location := self.context.boards.locate_repo(repo)) is None or location.repository is None:
            return [key]
        own = (each.condition for each in tracking.own_announcements(FLEET) if each.condition.key.startswith("ci:"))
        announced = [condition.key for condition in own if condition.repo and is_repo_affected(condition.repo, repo)]
        catalog, raised = location.board.repositories, tracking.list_raised_keys()
        names = (
            name for name in location.repository.former_names if catalog.find_repository(name) == location.repository
        )
        return list(dict.fromkeys([*announced, *(f"ci:{name}" for name in names if f"ci:{name}" in raised), key]))

    async def _check_branch(self, repo: RepoSettings, watched: _WatchedBranch) -> None:
        """Only required checks count. Pending, cancelled, absent and unreadable results change nothing."""
        boards, tracking, slug = self.context.boards, self.context.tracking, get_repo_slug(repo)
        client, keys = boards[repo.forge].get_client(FLEET, repo.repository_id), self._list_condition_keys(repo)
        assert isinstance(client, Forge)
        key = keys[0]
        try:
            branch = watched.name = repo.base or watched.name or await client.default_branch()
            checks = await watched.reader.read_status(client, repo, branch)
            stamp = compute_write_key(checks.commit, *(f"{check.name} {check.id}" for check in checks.failed))
            is_new_failure = (
                bool(checks.failed) and not tracking.find_announcements(key) and not tracking.has_raised(key, stamp)
            )
            details = await describe_failed_checks(client, checks.failed) if is_new_failure else ""
        except TrackerError:
            watched.name = ""
            return
        watched.record_status(checks)
        if watched.has_recovered():
            for key in keys:
                for announcement in tracking.find_announcements(key):
                    if fix := await tracking.find_fix(announcement):
                        cancel_fix(boards[fix.tracker], fix, "CI passes again, so this is no longer needed.")
                tracking.sync_announcement(key, None)
        elif checks.failed:
            coordination = boards.get_coordination_board(self._get_tracker(repo))
            target = select_announcement_target(coordination, boards.locate_repo(repo))
            notice = Notice(
                message=f"CI is failing on {branch} of {slug}",
                priority="CI-Blocker",
                condition=Condition(key=key, repo=slug),
                body=f"These checks fail on commit {checks.commit[:12]}:\n\n{details}",
                repository_id=target.repository_id,
            )
            if receipt := tracking.sync_announcement(key, notice, target.board.name, stamp):
                with anyio.move_on_after(FIRST_READ_TIMEOUT):  # one repository may refuse the write for long
                    await receipt.wait()
