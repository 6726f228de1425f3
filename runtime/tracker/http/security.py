"""Handles untrusted input: escapes URL path segments and verifies webhook signatures."""

import hmac
from urllib.parse import quote

from runtime.domain.errors import NotFound


def build_path(*segments: str | int) -> str:
    """Percent-encode and join `segments`, so that none can add a segment, traverse upwards or start a query."""
    for segment in segments:
        if segment in ("", ".", ".."):
            raise NotFound(f"{segment!r} is not a valid name.")
    return "/".join(quote(str(segment), safe="") for segment in segments)


def verify_signature(secret: str, body: bytes, signature: str | None, prefix: str = "") -> bool:
    """Return True if `signature` is `prefix` plus the hex HMAC-SHA256 of `body`, and `secret` is not empty."""
    expected = prefix + hmac.new(secret.encode(), body, "sha256").hexdigest()
    return bool(secret) and hmac.compare_digest(expected.encode(), (signature or "").encode(errors="replace"))
