"""Pure functions on the addresses of git remotes."""

import posixpath
import re
from urllib.parse import urlsplit

_SCP_ADDRESS = re.compile(r"(?:[^@/]+@)?([^:/]+):(?!//)(.*)")
_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://[^/]*|[^:/]+:|")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def is_local(url: str) -> bool:
    return url.startswith(("/", "file://"))


def is_same_origin(url: str, other: str) -> bool:
    """Return True if both are HTTP addresses with the same scheme, host and port."""
    try:
        origins = {(p.scheme, p.hostname, p.port or _DEFAULT_PORTS.get(p.scheme)) for p in map(urlsplit, (url, other))}
    except ValueError:
        return False
    return is_http(url) and len(origins) == 1


def resolve_submodule_url(parent_url: str, url: str) -> str:
    """Return the address at which the fleet reads a submodule that `.gitmodules` lists with `url`.

    A relative address is resolved as git does. An SSH address on the host of an HTTP parent becomes an HTTP address,
    since that is the protocol for which the fleet has a credential.
    """
    prefix = (_PREFIX.match(parent_url) or [""])[0]
    if url.startswith(("./", "../")):
        return prefix + posixpath.normpath(posixpath.join(parent_url.removeprefix(prefix), url))
    ssh = re.fullmatch(r"ssh://(?:[^@/]+@)?([^:/]+)(?::\d+)?/(.*)", url) or _SCP_ADDRESS.fullmatch(url)
    if ssh and is_http(parent_url) and ssh[1].lower() == urlsplit(parent_url).hostname:
        parent_segments, path = parent_url.removeprefix(prefix).strip("/").split("/"), ssh[2].strip("/")
        return "/".join([prefix, *_find_site_segments(parent_segments, path.split("/")), path])
    return url


def _find_site_segments(parent_segments: list[str], segments: list[str]) -> list[str]:
    """Return the path under which a forge is served. An HTTP address has it, and the SSH path `segments` does not.

    Owners may be nested, so it ends at the owner that both repositories share, if there is one.
    """
    if segments[0] in parent_segments[:-1]:
        return parent_segments[: parent_segments.index(segments[0])]
    return parent_segments[:-2] if len(segments) == 2 else []


def resolve_fork_url(parent_url: str, fork_url: str) -> str:
    """Return the address of `Pull.fork_url` on the host of `parent_url`, so that the credential goes to no other."""
    if not fork_url.startswith("../"):
        fork_url = "../../" + "/".join(fork_url.rstrip("/").split("/")[-2:])
    return resolve_submodule_url(parent_url.rstrip("/"), fork_url)


def get_lfs_endpoint(url: str) -> str:
    """Return the address of the Git LFS server that git-lfs derives from the HTTP address `url`."""
    return url.rstrip("/").removesuffix(".git") + ".git/info/lfs"
