"""`boardmate init --org`: finds the owner, the coordination repository and the forge that serves them."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from runtime import plugins
from runtime.cli.setup import repository
from runtime.cli.setup.repository import Guess
from runtime.domain.errors import SettingsError
from runtime.domain.model.items import normalize_name
from runtime.domain.ports.tracker import Hosted, Provider
from runtime.settings.reader import get_file_fields
from runtime.settings.repos import is_remote

_EXAMPLE = "boardmate init --org https://git.example.org/acme/app"
_NO_ADDRESS = f"--org needs the address of a repository on a forge; run it in a clone, or as: {_EXAMPLE}"
_SHORT_NAME = re.compile(r"(?P<owner>\w[\w.-]*(?:/\w[\w.-]*)*?)(?:/(?P<name>\*|[\w.-]+))?/?", re.ASCII)
_OWNER_URL = re.compile(r"(?P<site>https?://[^/]+)/(?P<owner>[^/]+)(?:/\*?)?", re.IGNORECASE)


class Organisation(NamedTuple):
    hosted: Hosted
    """The repository that was given or cloned here, or else `owner/*`."""
    owner: str
    coordination_repo: str
    forge_table: dict[str, Any]
    """The forge's `trackers` table, without its token."""
    is_kind_certain: bool


def find_organisation(address: str, remote: str, site: str, coordination_repo: str, kind: str) -> Organisation:
    """`address` is a repository's or an owner's URL, `OWNER/NAME`, `OWNER`, or "" for the current clone's `remote`.

    `site` replaces the site that those imply. `coordination_repo` is by default the repository that they name. `kind`
    is that of the forge, or "" to recognise it.
    """
    address, site = address.strip(), repository.strip_credentials(site).rstrip("/")
    hosted, owner = _parse_address(address, remote, site, kind)
    selected, guess = _select_forge(hosted, site, kind)
    full_name = guess.hosted.repo
    owner = owner or full_name.rpartition("/")[0]
    if not full_name.startswith(f"{owner}/"):  # `a/b/c`, on a forge whose owners do not nest
        raise SettingsError(_NO_ADDRESS)
    coordination = coordination_repo.strip() or full_name
    if coordination.endswith("*"):
        raise SettingsError(
            f"--org needs a repository of {owner} to hold status issues and announcements; "
            "name one with --coordination-repo NAME."
        )
    coordination = coordination if "/" in coordination else f"{owner}/{coordination}"
    table = {"kind": selected, **guess.keys, "repo": f"{owner}/*", "coordination_repo": coordination}
    return Organisation(guess.hosted, owner, coordination, table, bool(kind) or guess.fit == "sure")


def _parse_address(address: str, remote: str, site: str, kind: str) -> tuple[Hosted, str]:
    """Return the repository, and the owner if `address` is a short name."""
    if match := _OWNER_URL.fullmatch(address):
        address = f"{match['site']}/{match['owner']}/*"
    if is_remote(address):
        hosted, owner = repository.parse_hosted_url(address), ""
    else:
        hosted, owner = _parse_short_name(address, remote, site, kind)
    if hosted is None:
        raise SettingsError(_NO_ADDRESS)
    return hosted, owner


def _parse_short_name(address: str, remote: str, site: str, kind: str) -> tuple[Hosted | None, str]:
    url = repository.find_repository_url(Path.cwd(), remote)
    cloned = repository.parse_hosted_url(url) if url and is_remote(url) else None
    if not (match := _SHORT_NAME.fullmatch(address)):
        return None if address else cloned, ""
    owner, name = match["owner"], match["name"] or "*"
    if cloned and (guess := _find_guess(repository.recognise_trackers(cloned, site), kind)[1]):
        cloned_owner = "/".join(guess.hosted.repo.split("/")[:-1][: owner.count("/") + 1])
        if name == "*" and normalize_name(cloned_owner) == normalize_name(owner):
            return cloned, cloned_owner
        site = guess.hosted.site
    site = site or (cloned.site if cloned else "")
    return repository.parse_hosted_url(f"{site}/{owner}/{name}") if site else None, owner


def is_forge_kind(kind: str) -> bool:
    """Return True if a tracker of `kind` can serve several repositories."""
    provider: Provider = plugins.load_kind("trackers", kind)
    return provider.recognise is not None and "coordination_repo" in get_file_fields(provider.options)


def _find_guess(guesses: dict[str, Guess], kind: str) -> tuple[str, Guess | None]:
    selected = kind or next((name for name, guess in guesses.items() if guess.fit != "possible"), "")
    return selected, guesses.get(selected)


def _select_forge(hosted: Hosted, site: str, kind: str) -> tuple[str, Guess]:
    guesses = repository.recognise_trackers(hosted, site)
    selected, guess = _find_guess(guesses, kind)
    kinds = list(filter(is_forge_kind, guesses))
    if guess is None or selected not in kinds:
        cause = f"The kind {selected} serves no organisation" if selected else f"{hosted.host} is not a known forge"
        raise SettingsError(f"{cause}; if the site runs {' or '.join(kinds)}, name that with --forge KIND.")
    return selected, guess
