"""The certificate authorities that outgoing connections trust: the system's, and those in `CERTIFICATE_VARIABLES`.

On macOS the keychain verifies, through truststore. On Linux the distribution's bundle is loaded by path, because
OpenSSL's default is replaced by `SSL_CERT_FILE`, and is not the system's in a Python from conda.
"""

import os
import re
import ssl
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

lazy import certifi
lazy import truststore

CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PIP_CERT"),
)
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Alpine, Arch
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS, BSD
)
TRUST_ADVICE = "add its certificate authority to the system's store, or set SSL_CERT_FILE to that authority's PEM file"
_UNKNOWN_AUTHORITY = re.compile(
    r"self.signed certificate|unable to get (local )?issuer|unable to verify the first certificate"
    r"|certificate (is )?not trusted|certificate signer not trusted|signed by unknown authority"
    r"|server certificate verification failed",
    re.IGNORECASE,
)
"""The wording of OpenSSL, macOS, Go and GnuTLS."""
_PEM_BLOCK = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END (?:TRUSTED )?CERTIFICATE-----")
_bundle_files: dict[tuple[str, ...], IO[bytes]] = {}


def get_tls_context(variables: Mapping[str, str] = os.environ) -> ssl.SSLContext:
    """Return the context for a client connection. It is shared, so the caller must not change what it trusts."""
    return _create_context(_find_system_bundle(), list_extra_authorities(variables))


def get_bundle_path(variables: Mapping[str, str] = os.environ) -> str:
    """Return a PEM file with the same authorities, for a library or program that takes no context."""
    paths = (_find_system_bundle(), *list_extra_authorities(variables))
    if len(paths) == 1:
        return paths[0]
    if paths not in _bundle_files or not os.path.exists(_bundle_files[paths].name):  # the system may clean TMPDIR
        blocks: dict[bytes, None] = {}
        for path in _list_files(paths):
            with suppress(OSError):
                blocks |= dict.fromkeys(_PEM_BLOCK.findall(Path(path).read_bytes()))
        file = NamedTemporaryFile(prefix="boardmate-", suffix=".pem", buffering=0)  # noqa: SIM115
        file.write(b"\n".join(blocks) + b"\n")
        _bundle_files[paths] = file  # it is deleted when the process exits
    return _bundle_files[paths].name


def list_extra_authorities(variables: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """Return the existing files and directories that `variables` add to the system's store."""
    paths = (os.path.realpath(path) for name in CERTIFICATE_VARIABLES if (path := variables.get(name)))
    system_bundle = _find_system_bundle()
    return tuple(dict.fromkeys(path for path in paths if path != system_bundle and os.path.exists(path)))


def add_trust_advice(message: str) -> str:
    """Return the error `message`, followed by the remedy if it is about an untrusted certificate."""
    return f"{message.rstrip('.')}; {TRUST_ADVICE}" if _UNKNOWN_AUTHORITY.search(message) else message


def _find_system_bundle() -> str:
    """A system without a store, such as a minimal container, gets Mozilla's authorities."""
    paths = (*SYSTEM_BUNDLES, ssl.get_default_verify_paths().openssl_cafile)
    return os.path.realpath(next(filter(os.path.isfile, paths), None) or certifi.where())


@cache
def _create_context(system_bundle: str, extra_paths: tuple[str, ...]) -> ssl.SSLContext:
    """Cached, because loading the certificates takes tens of milliseconds."""
    context: ssl.SSLContext
    if sys.platform == "darwin":
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        extra_paths = tuple(_list_files(extra_paths))  # OpenSSL loads a directory on demand, so the keychain misses it
    else:
        context = ssl.create_default_context(cafile=system_bundle)
    for path in extra_paths:
        with suppress(OSError):  # the programs that these variables are for skip an unreadable file too
            context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
    return context


def _list_files(paths: Iterable[str]) -> list[str]:
    """Replace each directory of `paths` by its certificates, which OpenSSL names by their hash."""
    return [
        str(file) for path in map(Path, paths) for file in (sorted(path.glob("*.[0-9]")) if path.is_dir() else [path])
    ]
