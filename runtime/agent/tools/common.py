"""Helpers for defining tools, for built-in tools and plugins."""

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import cleandoc
from typing import Annotated, Any

import anyio
from msgspec import Meta

from runtime.agent.run import Run
from runtime.agent.tools.access import RunAccess
from runtime.agent.tools.signature import get_arguments_type
from runtime.domain.errors import BoardmateError, SettingsError
from runtime.domain.model.mirror import Entry
from runtime.domain.ports.tools import Result, Tool
from runtime.tracker.board import Board
from runtime.tracker.write_queue import Receipt

WRITE_TIMEOUT = 20
"""Seconds that a tool waits for its write before it returns the status `queued`."""
Call = Callable[[Run, Any], Awaitable[Result]]
Text = Annotated[str, Meta(min_length=1, max_length=50_000)]
ItemName = Annotated[
    str | int,
    Meta(description="An item's id as people write it; REPO#12 in another repository. Leave it out for your own item."),
]


def tool(call: Call, *, name: str = "", writes: bool = False) -> Tool:
    """Make a tool from `call`, an async function of a `Run` and a subclass of `Arguments`.

    `name` defaults to the function's name, and its docstring is the description. A run that only replies does not get
    a tool that has `writes`. Raises `SettingsError` if `call` cannot be a tool.
    """
    function = call.func if isinstance(call, partial) else call
    name = name or getattr(function, "__name__", type(function).__name__)
    try:
        arguments_type = get_arguments_type(call)
    except TypeError as error:
        expected = "write it as `async def NAME(run: Run, arguments: YourArguments)`"
        raise SettingsError(f"The function of the tool {name} is invalid: {error}; {expected}.") from None
    return Tool(name, " ".join(cleandoc(function.__doc__ or "").split()), arguments_type, call, writes)


async def named_item(run: Run, name: str | int, *, writes: bool = False) -> Entry:
    """Return the item `name`, or for "" the run's own. Pass `writes` if the run's text will be posted on it.

    Raises `BoardmateError`. An item that the run may not read has the same error as one that does not exist.
    """
    if name == "":
        if run.item is None or (own := run.board.mirror.entry(run.item.id)) is None:
            raise BoardmateError("This run has no item of its own; name one with `item`.")
        return own
    access = RunAccess(run)
    entry = await _find_entry(run.board, access, str(name).strip())
    if entry is None or not access.may_read_item(entry.item):
        raise BoardmateError(f"There is no item {name!r:.60}.")
    if writes:
        access.check_write(access.locate_item(entry.item.id))
    return entry


async def _find_entry(board: Board, access: RunAccess, name: str) -> Entry | None:
    """An item that was closed long ago is not mirrored, and is fetched."""
    if board.repositories.is_organisation:
        if (item_id := access.parse_item_id(name)) and board.mirror.entry(item_id) is None:
            await board.fetch([item_id])
        return board.mirror.entry(item_id) if item_id else None
    repository_name, number = board.names.split_reference(name)
    name = number if not repository_name or board.repositories.find_repository(repository_name) else name
    if (entry := await board.mirror.find_entry(name)) is None:
        await board.fetch([name])
        entry = await board.mirror.find_entry(name)
    return entry


async def outcome(run: Run, receipt: Receipt | None) -> dict[str, Any]:
    if receipt is None:
        return {"status": "unchanged"}
    with anyio.move_on_after(WRITE_TIMEOUT):
        result = await receipt.wait()
        if not result.sent:
            raise BoardmateError(f"It was not written: {result.reason.rstrip('.')}.")
        created = run.board.mirror.item(result.item_id) if result.item_id else None
        return {"status": "done", **({"item": created.identifier, "url": created.url} if created else {})}
    return {"status": "queued", "note": "The tracker is slow. It will be written; do not repeat it."}
