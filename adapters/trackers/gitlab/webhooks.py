"""Verifies webhook deliveries, by GitLab's signing token or by its secret token."""

import binascii
import hmac
from base64 import b64decode, b64encode
from collections.abc import Mapping

from adapters.trackers.gitlab.api import GitLabApi

MAX_DELIVERY_AGE = 300
_SIGNING_TOKEN_PREFIX = "whsec_"


def _is_equal(expected: bytes, actual: str) -> bool:
    return hmac.compare_digest(expected, actual.encode(errors="replace"))


def has_valid_signature(headers: Mapping[str, str], body: bytes, signing_token: str, now: float) -> bool:
    """Verify a delivery as the Standard Webhooks specification describes."""
    timestamp = headers.get("webhook-timestamp", "")
    try:
        key = b64decode(signing_token.removeprefix(_SIGNING_TOKEN_PREFIX), validate=True)
        is_recent = abs(now - int(timestamp)) <= MAX_DELIVERY_AGE
    except binascii.Error, ValueError, OverflowError:
        return False
    message = f"{headers.get('webhook-id', '')}.{timestamp}.".encode(errors="replace") + body
    expected = b"v1," + b64encode(hmac.digest(key, message, "sha256"))
    signatures = headers.get("webhook-signature", "").split()
    return bool(key) and is_recent and any(_is_equal(expected, signature) for signature in signatures)


class Webhooks(GitLabApi):
    def authentic(self, headers: Mapping[str, str], body: bytes, secret: str) -> bool:
        if secret.startswith(_SIGNING_TOKEN_PREFIX):
            return has_valid_signature(headers, body, secret, self.http.now())
        return bool(secret) and _is_equal(secret.encode(), headers.get("x-gitlab-token", ""))
