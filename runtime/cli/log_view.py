"""An item's log: the fleet's decisions and the transcripts of its runs, in chronological order."""

import time
from collections.abc import Iterator

from msgspec import Struct
from rich.text import Text

from runtime.cli import terminal
from runtime.cli.client import FleetClient
from runtime.control.requests import GetItem, GetTranscript
from runtime.control.views import ItemDetail, TimelineEvent, TranscriptPage
from runtime.domain.text.formatting import format_count

POLL_INTERVAL = 0.5
_STYLES = {"fleet": "bold", "thought": "dim italic", "tool": "cyan", "call": "cyan", "stderr": "red", "prompt": "dim"}


class LogEntry(Struct, frozen=True):
    at: float
    kind: str
    text: str
    run: str = ""


def read_log(client: FleetClient, item: str | None, run: str | None, *, follow: bool) -> Iterator[LogEntry]:
    """Yield the entries of `item` or of `run`. Only one page of a transcript is in memory at a time."""
    seen_events: set[TimelineEvent] = set()
    offsets: dict[str, int | None] = {run: 0} if run else {}  # None once the whole transcript is read
    while True:
        timeline = client.send_request(GetItem(item), ItemDetail).timeline if item else []
        events, seen_events = [event for event in timeline if event not in seen_events], set(timeline)
        offsets |= {event.run: 0 for event in events if event.run and event.run not in offsets}
        for run_id in offsets:
            while (offset := offsets[run_id]) is not None:
                page = client.send_request(GetTranscript(run_id, offset), TranscriptPage)
                for line in page.lines:
                    while events and events[0].at <= line.at:
                        yield _convert_event(events.pop(0))
                    yield LogEntry(line.at, line.kind, line.text, run_id)
                offsets[run_id] = page.offset if page.running or page.more else None
                if not page.more:
                    break
        yield from map(_convert_event, events)
        if not follow:
            return
        time.sleep(POLL_INTERVAL)


def _convert_event(event: TimelineEvent) -> LogEntry:
    subject = " ".join(filter(None, (event.agent, event.what)))
    return LogEntry(event.at, "fleet", ": ".join(filter(None, (subject, event.why))), event.run)


def print_log(entries: Iterator[LogEntry], *, show_prompts: bool) -> None:
    console, entry = terminal.create_console(), None
    for entry in entries:
        is_hidden = entry.kind == "prompt" and not show_prompts
        text = f"({format_count(len(entry.text), 'character')}; --prompts shows them)" if is_hidden else entry.text
        margin = f"{terminal.format_time(entry.at)}  {terminal.render_line(entry.kind).plain:<7}  "
        for line in terminal.render_text(text, _STYLES.get(entry.kind, "")).split():
            console.print(Text.assemble((margin, "dim"), line), soft_wrap=True)
            margin = " " * len(margin)
    if entry is None:
        console.print("Nothing has been logged for it.")
