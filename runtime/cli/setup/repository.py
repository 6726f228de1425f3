"""Inspects a git repository: its remote, the tracker that probably hosts it, and its lock files and manifests."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from runtime import plugins
from runtime.cli.setup.remote_hosts import expand_url, resolve_ssh_host
from runtime.cli.setup.toolchains import Commands, derive_commands, is_parsed
from runtime.domain.errors import SettingsError
from runtime.domain.ports.tracker import Hosted, Provider
from runtime.execution.git.addresses import is_http
from runtime.settings.repos import is_remote

MAX_PARSED_FILES = 200


class Guess(NamedTuple):
    """A `Recognised`, and the address as that tracker kind divides it."""

    fit: str
    keys: Mapping[str, str]
    hosted: Hosted


def _run_git(directory: Path, *arguments: str) -> bytes:
    """Return the output of the command, which is empty if it fails."""
    environment = os.environ | {"GIT_NO_LAZY_FETCH": "1"}  # a partial clone would use the network
    try:
        result = subprocess.run(["git", "-C", directory, *arguments], capture_output=True, env=environment)
    except FileNotFoundError:
        raise SettingsError("git is not installed; install it, as agents work in git clones.") from None
    return b"" if result.returncode else result.stdout


def read_commands(repository: Path, *revisions: str) -> Commands:
    """Derive the commands from the first of `revisions` that has files. An agent's clone has no untracked file."""
    for revision in revisions:
        if listing := _run_git(repository, "ls-tree", "-r", "-z", "--full-tree", "--name-only", revision):
            paths = os.fsdecode(listing).split("\0")
            parsed = sorted(filter(is_parsed, paths), key=lambda path: path.count("/"))[:MAX_PARSED_FILES]
            blobs = {path: _run_git(repository, "cat-file", "blob", f"{revision}:{path}") for path in parsed}
            return derive_commands(paths, {path: blob.decode("utf-8-sig", "replace") for path, blob in blobs.items()})
    return Commands()


def find_repository_url(directory: Path, remote_name: str) -> str | None:
    """Return the URL of a remote of the repository at `directory`, or that repository's path if it has no remote."""

    def read_output(*arguments: str) -> str:
        return _run_git(directory, *arguments).decode(errors="replace").strip()

    remotes = read_output("remote").split()
    if remote_name and remote_name not in remotes:
        raise SettingsError(f"There is no git remote {remote_name!r} here; there is {', '.join(remotes) or 'none'}.")
    root = read_output("rev-parse", "--show-toplevel")
    if not remotes:
        return root or None
    remote_name = remote_name or ("origin" if "origin" in remotes else remotes[0])
    url = read_output("config", "--get-all", f"remote.{remote_name}.url").partition("\n")[0]
    if not is_http(url):  # see `expand_url`
        url = read_output("remote", "get-url", "--", remote_name)
    return url if is_remote(url) else str(Path(root, url))


def strip_credentials(url: str) -> str:
    """Remove the user and password from an HTTP `url`. A fleet file is committed, and the user may be a token."""
    return re.sub(r"(?i)^(https?://)[^/]*@", r"\1", url)


def parse_hosted_url(url: str) -> Hosted | None:
    """Split `url` into host, site and repository. For an SSH address, assume an HTTPS site on its real host."""
    url = expand_url(url)
    if "://" not in url and is_remote(url):
        url = "ssh://" + url.replace(":", "/", 1)
    try:
        parts = urlsplit(strip_credentials(url))
    except ValueError:
        raise SettingsError("That is not an address that `git clone` takes.") from None
    path = [part for part in parts.path.rstrip("/").removesuffix(".git").split("/") if part]
    if not parts.hostname or len(path) < 2:
        return None
    over_http = parts.scheme in ("http", "https")
    host = parts.hostname
    if "ssh" in parts.scheme and ":" not in host:
        alias = parts.netloc.rpartition("@")[2].partition(":")[0]  # unlike `hostname`, in the letter case of `Host`
        host = re.sub(r"^(alt)?ssh\.", "", resolve_ssh_host(alias).lower())
    site = f"{parts.scheme}://{parts.netloc}" if over_http else f"https://{host}"
    return Hosted(host=host, site="/".join([site, *path[:-2]]), repo="/".join(path[-2:]))


def _split_nested_address(hosted: Hosted, site: str) -> Hosted:
    """Return `hosted` with its whole path as `repo`, except for the path of `site`, which an SSH address lacks."""
    parts = urlsplit(hosted.site)
    repo = f"{parts.path}/{hosted.repo}".removeprefix(f"{urlsplit(site).path}/").lstrip("/")
    return hosted._replace(site=site or f"{parts.scheme}://{parts.netloc}", repo=repo)


def _make_guess(provider: Provider, hosted: Hosted, site: str) -> Guess | None:
    is_nested = provider.has_nested_owners
    hosted = _split_nested_address(hosted, site) if is_nested else hosted._replace(site=site or hosted.site)
    if not (provider.recognise and (match := provider.recognise(hosted))):
        return None
    if is_nested:
        hosted = hosted._replace(site=match.keys.get("endpoint", hosted.site), repo=match.keys.get("repo", hosted.repo))
    return Guess(match.fit, match.keys, hosted)


def recognise_trackers(hosted: Hosted, endpoint: str = "") -> dict[str, Guess]:
    """Return the guess of each tracker kind that recognises `hosted`, the most confident first.

    `endpoint` replaces the site that the address implies.
    """
    site = strip_credentials(endpoint).rstrip("/")
    guesses = {}
    for kind in plugins.list_kinds("trackers"):
        with suppress(SettingsError):  # a broken plugin is reported only when it is used
            if guess := _make_guess(plugins.load_kind("trackers", kind), hosted, site):
                guesses[kind] = guess
    return dict(sorted(guesses.items(), key=lambda pair: ("sure", "likely", "possible").index(pair[1].fit)))


def recognise_boards(directory: Path, fleet_directory: Path) -> dict[str, Mapping[str, str]]:
    """Return the keys for each tracker kind that finds a board in the working tree that contains `directory`."""
    root = os.fsdecode(_run_git(directory, "rev-parse", "--show-toplevel")).removesuffix("\n")
    boards = {}
    for kind in plugins.list_kinds("trackers") if root else ():
        with suppress(SettingsError):
            recognise = plugins.load_kind("trackers", kind).recognise_directory
            if recognise and (keys := recognise(Path(root), fleet_directory.resolve())):
                boards[kind] = keys
    return boards
