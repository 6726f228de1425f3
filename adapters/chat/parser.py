"""Parses a thread's messages into an item and its comments, and turns a change into field updates."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from msgspec.structs import replace

from adapters.chat import commands
from adapters.chat.frames import (
    FieldUpdate,
    Frame,
    HeadFrame,
    PartFrame,
    StateCard,
    append_frame,
    collect_parts,
    parse_frame,
)
from adapters.chat.quotes import append_quotes
from adapters.chat.transport import Message, Reaction
from runtime.api import Change, Comment, Item, Labels, Rejected, StateType, Thread, normalize_name, truncate_to_line
from runtime.domain.text.mentions import find_mentions
from runtime.domain.text.titles import format_announcement_title, parse_title

STATE_NAMES: dict[StateType, str] = {
    "unstarted": "Todo",
    "started": "In Progress",
    "completed": "Done",
    "canceled": "Cancelled",
}
STATE_BY_REACTION: dict[Reaction, StateType] = {"done": "completed", "canceled": "canceled"}
MAX_TITLE_BYTES = 240
_UPDATE_ORDER = attrgetter("effective_at", "sequence")
type _Opening = tuple[str, str, list[FieldUpdate]]
"""An item's title, body and initial updates."""


@dataclass(frozen=True)
class ThreadParser:
    bot_id: str
    trusted: frozenset[str]
    """Normalized account ids."""
    labels: Labels

    def get_frame(self, message: Message) -> Frame | None:
        """Return the frame of `message` if its author is this bot, or another fleet's bot that is trusted."""
        is_trusted = message.author == self.bot_id or (message.is_from_bot and self._has_trusted_author(message))
        return parse_frame(message.text)[1] if is_trusted else None

    def parse_thread(self, messages: Sequence[Message]) -> Thread | None:
        """Return the item and comments in `messages`, which start with the root, or None if none opens an item."""
        if (opening := self._find_opening(messages)) is None:
            return None
        opener, (title, body, initial_updates) = opening
        root, updates, comments = messages[0], self._list_card_updates(messages), []
        if not updates:  # if somebody deleted the card, finished work must not be offered again
            states = (state for reaction, state in STATE_BY_REACTION.items() if reaction in root.reactions)
            initial_updates += [FieldUpdate("state", state) for state in states]
        for message in messages:
            command = self._parse_command(message)
            if command and command.name != "blocker":
                effects = commands.to_updates(command, self.labels) if message.created_at > opener.created_at else []
                updates += [replace(update, effective_at=message.created_at) for update in effects]
                text = append_quotes(command.remaining_text, message)
                comments += [_build_comment([message], text)] if text else []
            elif message is not opener and (comment := self._parse_comment(message, messages)):
                comments.append(comment)
        item = Item(
            id=root.item_id,
            identifier=root.id,
            uid=root.item_id,
            title=title,
            body=append_quotes(body, opener),
            state=STATE_NAMES["unstarted"],
            state_type="unstarted",
            author=opener.author,
            comment_count=len(comments),
            created_at=opener.created_at,
            updated_at=max(message.updated_at for message in messages),
            url=root.url,
        )
        return Thread(_apply_updates(item, [*initial_updates, *sorted(updates, key=_UPDATE_ORDER)]), tuple(comments))

    def find_opener(self, messages: Sequence[Message]) -> Message | None:
        """Return the message that holds the item's description."""
        return opening[0] if (opening := self._find_opening(messages)) else None

    def list_releases(self, messages: Sequence[Message]) -> frozenset[tuple[float, int]]:
        """Return the position of each command or card update in `messages` that lifts a hold."""
        updates = self._list_card_updates(messages)
        for message in messages:
            if command := self._parse_command(message):
                effects = commands.to_updates(command, self.labels)
                updates += [replace(update, effective_at=message.created_at) for update in effects]
        hold = normalize_name(self.labels.hold)
        removals = (update for update in updates if update.kind == "label" and not update.is_set)
        return frozenset(_UPDATE_ORDER(update) for update in removals if normalize_name(update.value) == hold)

    def render_card(self, messages: Sequence[Message], item: Item, updates: Sequence[FieldUpdate]) -> str:
        """Return the text of the bot's state card with `updates` added."""
        previous = self._list_card_updates(messages)
        human_times = (message.created_at for message in messages if not message.is_from_bot)
        effective_at = max([0.0, *(update.effective_at for update in previous), *human_times])
        sequence = max((update.sequence for update in previous), default=0) + 1
        own_updates = self._list_card_updates(message for message in messages if message.author == self.bot_id)
        own_updates.sort(key=_UPDATE_ORDER)
        own_updates += [replace(update, effective_at=effective_at, sequence=sequence) for update in updates]
        latest = {(each.kind, each.kind == "label" and normalize_name(each.value)): each for each in own_updates}
        item = _apply_updates(item, updates)
        words = [item.state, *(f"`{label}`" for label in item.labels), *(f"@{name}" for name in item.assignees)]
        return append_frame(" · ".join(words), StateCard(tuple(latest.values())))

    def _list_card_updates(self, messages: Iterable[Message]) -> list[FieldUpdate]:
        cards = (frame for frame in map(self.get_frame, messages) if isinstance(frame, StateCard))
        return [update for card in cards for update in card.updates]

    def is_opener(self, message: Message) -> bool:
        """Return True if `message` opens an item, or will once its other parts are posted."""
        if isinstance(frame := self.get_frame(message), HeadFrame):
            return frame.initial_updates is not None
        return bool(self._parse_opener(message, ()))

    def get_reaction(self, item: Item) -> Reaction | None:
        labels = self.labels
        if not item.open:
            return "done" if item.state_type == "completed" else "canceled"
        if item.has(labels.tracking):
            return "blocker" if item.has(labels.ci_blocker) else None
        ranked: dict[Reaction, str]
        ranked = {"held": labels.hold, "asking": labels.needs_input, "review": labels.review, "working": labels.claimed}
        return next((reaction for reaction, label in ranked.items() if item.has(label)), None)

    def _has_trusted_author(self, message: Message) -> bool:
        return normalize_name(message.author) in self.trusted

    def _is_from_trusted_person(self, message: Message) -> bool:
        return not message.is_from_bot and message.author != self.bot_id and self._has_trusted_author(message)

    def _parse_command(self, message: Message) -> commands.Command | None:
        is_trusted = self._is_from_trusted_person(message)
        return commands.parse_command(commands.to_markdown(message.text), self.bot_id) if is_trusted else None

    def _find_opening(self, messages: Sequence[Message]) -> tuple[Message, _Opening] | None:
        return next(((each, opening) for each in messages if (opening := self._parse_opener(each, messages))), None)

    def _parse_opener(self, message: Message, messages: Sequence[Message]) -> _Opening | None:
        frame, labels = self.get_frame(message), self.labels
        updates = frame.initial_updates if isinstance(frame, HeadFrame) else None
        if updates is not None and (parts := collect_parts(message, messages)):
            title, _, body = _join_text(parts).partition("\n\n")
            return title, body, list(updates)
        if not self._is_from_trusted_person(message):
            return None
        if command := self._parse_command(message):
            if command.name != "blocker":
                return None
            title, body = command.argument or "CI is broken", command.remaining_text
            title = title if parse_title(title) else format_announcement_title("OPS", title, MAX_TITLE_BYTES)
            return title, body, [FieldUpdate("label", labels.tracking), FieldUpdate("label", labels.ci_blocker)]
        text = commands.to_markdown(message.text)
        if normalize_name(self.bot_id) not in find_mentions(text).at:
            return None
        body = commands.strip_bot_mention(text, self.bot_id)
        default_title = "A request about another message" if message.quotes else "A request in a thread"
        title = truncate_to_line(body.partition("\n")[0], 120) or default_title
        return title, body, [FieldUpdate("label", label) for label in (labels.ready, *commands.find_repo_labels(body))]

    def _parse_comment(self, message: Message, messages: Sequence[Message]) -> Comment | None:
        frame = self.get_frame(message)
        if isinstance(frame, HeadFrame):
            parts = collect_parts(message, messages)
            return _build_comment(parts, _join_text(parts)) if parts else None
        if isinstance(frame, StateCard | PartFrame):
            return None
        text = append_quotes(message.text if message.is_from_bot else commands.to_markdown(message.text), message)
        return _build_comment([message], text) if text else None


def _build_comment(parts: Sequence[Message], body: str) -> Comment:
    head = parts[0]
    return Comment(
        id=head.id,
        item_id=head.item_id,
        author=head.author,
        body=body,
        position=head.created_at,
        created_at=head.created_at,
        updated_at=max(part.updated_at for part in parts),
        author_is_bot=head.is_from_bot,
        url=head.url,
    )


def _join_text(parts: Iterable[Message]) -> str:
    return "".join(parse_frame(message.text)[0] for message in parts)


def _apply_updates(item: Item, updates: Iterable[FieldUpdate]) -> Item:
    labels = {normalize_name(label): label for label in item.labels}
    for update in updates:
        if update.kind == "assignees":
            item = replace(item, assignees=tuple(update.value.split()))
        elif update.kind == "state":
            state = next((state for state in STATE_NAMES if state == update.value), item.state_type)
            item = replace(item, state_type=state, state=STATE_NAMES[state])
        elif update.is_set:
            labels.setdefault(normalize_name(update.value), update.value)
        else:
            labels.pop(normalize_name(update.value), None)
    return replace(item, labels=tuple(labels.values()))


def compute_updates(item: Item, change: Change) -> list[FieldUpdate]:
    """Return the updates that apply `change` to `item`, omitting those that would change nothing."""
    removed = set(map(normalize_name, change.remove_labels))
    added = (name for name in change.add_labels if not item.has(name) and normalize_name(name) not in removed)
    updates = [FieldUpdate("label", name) for name in added]
    updates += [FieldUpdate("label", name, is_set=False) for name in change.remove_labels if item.has(name)]
    if change.assignees is not None and change.assignees != item.assignees:
        updates.append(FieldUpdate("assignees", " ".join(change.assignees)))
    state = change.state_type or item.state_type
    if change.state is not None:
        state = _parse_state(change.state)
    elif state == "started" and not item.open:
        state = item.state_type
    state = state if state in STATE_NAMES else "unstarted"
    return updates if state == item.state_type else [*updates, FieldUpdate("state", state)]


def _parse_state(text: str) -> StateType:
    for state_type, name in STATE_NAMES.items():
        if normalize_name(text) in (state_type, normalize_name(name)):
            return state_type
    raise Rejected(f"There is no state {text!r}; the states are {', '.join(STATE_NAMES.values())}.")
