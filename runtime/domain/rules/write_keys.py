"""Idempotency keys for tracker writes."""

import hashlib


def compute_write_key(*parts: str) -> str:
    """Return a key that depends only on `parts`, so that a restart or another instance computes the same one."""
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]
