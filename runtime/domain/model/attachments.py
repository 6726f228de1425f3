"""What a job remembers of its attachments, and an image in the form that a model takes."""

from msgspec import Struct


class AttachmentState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The ids are from `compute_attachment_id`."""

    offered_ids: tuple[str, ...] | None = None
    """The description's attachments when they were first listed. No label authorizes an outsider's later ones."""
    session_ids: tuple[str, ...] = ()
    """The attachments that the session was given."""
    image_count: int = 0
    """The image blocks in the session."""
    are_images_refused: bool = False
    """A run failed because of an image block, so later runs get images only as files."""


class Image(Struct, frozen=True):
    media_type: str
    content: bytes
