"""The pool's table in the fleet file, and the link's token."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from runtime.api import SettingsError
from runtime.domain.model.settings import Settings, Table
from runtime.domain.rules.hosts import parse_ip_address

MIN_TOKEN_LENGTH = 16


def parse_address(key: str, address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    raise ValueError(f'{key} must be a host and a port, such as "127.0.0.1:9465", not {address!r}')


def is_loopback(host: str) -> bool:
    """Stricter than `classify_host`, which includes wildcard addresses: a server on one is reachable remotely."""
    return address.is_loopback if (address := parse_ip_address(host)) else host == "localhost"


class LinkOptions(Table, frozen=True, kw_only=True):
    """The connection from each run's host to the coordinator."""

    listen: str = "127.0.0.1:9465"
    address: str = ""
    """Where runners reach the coordinator. Defaults to `listen`."""
    token: str = ""
    cert_file: Path | None = None
    key_file: Path | None = None
    ca_file: Path | None = None
    """The CA that runners verify `cert_file` with. Defaults to the system's."""
    plaintext: bool = False
    """Allows omitting `cert_file` off loopback. The link then uses the certificate derived from `token`."""

    def __post_init__(self) -> None:
        hosts = [parse_address("listen", self.listen)[0], parse_address("address", self.address or self.listen)[0]]
        if hosts[1] in ("0.0.0.0", "::"):
            raise ValueError('address must say where runners reach the coordinator, such as "fleet.example.org:9465"')
        if not (self.cert_file or self.plaintext or all(map(is_loopback, hosts))):
            raise ValueError("cert_file is needed off loopback; on a network that you trust, set plaintext = true")
        if self.key_file and not self.cert_file:
            raise ValueError("cert_file is needed beside key_file")


class Options(Table, frozen=True, kw_only=True):
    runs: str
    """The executor that a runner starts."""
    address: str = "127.0.0.1:7233"
    namespace: Annotated[str, Meta(min_length=1)] = "default"
    task_queue: Annotated[str, Meta(min_length=1)] = "boardmate"
    api_key: str = ""
    tls: bool | None = None
    """Defaults to True if `api_key` or any of the files is set."""
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    link: LinkOptions = LinkOptions()

    def __post_init__(self) -> None:
        parse_address("address", self.address)


def load_link_token(settings: Settings, name: str) -> bytes:
    """Return the pool's token. On loopback it defaults to a file in `state_dir`, which agents cannot read."""
    link: LinkOptions = settings.executors[name].options.link
    if len(link.token) >= MIN_TOKEN_LENGTH:
        for other in settings.executors.values():
            if link.token in (*other.set_env.values(), *map(os.environ.get, other.env)):
                raise SettingsError(f"executors.{other.name} gives agents executors.{name}.link.token; remove it.")
        return link.token.encode()
    if link.token or not is_loopback(parse_address("listen", link.listen)[0]):
        raise SettingsError(
            f"executors.{name}.link.token must be a secret of {MIN_TOKEN_LENGTH} characters or more, the same for the "
            'coordinator and its runners; write token = "$BOARDMATE_POOL_TOKEN".'
        )
    path = settings.state_dir / "pool-token"
    settings.state_dir.mkdir(0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=settings.state_dir, buffering=0) as temporary_file, suppress(FileExistsError):
        temporary_file.write(secrets.token_hex().encode())
        os.link(temporary_file.name, path)
    return path.read_bytes()
