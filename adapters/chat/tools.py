"""The agent tools of a chat tracker. Results have an untrusted account's text only where a trusted one quotes it."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from adapters.chat import commands, frames
from adapters.chat.client import ChatClient
from adapters.chat.quotes import append_quotes
from runtime.api import (
    Arguments,
    BoardmateError,
    ItemName,
    Result,
    Run,
    Tool,
    TrackerSettings,
    named_item,
    tool,
    tracker_pack,
    truncate_text,
    truncate_to_line,
)
from runtime.domain.text import signature

MAX_MESSAGE_LENGTH = 4_000
Limit = Annotated[int, Meta(ge=1, le=100, description="How many of the newest messages to return.")]


class ReadThread(Arguments, frozen=True):
    item: ItemName = ""
    limit: Limit = 50


class UserInfo(Arguments, frozen=True):
    user: Annotated[str, Meta(min_length=1, description="An account's id, as in a message's author.")]


class ChannelContext(Arguments, frozen=True):
    limit: Limit = 20


def pack(name: str, settings: TrackerSettings) -> Sequence[Tool]:
    chat_tools = [tool(call, name=f"{name}_{call.__name__}") for call in (read_thread, user_info, channel_context)]
    return [*tracker_pack(name, settings, only=("update_status", "comment", "query")), *chat_tools]


async def read_thread(run: Run, arguments: ReadThread) -> Result:
    """Reads an item and the team's replies in its thread: the newest, oldest first."""
    board = run.board
    if (entry := await board.read((await named_item(run, arguments.item)).item.id)) is None:
        raise BoardmateError("The item has been deleted.")
    item = entry.item
    notes = [note for note in board.mirror.notes(item.id) if note.text and note.source != "outsider"]
    return {
        "identifier": item.identifier,
        "title": item.title,
        "body": item.body,
        "author": item.author,
        "state": item.state,
        "labels": list(item.labels),
        "url": item.url,
        "messages": [
            {"author": note.author, "agent": note.handle, "at": note.created_at, "text": note.text}
            for note in notes[-arguments.limit :]
        ],
        "earlier": max(len(notes) - arguments.limit, 0),
    }


async def user_info(run: Run, arguments: UserInfo) -> Result:
    """Looks up who an account is, and whether it is trusted."""
    account = await _get_client(run).transport.fetch_account(arguments.user.strip().removeprefix("@"))
    trusted = await run.board.trusts(account.id, None)
    names = {"name": truncate_to_line(account.name, 200), "display_name": truncate_to_line(account.display_name, 200)}
    return {"id": account.id, "is_bot": account.is_bot, "trusted": trusted, **(names if trusted else {})}


async def channel_context(run: Run, arguments: ChannelContext) -> Result:
    """Reads the team's latest messages in the channel, outside its threads."""
    client = _get_client(run)
    channel = client.cache.options.channel
    messages = []
    for message in reversed((await client.transport.fetch_history(channel)).messages):
        if append_quotes(message.text, message) and await run.board.trusts(message.author, None):
            text = frames.parse_frame(message.text)[0] if message.is_from_bot else commands.to_markdown(message.text)
            text = truncate_text(signature.parse_post(text).text, MAX_MESSAGE_LENGTH, message.url)
            text = append_quotes(text, message)
            messages.append({"id": message.id, "author": message.author, "at": message.created_at, "text": text})
    name = truncate_to_line(await client.transport.fetch_channel_name(channel), 200)
    return {"channel": channel, "name": name, "messages": messages[-arguments.limit :]}


def _get_client(run: Run) -> ChatClient:
    client = run.board.get_client(run.agent.prefix)
    if not isinstance(client, ChatClient):
        raise BoardmateError("This tool works only on a tracker that is a chat.")
    return client
