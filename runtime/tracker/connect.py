"""Opens a tracker: its clients, its accounts and its labels."""

from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import structlog

from runtime import plugins
from runtime.domain.errors import Rejected, SettingsError, Unauthorized
from runtime.domain.model.items import normalize_name
from runtime.domain.model.settings import Settings, TrackerSettings
from runtime.domain.ports.forge import Forge, Merging, Repositories
from runtime.domain.ports.tracker import Client, Connection, Feed, LabelSetup, Provider, Writer
from runtime.domain.rules.announcements import get_repo_slug
from runtime.domain.rules.identity import Identity, Trust
from runtime.execution.git.addresses import is_http
from runtime.telemetry.metrics import Metrics
from runtime.tracker.board import FLEET, UNREACHABLE, Board
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.fallbacks import ListedFeed, WriteOverlay
from runtime.tracker.pool import ClientPool, open_pool
from runtime.tracker.refusals.proxy import monitor_client
from runtime.tracker.sync.board_identity import check_board_identity

log = structlog.get_logger()


@dataclass
class _Observer:
    tracker: str
    metrics: Metrics
    problems: dict[str, str]

    def request(self, method: str, status: int | None) -> None:
        self.metrics.tracker_requests.labels(self.tracker, method, str(status or "none")).inc()

    def quota(self, remaining: float) -> None:
        self.metrics.tracker_quota.labels(self.tracker).set(remaining)

    def problem(self, subject: str, message: str | None) -> None:
        if message is None:
            self.problems.pop(subject, None)
        elif self.problems.get(subject) != message:
            self.problems[subject] = message
            log.warning(message if subject in message else f"{subject}: {message}")


@dataclass(frozen=True, kw_only=True)
class Access:
    """The part of a board that depends on the fleet file's credentials and accounts."""

    reader: Client
    feed: Feed
    clients: dict[str, Client]
    writers: dict[str, Writer]
    identities: dict[str, Identity]
    trust: Trust

    def apply_to_board(self, board: Board, dependencies: TrackerDependencies) -> None:
        board.client, board.reader, board.feed = self.clients[FLEET], self.reader, self.feed
        board.clients, board.writers, board.identities = self.clients, self.writers, self.identities
        board.refusals.set_credentials(map(id, self.clients.values()))
        if not board.is_synced:  # a client that a reload opened lists them with its first poll
            board.repositories.refresh_from_client(board.client)
        board.creatable_labels = _list_creatable_labels(dependencies, board.name)
        board.inbox.configure_trust(board.client, self.trust, dependencies.settings.keep)
        board.metadata.set_value("identities", self.identities)  # so that `boardmate why` needs no tracker


def build_connection(settings: Settings, tracker: TrackerSettings) -> Connection[object]:
    homes = [settings.trackers[agent.tracker] for agent in settings.agents.values()]
    tables = [table for table in settings.repos.values() if table.forge == tracker.name]
    return Connection(
        name=tracker.name,
        options=tracker.options,
        endpoint=tracker.endpoint,
        api_key=tracker.api_key,
        labels=tracker.labels,
        trusted=tuple(filter(None, (tracker.reviewer, *tracker.trusted))),
        folder=settings.file.parent,
        needs_issues=not tables or any(tracker.name in (home.name, home.coordination) for home in homes),
        table_repositories=tuple(get_repo_slug(table) for table in tables if table.url),
    )


def create_board(tracker: TrackerSettings, dependencies: TrackerDependencies) -> Board:
    """Return an offline board, which has the accounts that the last connection stored."""
    board = Board(tracker, plugins.load_kind("trackers", tracker.kind).traits, dependencies)
    board.identities[FLEET] = Identity(prefix=FLEET, handle=FLEET.lower(), account="", reviewer=tracker.reviewer)
    board.identities |= msgspec.convert(board.metadata.get_value("identities") or {}, dict[str, Identity])
    trust = Trust.from_accounts(board.identities.values(), tracker.trusted, tracker.peers)
    board.inbox.configure_trust(board.client, trust, dependencies.settings.keep)
    return board


async def open_board(tracker: TrackerSettings, dependencies: TrackerDependencies, stack: AsyncExitStack) -> Board:
    """Return an offline board that `connect_board` can connect. Its clients close with `stack`."""
    provider: Provider = plugins.load_kind("trackers", tracker.kind)
    board = create_board(tracker, dependencies)
    board.pool = await stack.enter_async_context(open_pool(provider, partial(monitor_client, board.refusals)))
    board.url = provider.project_url(build_connection(dependencies.settings, tracker)) if provider.project_url else ""
    board.repositories.site_urls = list_site_urls(dependencies.settings, tracker)
    return board


def list_site_urls(settings: Settings, tracker: TrackerSettings) -> list[str]:
    """Return the tracker's own HTTP addresses."""
    provider: Provider = plugins.load_kind("trackers", tracker.kind)
    project_url = provider.project_url(build_connection(settings, tracker)) if provider.project_url else ""
    return [url for url in (project_url, tracker.endpoint) if is_http(url)]


async def connect_board(board: Board, get_dependencies: Callable[[], TrackerDependencies]) -> None:
    """Open and check the clients of an offline board. Raises `TrackerError` or `SettingsError`."""
    while not board.is_connected:
        dependencies = get_dependencies()
        tracker = dependencies.settings.trackers[board.name]
        access = await _open_access(board, dependencies)
        await check_board_identity(board, access.clients[FLEET])
        await _prepare_labels(board, access.clients[FLEET], tracker, dependencies)
        if get_dependencies().settings is dependencies.settings:  # otherwise the fleet file was reloaded meanwhile
            access.apply_to_board(board, dependencies)
    await board.mirror_writer.load_indexes()


def record_outage(board: Board, error: Exception) -> None:
    """Mark `board` as unreachable. Log the first `error`, and any new one that will not pass with time."""
    previous = board.problems.get(UNREACHABLE)
    is_new = previous is None or (isinstance(error, SettingsError | Rejected) and previous != str(error))
    if is_new and not board.refusals.is_reported(str(error)):
        log.warning(f"The tracker {board.name} cannot be read; waiting. {error}")
    board.problems[UNREACHABLE] = str(error)
    board.record_interruption()
    if isinstance(error, Unauthorized):
        board.record_credential_error("", error)


async def reconnect_board(board: Board, old: Settings, dependencies: TrackerDependencies) -> Access:
    """Return the access for edited settings. It reuses the clients that still match, and does not change `board`."""
    tracker = dependencies.settings.trackers[board.name]
    access = await _open_access(board, dependencies)
    has_new_labels = list_hand_off_labels(dependencies.settings, tracker) != list_hand_off_labels(old, tracker)
    if has_new_labels or access.clients[FLEET] is not board.client:
        await _prepare_labels(board, access.clients[FLEET], tracker, dependencies)
    return access


async def _open_access(board: Board, dependencies: TrackerDependencies) -> Access:
    settings, name, pool = dependencies.settings, board.name, board.pool
    assert pool is not None
    tracker, observer = settings.trackers[name], _Observer(name, dependencies.metrics, board.problems)
    connection = build_connection(settings, tracker)
    connection = replace(connection, read_only=dependencies.dry_run, now=dependencies.now, observer=observer)
    connection = replace(connection, list_creatable_labels=lambda: board.creatable_labels)

    tokens = {FLEET: tracker.api_key}
    for agent in settings.agents.values():
        tokens[agent.prefix] = (agent.api_key if agent.tracker == name else "") or tracker.api_key
    clients = {
        prefix: await open_checked_client(
            pool, replace(connection, api_key=token, is_polled=token == tracker.api_key), prefix
        )
        for prefix, token in tokens.items()
    }

    client = clients[FLEET]
    reader: Client = client
    feed: Feed = client if isinstance(client, Feed) else ListedFeed(client)
    writers: dict[str, Writer] = {prefix: own for prefix, own in clients.items() if isinstance(own, Writer)}
    if not writers:
        overlays = board.metadata.overlays
        writers[FLEET] = reader = feed = WriteOverlay(client, feed, overlays, dependencies.now, tracker.labels.ready)
        log.warning(
            f"The tracker {name} is read-only. Claims and completions are kept in the state directory, and these are "
            "off: comments, labels, questions, status issues, announcements, and sharing with other fleets."
        )
    for repo in settings.repos.values():
        if repo.forge == name and not isinstance(client, Forge):
            raise SettingsError(f"repos.{repo.name}.forge: the tracker {name} has no pull requests; leave the key out.")
        if repo.forge == name and not repo.url and not isinstance(client, Repositories):
            raise SettingsError(
                f"repos.{repo.name}.url is missing, and the tracker {name} lists no repositories; set it."
            )
        if repo.forge == name and repo.merge == "approved" and not isinstance(client, Merging):
            raise SettingsError(f'repos.{repo.name}.merge: the tracker {name} cannot merge; set it to "manual".')
    identities = await _resolve_identities(settings, tracker, tokens, writers)
    trust = Trust.from_accounts(identities.values(), tracker.trusted, tracker.peers)
    return Access(reader=reader, feed=feed, clients=clients, writers=writers, identities=identities, trust=trust)


async def open_checked_client(pool: ClientPool, connection: Connection[object], prefix: str) -> Client:
    """Return a checked client. A `SettingsError` names the key that holds the credential of `prefix`."""
    try:
        return await pool.get_client(connection)
    except SettingsError as error:
        if prefix == FLEET:
            raise
        message = str(error).replace(f"trackers.{connection.name}.api_key", f"agents.{prefix}.api_key")
        raise SettingsError(message) from None


def list_hand_off_labels(settings: Settings, tracker: TrackerSettings) -> list[str]:
    agents = [agent for agent in settings.agents.values() if agent.tracker == tracker.name]
    return sorted({label for agent in agents for label in agent.hands_to})


def _list_creatable_labels(dependencies: TrackerDependencies, name: str) -> list[str]:
    tracker = dependencies.settings.trackers[name]
    if dependencies.dry_run or not tracker.create_labels:
        return []
    return [*tracker.labels.by_key().values(), *list_hand_off_labels(dependencies.settings, tracker)]


async def _prepare_labels(
    board: Board, client: Client, tracker: TrackerSettings, dependencies: TrackerDependencies
) -> None:
    if not isinstance(client, LabelSetup):
        return
    extra = list_hand_off_labels(dependencies.settings, tracker)
    await board.label_guard.check_labels(client)  # first, as a label that is created again looks unchanged
    await dependencies.store.flush()
    missing = await client.prepare_labels(extra, create=tracker.create_labels and not dependencies.dry_run)
    if not all(board.label_guard.get_label_ids().values()):
        await board.label_guard.check_labels(client)  # to store the ids of those that were just created
    required = {tracker.labels.ready, tracker.labels.claimed, tracker.labels.hold, tracker.labels.tracking}
    listed = ", ".join(f"`{label}`" for label in missing)
    if missing and dependencies.dry_run and tracker.create_labels:
        log.info(f"Would create these labels on {tracker.name}: {listed}.")
    elif required & set(missing):
        raise SettingsError(f"trackers.{tracker.name}.create_labels is false, so create these labels first: {listed}.")
    elif missing:
        log.warning(f"These labels do not exist on {tracker.name}, so the fleet cannot apply them: {listed}.")


async def _resolve_identities(
    settings: Settings, tracker: TrackerSettings, tokens: dict[str, str], writers: dict[str, Writer]
) -> dict[str, Identity]:
    accounts: dict[str, str] = {}
    for prefix, token in tokens.items():
        if token not in accounts:
            accounts[token] = await writers.get(prefix, writers[FLEET]).whoami()
    agent_counts = Counter(normalize_name(accounts[token]) for prefix, token in tokens.items() if prefix != FLEET)
    return {
        prefix: Identity(
            prefix=prefix,
            handle=settings.agents[prefix].handle if prefix != FLEET else FLEET.lower(),
            account=accounts[token],
            reviewer=tracker.reviewer,
            fleet_account="" if token == tokens[FLEET] else accounts[tokens[FLEET]],
            alone=agent_counts[normalize_name(accounts[token])] == 1,
        )
        for prefix, token in tokens.items()
    }
