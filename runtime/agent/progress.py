"""Keeps the latest thought and the latest tool call of a run, for the tracker's agent session."""

from collections.abc import Sequence

from runtime.domain.model.agent_sessions import Activity
from runtime.domain.text.formatting import mask_secrets, truncate_text, truncate_to_line
from runtime.domain.text.signature import sanitize_text

MAX_THOUGHT_LENGTH = 1000
MAX_ACTION_LENGTH = 200
_MAX_BUFFER_LENGTH = 16_384
"""Much larger than what is shown, so that no secret is cut before it is masked."""


class ProgressBuffer:
    """Text counts once a tool call follows it. So it is complete, and is not the run's final message."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._kind = self._text = self._thought = self._action = ""

    def add_text(self, kind: str, text: str) -> None:
        """`kind` and `text` are those of `Listener.said`."""
        if kind in ("message", "thought"):
            previous = self._text if kind == self._kind else ""
            self._kind, self._text = kind, previous + text[: _MAX_BUFFER_LENGTH - len(previous)]
        elif kind == "tool":
            self._thought, self._action = self._text.strip() or self._thought, text[:_MAX_BUFFER_LENGTH]
            self._text = ""
        elif kind == "prompt":
            self._text = ""

    def take_activities(self) -> list[Activity]:
        """Return what is new since the last call, with secrets masked."""
        # Removing hidden text can join the parts of a secret, and escaping can alter one, so it is masked twice.
        thought, action = (
            mask_secrets(sanitize_text(mask_secrets(text, self._secrets)), self._secrets)
            for text in (self._thought, self._action)
        )
        self._thought = self._action = ""
        activities = (
            Activity("thought", truncate_text(thought, MAX_THOUGHT_LENGTH), is_progress=True),
            Activity("action", truncate_to_line(action, MAX_ACTION_LENGTH), is_progress=True),
        )
        return [activity for activity in activities if activity.text]
