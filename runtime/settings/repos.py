"""Reads the `repos` tables. One with a `url` inherits from the table that is for every repository of its forge."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from runtime.domain.errors import SettingsError
from runtime.domain.model.items import normalize_name
from runtime.domain.model.settings import Duration, RepoSettings, TrackerSettings
from runtime.domain.rules.announcements import get_repo_slug
from runtime.domain.rules.setup_inputs import find_pattern_error
from runtime.domain.text.hints import join_key
from runtime.settings.checks import resolve_name
from runtime.settings.reader import TableReader, require_table


def is_remote(url: str) -> bool:
    """Return True if git reads `url` as a remote address: it has a colon before any slash."""
    return bool(re.match(r"[^/]*:", url))


def read_repos(
    tables: Mapping[str, Mapping[str, Any]], trackers: Mapping[str, TrackerSettings], reader: TableReader
) -> dict[str, RepoSettings]:
    repos = {name: _read_repo(raw, name, trackers, reader) for name, raw in tables.items()}
    for forge in trackers:
        general = [repo for repo in repos.values() if repo.forge == forge and not repo.url]
        single = [repo for repo in repos.values() if repo.forge == forge and repo.url]
        if general and single:
            _check_unambiguous(general, single)
            repos |= {
                repo.name: _read_repo(tables[repo.name], repo.name, trackers, reader, *general) for repo in single
            }
    return repos


def _check_unambiguous(general: list[RepoSettings], single: list[RepoSettings]) -> None:
    if len(general) > 1:
        raise SettingsError(
            f"repos.{general[0].name} and repos.{general[1].name} are both for every repository of the tracker "
            f"{general[0].forge}, so repos.{single[0].name} could inherit from either; give one a url, or remove it"
        )
    by_slug: dict[str, RepoSettings] = {}
    for repo in single:
        if (first := by_slug.setdefault(normalize_name(get_repo_slug(repo)), repo)) is not repo:
            raise SettingsError(
                f"repos.{first.name} and repos.{repo.name} are both for {get_repo_slug(repo)}, where either could "
                f"replace repos.{general[0].name}; keep one"
            )


def _read_repo(
    raw: Mapping[str, Any],
    name: str,
    trackers: Mapping[str, TrackerSettings],
    reader: TableReader,
    general: RepoSettings | None = None,
) -> RepoSettings:
    key = join_key("repos", name)
    routes = _read_routes(raw.get("routes", {}), f"{key}.routes", reader)
    repo = reader.read_table({k: v for k, v in raw.items() if k != "routes"}, RepoSettings, key, general, name=name)
    url = repo.url.strip()
    if "url" in raw and not raw["url"].strip():
        raise SettingsError(f"{key}.url is empty; give the address or path that `git clone` takes")
    if "url" not in raw and not repo.forge:
        raise SettingsError(f"{key}.url is missing; or set {key}.forge to use every repository of that tracker")
    if "url" in raw and routes:
        raise SettingsError(f"{key}.routes chooses among a forge's repositories; move it to a table with no url")
    repo = replace(repo, routes=routes, url=url if not url or is_remote(url) else str(reader.resolve_path(url)))
    if repo.forge:
        repo = replace(repo, forge=resolve_name(repo.forge, trackers, f"{key}.forge", "trackers"))
        if "ci_interval" not in raw and general is None:
            repo = replace(repo, ci_interval=Duration(6 * trackers[repo.forge].poll_interval))
    elif repo.merge == "approved":
        raise SettingsError(f'{key}.merge is "approved", which needs {key}.forge: the tracker with its pull requests')
    if not all(pattern.strip() for pattern in repo.required_checks or ()):
        raise SettingsError(f"{key}.required_checks has an empty pattern, which no check would match")
    for index, pattern in enumerate(repo.setup_inputs or ()):
        if error := find_pattern_error(pattern):
            raise SettingsError(f"{key}.setup_inputs[{index}] {error}")
    return repo


def _read_routes(raw: Any, key: str, reader: TableReader) -> dict[str, str]:
    """Each value is read by itself, since `TableReader` takes that of a key such as `API keys` for a credential."""
    routes: dict[str, str] = {}
    for name, value in require_table(raw, key).items():
        target = reader.read_value(value, str, join_key(key, name)).strip()
        if not (normalize_name(name) and target):
            raise SettingsError(f'{join_key(key, name)} needs a name on both sides; write "Web shop" = "site"')
        if normalize_name(name) in routes:
            raise SettingsError(f"{key} names {name!r} twice, in different letter case or spacing; keep one")
        routes[normalize_name(name)] = target
    return routes
