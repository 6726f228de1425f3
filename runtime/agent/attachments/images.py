"""Converts an attached image to one that model APIs accept."""

from collections.abc import Buffer
from contextlib import suppress
from io import BytesIO
from math import ceil
from typing import override

from PIL import Image as pillow
from PIL import ImageOps

from runtime.domain.model.attachments import Image

FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
"""No other decoder sees an attachment."""
MAX_PIXELS = 50_000_000
MAX_EDGE = 2000
MAX_IMAGE_BYTES = 1 << 20


class _BoundedOutput(BytesIO):
    """Stops an encoder with `OverflowError` as soon as its output exceeds `MAX_IMAGE_BYTES`."""

    @override
    def write(self, data: Buffer, /) -> int:
        count = super().write(data)
        if self.tell() > MAX_IMAGE_BYTES:
            raise OverflowError
        return count


def convert_image(content: bytes, *, with_block: bool = True) -> tuple[str, Image | None] | None:
    """Return the media type of `content` and its first frame within the limits, or None if it is no valid image.

    The frame is always encoded anew, so a provider never gets a file that only this decoder tolerates. Without
    `with_block`, it is only decoded.
    """
    try:
        with pillow.open(BytesIO(content), formats=FORMATS) as source:
            if source.width * source.height > MAX_PIXELS:
                return None
            media_type = "image/jpeg" if source.format == "MPO" else f"image/{str(source.format).lower()}"
            if media_type == "image/jpeg":  # its decoder skips the detail that a smaller size does not need
                scale = MAX_EDGE / max(source.size)
                source.thumbnail((ceil(source.width * scale), ceil(source.height * scale)), reducing_gap=1)
            if not with_block:
                source.load()
                return media_type, None
            frame = _flatten_frame(ImageOps.exif_transpose(source))
        frame.thumbnail((MAX_EDGE, MAX_EDGE))
        return media_type, _encode_frame(frame)
    except Exception:  # decoders raise many types for damaged data, such as SyntaxError and struct.error
        return None


def _flatten_frame(frame: pillow.Image) -> pillow.Image:
    """Return `frame` in RGB on a white background, without its metadata."""
    if frame.mode.startswith("I;16"):
        frame = frame.point(lambda value: value / 256)
    frame, background = frame.convert("RGBA"), pillow.new("RGB", frame.size, "white")
    background.paste(frame, mask=frame)
    return background


def _encode_frame(frame: pillow.Image) -> Image:
    """Prefer PNG, which keeps small text legible."""
    with suppress(OverflowError):
        frame.save(output := _BoundedOutput(), "PNG")
        return Image("image/png", output.getvalue())
    while True:
        with suppress(OverflowError):
            frame.save(output := _BoundedOutput(), "JPEG", quality=85)
            return Image("image/jpeg", output.getvalue())
        frame = ImageOps.scale(frame, 0.75)
