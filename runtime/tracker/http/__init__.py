"""The HTTP client of the tracker adapters: error mapping, retries, rate limits, pagination and webhook signatures.

It owns no stored state, and imports only `runtime.domain` and `runtime.kernel`.
"""

from runtime.tracker.http.client import MAX_PAGES, Classifier, Http, RequestKind
from runtime.tracker.http.limits import Window
from runtime.tracker.http.reply import Reply
from runtime.tracker.http.security import build_path, verify_signature

__all__ = ["MAX_PAGES", "Classifier", "Http", "Reply", "RequestKind", "Window", "build_path", "verify_signature"]
