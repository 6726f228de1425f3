"""Translates an agent's session updates into calls of the run's `Listener`."""

from acp.schema import (
    AgentMessageChunk,
    AgentThoughtChunk,
    SessionInfoUpdate,
    TextContentBlock,
    ToolCallProgress,
    ToolCallStart,
    Usage,
    UsageUpdate,
)

from adapters.executors.acp.usage import UsageMeter
from runtime.api import Listener, SavedSession

MAX_TEXT_LENGTH = 2**20
"""How many characters of one message are kept as the turn's text."""


class UpdateHandler:
    def __init__(self, listener: Listener, saved: SavedSession) -> None:
        self._listener = listener
        self._meter = UsageMeter(listener, saved)
        self.has_failed = False
        """Codex ends a failed turn like any other, with the error as its message."""
        self._open_calls: dict[str, str] = {}
        """The latest title of each tool call in progress, by its id."""
        self._chunks: list[str] = []
        self._length = 0
        self._message_id: str | None = None
        self._message_ended = False

    @property
    def text(self) -> str:
        """The last message of the turn."""
        return "".join(self._chunks)[:MAX_TEXT_LENGTH].strip()

    def begin_turn(self) -> None:
        self.has_failed = False
        self._chunks, self._length = [], 0

    def end_turn(self, usage: Usage | None) -> None:
        if self._open_calls:
            self._open_calls.clear()
            self._listener.busy(0)
        self._meter.end_turn(usage)

    def handle_update(self, update: object) -> None:
        match update:
            case AgentMessageChunk(content=TextContentBlock(text=text)):
                self._append_chunk(text, update.message_id)
                self._listener.said("message", text)
            case AgentThoughtChunk(content=TextContentBlock(text=text)):
                self._listener.said("thought", text)
            case ToolCallStart() | ToolCallProgress():
                self._track_tool_call(update)
            case UsageUpdate():
                self._meter.record_update(update)
            case SessionInfoUpdate(field_meta={"codex": {"threadStatus": {"type": "systemError"}}}):
                self.has_failed = True
                self.report_activity()
            case _:
                self.report_activity()

    def report_activity(self) -> None:
        """Reset the run's stall timeout, and report how many tool calls are in progress."""
        self._listener.busy(len(self._open_calls))

    def _append_chunk(self, text: str, message_id: str | None) -> None:
        if self._message_ended or message_id != self._message_id:
            self._chunks, self._length = [], 0
        self._message_ended, self._message_id = False, message_id
        if text and self._length < MAX_TEXT_LENGTH:
            self._chunks.append(text)
            self._length += len(text)

    def _track_tool_call(self, update: ToolCallStart | ToolCallProgress) -> None:
        is_start = isinstance(update, ToolCallStart)
        previous_title = self._open_calls.get(update.tool_call_id)
        title = update.title or previous_title or ""
        if is_start:
            self._message_ended = True
            self._listener.said("tool", update.title or update.kind or "tool")
        elif previous_title is not None and title != previous_title:
            # opencode starts a call with only the tool's name, and gives the command or the path in an update.
            self._listener.said("tool", title)
        if update.status in ("completed", "failed"):
            self._open_calls.pop(update.tool_call_id, None)
        elif is_start or update.status or previous_title is not None:
            self._open_calls[update.tool_call_id] = title
        self.report_activity()
