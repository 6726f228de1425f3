"""The doctor's checks of one tracker: its credentials, items, labels and trusted accounts. They write nothing."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NamedTuple

from runtime import plugins
from runtime.app.fleet import load_tool_packs
from runtime.cli.setup.board_checks import check_agent_reads, check_fleet_reads
from runtime.cli.setup.findings import Report
from runtime.cli.setup.forge_checks import check_forge_reads
from runtime.cli.setup.read_probe import CHECK_TIMEOUT, open_probe
from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.settings import RepoSettings, Settings, TrackerSettings
from runtime.domain.ports.tracker import Client, LabelSetup, Permissions, Provider, Writer
from runtime.domain.rules.identity import Identity
from runtime.tracker.board import FLEET
from runtime.tracker.connect import build_connection, list_hand_off_labels, open_checked_client
from runtime.tracker.pool import ClientPool, open_pool

_OUTAGE_FIX = "Run this again when the tracker answers."


class CheckedTracker(NamedTuple):
    client: Client | None = None
    """The fleet's client, or None if it cannot connect."""
    samples: Sequence[Item] = ()
    agent_tokens: Mapping[str, str] = {}
    """For each other credential that signs in, the prefix of an agent that has it."""


async def check_tracker(
    settings: Settings, tracker: TrackerSettings, report: Report, stack: AsyncExitStack
) -> CheckedTracker:
    name = tracker.name
    with report.catch_failure(f"tools {name}", f"Edit trackers.{name}.tools."):
        load_tool_packs(tracker)
    provider = plugins.load_kind("trackers", tracker.kind)
    pool = await stack.enter_async_context(open_pool(provider))
    client = await _check_token(settings, tracker, pool, FLEET, report)
    agent_tokens: dict[str, str] = {}
    for agent in settings.agents.values():
        has_token = agent.tracker == name and agent.api_key
        own_client = await _check_token(settings, tracker, pool, agent.prefix, report) if has_token else None
        if own_client is not None and agent.api_key != tracker.api_key:
            agent_tokens.setdefault(agent.api_key, agent.prefix)
    samples = await _check_reads(settings, tracker, provider, agent_tokens, report) if client is not None else ()
    if isinstance(client, LabelSetup):
        with report.catch_failure(f"labels {name}", f"Edit trackers.{name}.labels.", CHECK_TIMEOUT):
            await _check_labels(settings, tracker, client, report)
    if isinstance(client, Writer):
        with report.catch_failure(f"trust {name}", _OUTAGE_FIX, CHECK_TIMEOUT):
            _check_trust(settings, tracker, await client.whoami(), isinstance(client, Permissions), report)
    return CheckedTracker(client, samples, agent_tokens)


async def _check_reads(
    settings: Settings, tracker: TrackerSettings, provider: Provider, agent_tokens: Mapping[str, str], report: Report
) -> Sequence[Item]:
    connection = build_connection(settings, tracker)
    samples: Sequence[Item] = ()
    with report.catch_failure(f"items {tracker.name}", _OUTAGE_FIX):
        async with open_probe(provider, connection, tracker.name, report) as probe:
            samples = await check_fleet_reads(probe, tracker, provider.traits)
    for token, prefix in agent_tokens.items():
        with report.catch_failure(f"items {prefix}", _OUTAGE_FIX):
            async with open_probe(
                provider, replace(connection, api_key=token, is_polled=False), prefix, report
            ) as probe:
                await check_agent_reads(probe, samples)
    return samples


async def check_forge(settings: Settings, repo: RepoSettings, checked: CheckedTracker, report: Report) -> None:
    """Check the reads of `repo` with the credentials of its forge: the fleet's, and those of its agents."""
    tracker = settings.trackers[repo.forge]
    provider, connection = plugins.load_kind("trackers", tracker.kind), build_connection(settings, tracker)
    used_tokens = {agent.api_key for agent in settings.agents.values() if agent.repo}
    labels = {token: f"{repo.name} {prefix}" for token, prefix in checked.agent_tokens.items() if token in used_tokens}
    for token, label in ({tracker.api_key: repo.name} | labels).items():
        with report.catch_failure(f"forge reads {label}", _OUTAGE_FIX):
            async with open_probe(
                provider, replace(connection, api_key=token, is_polled=False), label, report
            ) as probe:
                await check_forge_reads(probe, repo, checked.samples)


async def _check_token(
    settings: Settings, tracker: TrackerSettings, pool: ClientPool, prefix: str, report: Report
) -> Client | None:
    token = tracker.api_key if prefix == FLEET else settings.agents[prefix].api_key
    subject = f"tracker {tracker.name}" if prefix == FLEET else f"token {prefix}"
    # Not read-only, since that would skip the check of the write scopes.
    token_connection = replace(build_connection(settings, tracker), api_key=token)
    fix = f"Check the address, the project and the token. docs/trackers/{tracker.kind}.md lists the scopes it needs."
    with report.catch_failure(subject, fix, CHECK_TIMEOUT):
        client = await open_checked_client(pool, token_connection, prefix)
        if isinstance(client, Writer):
            result = ", and passes the start-up checks" if token else ""
            report.add_ok(subject, f"It signs in as {await client.whoami()}{result}.")
        else:
            report.add_warning(subject, "It can only be read, so agents cannot comment or ask.")
        return client
    return None


async def _check_labels(settings: Settings, tracker: TrackerSettings, client: LabelSetup, report: Report) -> None:
    subject, extra = f"labels {tracker.name}", list_hand_off_labels(settings, tracker)
    fleet_labels = set(map(normalize_name, [*tracker.labels.by_key().values(), *extra]))
    routing = {label for agent in settings.agents.values() if agent.tracker == tracker.name for label in agent.labels}
    routing_labels = sorted(label for label in routing if normalize_name(label) not in fleet_labels)
    missing = await client.prepare_labels([*extra, *routing_labels], create=False)
    if unknown := [label for label in missing if normalize_name(label) not in fleet_labels]:
        detail = f"Agents wait for labels that do not exist: {', '.join(unknown)}."
        report.add_warning(subject, detail, "Create them, or correct the agents' `labels`.")
    missing = [label for label in missing if normalize_name(label) in fleet_labels]
    labels = tracker.labels
    if missing and not tracker.create_labels:
        is_fatal = bool({labels.ready, labels.claimed, labels.hold, labels.tracking} & set(missing))
        fix = f"Create them, or set trackers.{tracker.name}.create_labels = true."
        (report.add_failure if is_fatal else report.add_warning)(
            subject, f"These are missing: {', '.join(missing)}.", fix
        )
    elif missing:
        report.add_ok(subject, f"The fleet will create {len(missing)} of its labels when it starts.")
    else:
        report.add_ok(subject, "The fleet's labels exist.")


def _check_trust(
    settings: Settings, tracker: TrackerSettings, account: str, has_permissions: bool, report: Report
) -> None:
    subject = f"trust {tracker.name}"
    identity = Identity(prefix=FLEET, handle="", account=account, reviewer=tracker.reviewer)
    listed = dict.fromkeys(filter(None, [tracker.reviewer or account, *tracker.trusted, *tracker.peers]))
    others = " and whoever the tracker says can write" if has_permissions else " only; list others in `trusted`"
    trust_note = f"Comments count from {', '.join(listed)}{others}."
    if identity.two_account:
        report.add_ok(subject, f"Two-account mode: questions and reviews go to {tracker.reviewer}. {trust_note}")
    elif settings.nudge.urls or not tracker.api_key:
        report.add_ok(subject, f"Shared mode: agents post as {account}. {trust_note}")
    else:
        detail = f"Shared mode: agents post as {account}, so their questions notify nobody. {trust_note}"
        fix = f"Add a target to nudge.urls. If you are not {account}, set trackers.{tracker.name}.reviewer."
        report.add_warning(subject, detail, fix)
