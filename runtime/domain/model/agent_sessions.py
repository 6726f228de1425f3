"""Agent sessions: a tracker's own view of an agent's work on one item. They are unrelated to an executor's sessions."""

from typing import Literal

from msgspec import Struct


class SessionEvent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An action in one of the credential's sessions. The text of a prompt arrives separately, as a `Comment`."""

    id: str
    """The same whenever the feed repeats the event."""
    kind: Literal["opened", "prompted", "stopped"]
    session_id: str
    item_id: str
    author: str
    author_can_write: bool | None = None
    created_at: float


class Activity(Struct, frozen=True, omit_defaults=True):
    """One entry of a session. After a `question`, `response` or `error`, the session waits for a person."""

    kind: Literal["thought", "action", "question", "response", "error"]
    text: str
    options: tuple[str, ...] = ()
    """For a `question`. The choice of one must arrive as a comment with only its text, or its number from 1."""
    is_transient: bool = False
    """For a `thought`: the next activity replaces it."""
    is_progress: bool = False
    """It is output of the agent's run, and no change of state. An adapter may omit it."""


class SessionStep(Struct, frozen=True):
    title: str
    state: Literal["pending", "started", "completed", "canceled"]


class SessionDetails(Struct, frozen=True, omit_defaults=True):
    """What a session shows beside its activities."""

    pull_url: str = ""
    steps: tuple[SessionStep, ...] = ()
    """The steps of the item's approved plan."""
