"""Validates the values of a fleet file against each other."""

import os
import re
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import PurePosixPath

lazy from cronsim import CronSim, CronSimError

from runtime import plugins
from runtime.domain.errors import SettingsError
from runtime.domain.model.settings import AgentSettings, ExecutorSettings, Settings, TrackerSettings
from runtime.domain.rules import digest
from runtime.domain.rules.hosts import classify_host, parse_host_pattern
from runtime.domain.text.hints import describe_choices, join_key
from runtime.settings.references import MIN_SECRET_LENGTH, ReferenceResolver

RESERVED_PREFIX = "Boardmate"
"""The prefix of the fleet's own announcements."""
NAME_PATTERN = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_-]{0,38}[A-Za-z0-9])?")
_NAME_RULE = "use up to 40 letters, digits, - and _, beginning and ending with a letter or digit"
MAX_ROLE_BYTES = 100


def check_settings(settings: Settings) -> None:
    for section in ("trackers", "repos", "executors", "mcp_servers", "agents"):
        _check_names({join_key(section, name): name for name in getattr(settings, section)})
    _check_names({f"agents.{prefix}.handle": agent.handle for prefix, agent in settings.agents.items()})
    for tracker in settings.trackers.values():
        _check_tracker(tracker, settings)
    for executor in settings.executors.values():
        _check_executor(executor)
    _check_fallbacks(settings)
    for agent in settings.agents.values():
        _check_agent(agent)
    digest.parse_schedule(settings.nudge.digest)


def check_credential_leaks(settings: Settings, references: ReferenceResolver) -> None:
    """Reject an executor that exposes a signing key, or a tracker's credential, which bypasses holds and budgets."""
    tracker_secrets = {
        key: value
        for key, value in references.credentials.items()
        if key.startswith(("trackers.", "agents.")) or key.endswith(".commit.signing_key")
    }
    for executor in settings.executors.values():
        key = f"executors.{executor.name}"
        exposed = [(f"{key}.env ({name})", f"${name}", references.environ.get(name, "")) for name in executor.env]
        for name, value in executor.set_env.items():
            exposed.append((f"{key}.set_env.{name}", references.sources.get(f"{key}.set_env.{name}", ""), value))
        for full_key, source, value in exposed:
            for owner, secret in tracker_secrets.items():
                if source == references.sources.get(owner) or (len(secret) >= MIN_SECRET_LENGTH and secret in value):
                    is_key = owner.endswith(".signing_key")
                    why = "the fleet signs their commits" if is_key else "agents reach the tracker through their tools"
                    raise SettingsError(f"{full_key} would hand agents the credential in {owner}; remove it, as {why}")


def require_name(name: str, known: Collection[str], key: str, section: str) -> str:
    """Return `name`, the value of `key`. Raise `SettingsError` unless it is among `known`, the names in `section`."""
    if name not in known:
        raise SettingsError(f"{key} names {name!r}, which is not among the {section}; {describe_choices(name, known)}")
    return name


def match_case(name: str, known: Collection[str]) -> str:
    """Return the entry of `known` that differs from `name` only in letter case, or else `name`."""
    return name if name in known else next((k for k in known if k.casefold() == name.strip().casefold()), name)


def resolve_name(name: str, known: Collection[str], key: str, section: str) -> str:
    return require_name(match_case(name, known), known, key, section)


def _check_names(names_by_key: dict[str, str]) -> None:
    for key, name in names_by_key.items():
        if not NAME_PATTERN.fullmatch(name):
            raise SettingsError(f"{key} is not a usable name; {_NAME_RULE}")
    _check_distinct(names_by_key)


def _check_distinct(names_by_key: dict[str, str]) -> None:
    seen: dict[str, str] = {}
    for key, name in names_by_key.items():
        first = seen.setdefault(name.casefold(), key)
        if first != key:
            raise SettingsError(f"{first} and {key} are both {name!r}, letter case aside; rename one")


def _check_tracker(tracker: TrackerSettings, settings: Settings) -> None:
    key = f"trackers.{tracker.name}"
    if tracker.endpoint and not re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*://\S+", tracker.endpoint):
        raise SettingsError(f'{key}.endpoint must be a full address, such as "https://tracker.example.org"')
    labels = {f"{key}.labels.{name}": label for name, label in tracker.labels.by_key().items()}
    for full_key, label in labels.items():
        if not label or re.search(r"[\x00-\x1f]", label):
            raise SettingsError(f"{full_key} must be a label's name, on one line")
    _check_distinct(labels)
    target = settings.trackers[require_name(tracker.coordination, settings.trackers, f"{key}.coordination", "trackers")]
    if target.coordination != target.name:
        raise SettingsError(
            f"{key}.coordination names {target.name}, which itself coordinates on {target.coordination}; "
            "name a tracker that keeps its own status issues"
        )


def _check_executor(executor: ExecutorSettings) -> None:
    key = f"executors.{executor.name}"
    if not executor.sandbox:
        raise SettingsError(f'{key}.sandbox is an empty list; give a wrapper command, "bubblewrap" or "none"')
    if executor.network == "restricted" and not executor.is_network_restricted:
        raise SettingsError(f'{key}.network = "restricted" needs sandbox = "bubblewrap"; remove one of the two keys')
    for index, entry in enumerate(executor.allow_hosts):
        _check_allowed_host(entry, f"{key}.allow_hosts[{index}]")
    for setting, example in (("home_files", ".config/agent"), ("login_files", ".codex/auth.json")):
        for index, path in enumerate(map(PurePosixPath, getattr(executor, setting))):
            if path.is_absolute() or not path.parts or ".." in path.parts or path.parts[0] == "~":
                raise SettingsError(
                    f'{key}.{setting}[{index}] must be relative to the home directory, such as "{example}"'
                )


def _check_fallbacks(settings: Settings) -> None:
    executors = settings.executors
    fallbacks = {name: executor.fallback for name, executor in executors.items() if executor.fallback is not None}
    for name, fallback in fallbacks.items():
        key = f"executors.{name}.fallback"
        if fallback == name:
            raise SettingsError(f"{key} names {name} itself; name another executor, or remove the key")
        require_name(fallback, [other for other in executors if other != name], key, "executors")
        if _is_pool(executors[name]) != _is_pool(executors[fallback]):
            raise SettingsError(
                f"{key} names {fallback}, but only one of the two is a pool, whose workspaces are on other hosts; "
                "give a pool another pool, and a local executor another local one"
            )
    for name in fallbacks:
        chain = settings.get_executor_chain(name)
        if fallbacks.get(chain[-1]) == name:
            cycle = " -> ".join([*chain, name])
            raise SettingsError(f"executors.{chain[-1]}.fallback makes a cycle ({cycle}); remove one of these keys")


def _is_pool(executor: ExecutorSettings) -> bool:
    """Return False if the file was loaded without `programs`, which imports no kind and leaves `options` unset."""
    return executor.options is not None and plugins.load_kind("executors", executor.kind).runs is not None


def _check_allowed_host(entry: str, key: str) -> None:
    if entry.strip() == "*":
        raise SettingsError(f'{key} cannot be "*"; to allow every host, set network = "open"')
    try:
        pattern = parse_host_pattern(entry)
    except ValueError as error:
        raise SettingsError(f'{key}: {error}; write "docs.example.org", "*.example.org" or "127.0.0.1:5432"') from None
    address_class = classify_host(pattern.host)
    if address_class == "loopback" and pattern.port is None:
        raise SettingsError(f'{key} is a loopback address and needs a port, as in "127.0.0.1:5432"')
    if address_class == "loopback" and (pattern.port or 0) < 1024:
        raise SettingsError(f"{key} has a port below 1024, which a sandbox cannot listen on; use a higher port")
    if address_class not in (None, "loopback", "routable"):
        raise SettingsError(f"{key} is a {address_class} address, which the gateway never connects to; remove it")


def _check_agent(agent: AgentSettings) -> None:
    key = f"agents.{agent.prefix}"
    for full_key, name in ((key, agent.prefix), (f"{key}.handle", agent.handle)):
        if name.casefold() == RESERVED_PREFIX.casefold():
            raise SettingsError(
                f"{full_key}: {RESERVED_PREFIX} is reserved for the fleet's own announcements; rename it"
            )
    role = agent.role
    if (
        not role.isprintable()
        or not 0 < len(role.encode()) <= MAX_ROLE_BYTES
        or re.search(r"(?i)\(\s*cycle|<!--", role)
    ):
        raise SettingsError(
            f"{key}.role goes into the title of a status issue; "
            f'use one line of 1 to {MAX_ROLE_BYTES} bytes without "(Cycle" or "<!--"'
        )
    for other in agent.listens:
        if other != "*" and not re.fullmatch(r"[^\[\]*\s]+", other):
            raise SettingsError(
                f'{join_key(f"{key}.listens", other)} must be one whole prefix without brackets, or "*"'
            )
    if agent.prompt and not os.path.isfile(agent.prompt):
        raise SettingsError(f"{key}.prompt: there is no file {agent.prompt}; create it, or leave the key out")
    if agent.schedule:
        _check_schedule(agent.schedule, f"{key}.schedule")


def _check_schedule(line: str, key: str) -> None:
    try:
        # cronsim also takes a sixth field, for seconds, with which a typo would start a run every second.
        if len(line.split()) != 5:
            raise CronSimError("it needs five fields")
        next(CronSim(line, datetime.now(UTC)))
    except (CronSimError, ValueError, StopIteration) as error:
        cause = str(error) or "it matches no date"
        raise SettingsError(f'{key} is not a cron line ({cause}); "0 9 * * MON" is Mondays at 09:00 UTC') from None
