"""Resolves the aliases in a git remote's address: git's `insteadOf`, and a `Host` of the SSH configuration."""

import os
import re
import subprocess
from contextlib import suppress
from ipaddress import ip_address

from runtime.execution.git.addresses import is_http

COMMAND_TIMEOUT = 10


def _read_output(*command: str) -> str:
    """Return the output of `command`, which is empty if it fails."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_TIMEOUT)
        return "" if result.returncode else result.stdout.decode(errors="replace").strip()
    return ""


def expand_url(url: str) -> str:
    """Apply `url.<base>.insteadOf`. An HTTP `url` is kept: it names the site, unlike a mirror or an SSH host."""
    return url if is_http(url) else _read_output("git", "ls-remote", "--get-url", "--", url) or url


def resolve_ssh_host(host: str) -> str:
    """Return the name of the server to which git's SSH command connects for `host`. It opens no connection."""
    if not re.fullmatch(r"\w[\w.-]*", host):
        return host
    command = os.environ.get("GIT_SSH_COMMAND") or _read_output("git", "config", "core.sshCommand") or "ssh"
    configuration = _read_output("/bin/sh", "-c", f'{command} -G "$1"', "ssh", host)
    match = re.search(r"^hostname (\S+)$", configuration, re.MULTILINE)
    if match is None or ("." in host and _is_address(match[1])):  # a site's certificate is for its name
        return host
    return match[1]


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return host == "localhost"
