"""Opens the WebSocket of a link, over TLS 1.3 in which both ends prove that they have `link.token`.

Both ends derive the same certificate from the token. A runner always presents it, and the coordinator trusts no other.
The coordinator presents it too, unless `link.cert_file` is set. That certificate says nothing about the token, so the
coordinator also proves the token in a response header, which only an authenticated runner can obtain.
"""

import hmac
import socket
import ssl
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from tempfile import NamedTemporaryFile
from typing import Any

import anyio
from aiohappyeyeballs import start_connection
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat
from websockets import InvalidMessage, InvalidStatus, Request, Response, Subprotocol
from websockets.asyncio.client import connect
from websockets.asyncio.server import Server, ServerConnection, serve

from adapters.executors.temporal.link import MAX_MESSAGE_BYTES, Link
from adapters.executors.temporal.options import LinkOptions, parse_address
from adapters.executors.temporal.timeouts import CLOSE_TIMEOUT, HEARTBEAT_INTERVAL, LINK_TIMEOUT
from runtime.api import SettingsError

SUBPROTOCOL = Subprotocol("boardmate-link-3")
PROOF_HEADER = "Boardmate-Proof"
_WEBSOCKET_OPTIONS: dict[str, Any] = {
    "compression": None,
    "max_size": MAX_MESSAGE_BYTES,
    "open_timeout": LINK_TIMEOUT,
    "ping_interval": HEARTBEAT_INTERVAL,
    "ping_timeout": LINK_TIMEOUT - HEARTBEAT_INTERVAL,
    "close_timeout": CLOSE_TIMEOUT,
}


class LinkEndpoint:
    """One end of the links of the pool `name`. Raises `SettingsError` if a file in `options` is unreadable."""

    def __init__(self, name: str, options: LinkOptions, token: bytes, *, is_server: bool) -> None:
        self._token = token
        self._context = context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        certificate, key = _derive_certificate(token)
        if is_server or not options.cert_file:
            context.check_hostname = False
            context.load_verify_locations(cadata=certificate.decode())
        if not (is_server and options.cert_file):
            with NamedTemporaryFile(buffering=0) as file:  # `ssl` loads a key only from a file
                file.write(certificate + key)
                context.load_cert_chain(file.name, password=_derive_secret(token, "password").hex())
        try:
            if options.cert_file and is_server:
                context.load_cert_chain(options.cert_file, options.key_file, password="")
            elif options.cert_file:
                context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | ssl.VERIFY_X509_STRICT
                context.load_verify_locations(options.ca_file) if options.ca_file else context.load_default_certs()
        except OSError as error:
            keys = "cert_file or key_file" if is_server else "ca_file"
            raise SettingsError(f"executors.{name}.link.{keys} cannot be read as PEM ({error.strerror}).") from None

    async def start_server(self, address: str, handle_link: Callable[[Link], Awaitable[None]]) -> Server:
        """Listen on `address`, and call `handle_link` for each authenticated runner."""

        def add_proof(_: ServerConnection, request: Request, response: Response) -> None:
            response.headers[PROOF_HEADER] = self._compute_proof(request)

        async def handle_connection(connection: ServerConnection) -> None:
            async with Link(connection) as link:
                await handle_link(link)

        return await serve(
            handle_connection,
            *parse_address("listen", address),
            ssl=self._context,
            subprotocols=[SUBPROTOCOL],
            process_response=add_proof,
            backlog=socket.SOMAXCONN,
            **_WEBSOCKET_OPTIONS,
        )

    async def connect(self, address: str) -> Link:
        """Return a link to the coordinator at `address`. Raise one of `LINK_ERRORS` with the cause."""
        addresses = await anyio.getaddrinfo(*parse_address("address", address), type=socket.SOCK_STREAM)
        sock = await start_connection(addresses, happy_eyeballs_delay=0.25)  # uvloop tries one address at a time
        try:
            connection = await connect(
                f"wss://{address}", sock=sock, ssl=self._context, subprotocols=[SUBPROTOCOL], **_WEBSOCKET_OPTIONS
            )
        except InvalidStatus as error:
            if error.response.status_code != 400:
                raise
            raise ConnectionError(f"the coordinator runs a version of Boardmate without {SUBPROTOCOL}") from None
        except (ssl.SSLError, InvalidMessage, ConnectionResetError) as error:
            raise ConnectionError(
                f"the handshake failed ({error}); check that both ends have the same link.token, the same TLS "
                "settings and the same version of Boardmate"
            ) from None
        assert connection.request and connection.response
        proof = "".join(connection.response.headers.get_all(PROOF_HEADER)).encode(errors="replace")
        if not hmac.compare_digest(proof, self._compute_proof(connection.request).encode()):
            connection.transport.abort()
            raise ConnectionError("the coordinator has a different link.token")
        return Link(connection)

    def _compute_proof(self, request: Request) -> str:
        return _derive_secret(self._token, f"proof {request.headers.get_all('Sec-WebSocket-Key')}").hex()


def _derive_secret(token: bytes, purpose: str) -> bytes:
    return hmac.digest(token, f"boardmate link {purpose}".encode(), "sha256")


def _derive_certificate(token: bytes) -> tuple[bytes, bytes]:
    """Return a self-signed certificate and its encrypted key, as PEM. Ed25519 signatures are deterministic."""
    key = Ed25519PrivateKey.from_private_bytes(_derive_secret(token, "key"))
    name = x509.Name.from_rfc4514_string("CN=Boardmate link")
    validity = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity).sign(key, None)
    encryption = BestAvailableEncryption(_derive_secret(token, "password").hex().encode())
    return certificate.public_bytes(Encoding.PEM), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption)
