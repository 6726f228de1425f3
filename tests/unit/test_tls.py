"""Each kind of outgoing connection, against a TLS server on loopback whose certificate has a private authority."""

import os
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from adapters.trackers.jira.mcp_session import open_session
from runtime import tls
from runtime.api import Connection, Http, TrackerError
from runtime.execution.gateway.dialer import Dialer, describe_network_error
from runtime.execution.git.command import Git
from runtime.execution.git.failures import classify_failure
from runtime.telemetry.nudges import send_nudge

pytestmark = pytest.mark.anyio


def create_certificates(directory):
    """Write `authority.pem`, and `server.pem` with a certificate for 127.0.0.1 and its key."""
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority, server = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("Example authority", "server"))
    validity = datetime.now(UTC) - timedelta(1), datetime.now(UTC) + timedelta(1)

    def sign_certificate(name, key, *extensions):
        builder = x509.CertificateBuilder(authority, name, key.public_key(), x509.random_serial_number(), *validity)
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    usage = x509.KeyUsage(*[False] * 5, True, True, False, False)
    (directory / "authority.pem").write_bytes(
        sign_certificate(authority, authority_key, x509.BasicConstraints(True, None), usage)
    )
    (directory / "server.pem").write_bytes(
        sign_certificate(server, server_key, x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]))
        + server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    create_certificates(directory := tmp_path_factory.mktemp("tls"))
    create_certificates(other_directory := tmp_path_factory.mktemp("tls"))
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            requests.append(self.path)
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        do_POST = do_GET

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.socket = context.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(
            url=f"https://127.0.0.1:{listener.server_port}",
            authority=str(directory / "authority.pem"),
            other_authority=str(other_directory / "authority.pem"),
            requests=requests,
        )
        listener.shutdown()


@pytest.fixture(autouse=True)
def clear_variables(monkeypatch):
    for name in tls.CERTIFICATE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


async def request_as_tracker(url, _):
    async with Http(Connection(name="main", options=None), url, {}) as http:
        try:
            await http.request("POST", "")
        except TrackerError as error:
            return str(error)


async def request_as_mcp_client(url, _):
    options = SimpleNamespace(command=(), email="")
    async with open_session(Connection(name="main", options=options, endpoint=url)) as session:
        with pytest.raises(TrackerError) as caught:  # the server does not speak MCP
            await session.list_tools()
    return str(caught.value)


async def request_as_gateway(url, _):
    async with httpx.AsyncClient(verify=Dialer(os.environ).tls_context) as http:
        try:
            await http.get(url)
        except httpx.ConnectError as error:
            return describe_network_error(error)


async def request_as_nudge(url, _):
    return await send_nudge([url.replace("https", "jsons")], "Title", "Body")


async def request_as_git(url, directory):
    return str(classify_failure("ls-remote", (await Git.for_fleet(directory).try_run("ls-remote", url)).errors))


@pytest.mark.parametrize("store", ["system", "variable", "neither"])
@pytest.mark.parametrize(
    "send_request", [request_as_tracker, request_as_mcp_client, request_as_gateway, request_as_nudge, request_as_git]
)
async def test_private_authority_is_trusted_or_the_remedy_is_named(server, monkeypatch, tmp_path, send_request, store):
    monkeypatch.setattr(tls, "SYSTEM_BUNDLES", [server.authority if store == "system" else server.other_authority])
    monkeypatch.setenv("SSL_CERT_FILE", server.authority if store == "variable" else server.other_authority)
    server.requests.clear()
    error = await send_request(server.url, tmp_path) or ""
    assert (bool(server.requests), tls.TRUST_ADVICE in error) == (store != "neither", store == "neither"), error


async def test_other_certificate_errors_get_no_trust_advice(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", server.authority)
    error = await request_as_tracker(server.url.replace("127.0.0.1", "localhost"), None)
    assert "mismatch" in error and tls.TRUST_ADVICE not in error


def test_bundle_has_each_authority_once_and_no_key(server, monkeypatch, tmp_path):
    monkeypatch.setattr(tls, "SYSTEM_BUNDLES", [server.other_authority])
    assert tls.get_bundle_path({"SSL_CERT_FILE": str(tmp_path / "missing.pem")}) == server.other_authority
    (tmp_path / "0123abcd.0").symlink_to(server.authority)
    variables = {"SSL_CERT_DIR": str(tmp_path), "SSL_CERT_FILE": server.authority}
    variables["PIP_CERT"] = server.authority.replace("authority.pem", "server.pem")
    text = Path(tls.get_bundle_path(variables)).read_text()
    assert text.count("BEGIN CERTIFICATE") == 3
    assert "PRIVATE KEY" not in text
