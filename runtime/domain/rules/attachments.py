"""The limits on attachments, their file names, and whether an image block caused a failure."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

from runtime.domain.model.items import Attachment
from runtime.domain.rules.failures import Diagnosis

MAX_FILE_BYTES, MAX_TOTAL_BYTES = 25 << 20, 100 << 20
MAX_FILE_COUNT = 20
MAX_SESSION_IMAGES = 10
"""Every model call repeats the session's images, and providers limit the size of a call."""
MAX_STEM_BYTES = 80
IMAGE_SUFFIXES = {
    "image/png": (".png",),
    "image/jpeg": (".jpg", ".jpeg"),
    "image/gif": (".gif",),
    "image/webp": (".webp",),
}
_IMAGE_ERROR = re.compile(r"(?<![a-z])(images?|vision|multi-?modal)(?![a-z])", re.IGNORECASE)


def compute_attachment_id(attachment: Attachment) -> str:
    return hashlib.sha256(attachment.url.encode(errors="surrogatepass")).hexdigest()[:10]


def sanitize_name(name: str) -> str:
    """Return `name` with only letters, digits, `.`, `-` and `_`, shortened before its suffix."""
    name = re.sub(r"[^\w.-]+|\.{2,}", "_", unicodedata.normalize("NFC", name)).strip("._-")
    match = re.search(r"(\.tar)?\.[A-Za-z0-9]{1,10}$", name)
    stem, suffix = (name[: match.start()], match[0]) if match else (name, "")
    return (stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore") or "file") + suffix


def build_file_name(attachment: Attachment, media_type: str | None) -> str:
    """Return a name that starts with the id of `attachment`. `media_type` is that of a valid image, or None.

    An agent's tools choose by the suffix what to send to the model as an image, so it must match the content.
    """
    name = f"{compute_attachment_id(attachment)}-{sanitize_name(attachment.name)}"
    if media_type:
        return name if name.lower().endswith(IMAGE_SUFFIXES[media_type]) else name + IMAGE_SUFFIXES[media_type][0]
    return f"{name}.bin" if any(name.lower().endswith(suffixes) for suffixes in IMAGE_SUFFIXES.values()) else name


def has_image_signature(content: bytes) -> bool:
    return content.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"))


def is_oversized(attachment: Attachment) -> bool:
    return (attachment.size or 0) > MAX_FILE_BYTES


def select_downloads(attachments: Sequence[Attachment]) -> list[str]:
    """Return the ids of the first `MAX_FILE_COUNT` of `attachments` that are not known to be too large."""
    return [compute_attachment_id(each) for each in attachments if not is_oversized(each)][:MAX_FILE_COUNT]


def is_image_failure(diagnosis: Diagnosis, error: Exception | None) -> bool:
    """Return True if images may have failed a session that has some. A text-only model's server may report HTTP 500."""
    return diagnosis.is_session_unusable or bool(_IMAGE_ERROR.search(f"{diagnosis.evidence} {error}"))
