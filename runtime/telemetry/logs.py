"""Logs: plain lines on a terminal, JSON lines anywhere else. Configured secrets are masked in both."""

import json
import logging
import sys
import time
from collections.abc import MutableMapping, Sequence
from typing import Any, Literal, TextIO

import structlog

from runtime.domain.text.formatting import mask_secrets, remove_invisible_characters

Style = Literal["auto", "text", "json"]
_COLOURS = {"warning": "33", "error": "31"}
_ERASE_LINE, _BAR_WIDTH = "\r\x1b[K", 20


class Renderer:
    def __init__(self, stream: TextIO, style: Style) -> None:
        self.secrets: Sequence[str] = ()
        self._is_terminal = stream.isatty()
        self._is_json = style == "json" or (style == "auto" and not self._is_terminal)
        self._stream = stream
        self._frame_count = 0
        """How often the progress bar was drawn since the last line."""

    def __call__(self, logger: object, level: str, event: MutableMapping[str, Any]) -> str:
        if "synced" in event and self._is_terminal and not self._is_json:
            self._draw_progress(event["synced"])
            raise structlog.DropEvent
        erase, self._frame_count = _ERASE_LINE if self._frame_count else "", 0
        return erase + self._render_line(level, event)

    def _draw_progress(self, item_count: int) -> None:
        """No feed reports a total, so the bar is indeterminate."""
        bar = "".join("=" if (index - 2 * self._frame_count) % _BAR_WIDTH < 6 else " " for index in range(_BAR_WIDTH))
        self._frame_count += 1
        self._stream.write(f"{_ERASE_LINE}First sync [{bar}] {item_count:,} items")
        self._stream.flush()

    def _render_line(self, level: str, event: MutableMapping[str, Any]) -> str:
        level = "error" if level == "exception" else level
        if self._is_json:
            at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            fields = {"time": at, "level": level, **event}
            # Not msgspec, which raises for a lone surrogate. Standard error writes one as its JSON escape.
            return mask_secrets(
                json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=str), self.secrets
            )
        subject = " ".join(str(event.pop(name)) for name in ("agent", "item") if name in event)
        message, trace = event.pop("event"), event.pop("exception", "")
        extra_fields = "".join(f" {name}={value}" for name, value in event.items())
        text = mask_secrets(f"{message}{extra_fields}\n{trace}".rstrip(), self.secrets)
        text = remove_invisible_characters(text).replace("\n", "\n" + " " * 10)
        subject = self._apply_colour(remove_invisible_characters(subject), "1") + "  " if subject else ""
        timestamp = self._apply_colour(time.strftime("%H:%M:%S"), "2")
        return f"{timestamp}  {subject}{self._apply_colour(text, _COLOURS.get(level))}"

    def _apply_colour(self, text: str, colour: str | None) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if colour and self._is_terminal else text


class _ForwardingHandler(logging.Handler):
    """Libraries' warnings pass through the same masking."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(record.getMessage(), library=record.name, exc_info=record.exc_info)


def mask_configured_secrets(text: str) -> str:
    """Return `text` without the secrets that the configured renderer masks."""
    renderers = (each for each in structlog.get_config()["processors"] if isinstance(each, Renderer))
    return mask_secrets(text, (secret for renderer in renderers for secret in renderer.secrets))


def configure_logging(style: Style = "auto", stream: TextIO | None = None) -> Renderer:
    """Set `secrets` on the result once the fleet file is read."""
    renderer = Renderer(stream or sys.stderr, style)
    structlog.configure(
        processors=[structlog.processors.format_exc_info, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(stream or sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_ForwardingHandler()], level=logging.WARNING, force=True)
    return renderer
