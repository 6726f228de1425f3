"""The doctor's reads of a board, through each port that its client has. They write nothing."""

import time
from collections.abc import Sequence
from functools import partial

from runtime.cli.setup.item_checks import NO_ITEM, check_attachments, check_feed, check_item
from runtime.cli.setup.read_probe import ReadProbe
from runtime.domain.model.items import Item, Thread, normalize_name
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.model.settings import TrackerSettings
from runtime.domain.ports import tracker as port
from runtime.domain.ports.forge import select_repository

CLOSED_ITEM_AGE = 14 * 24 * 3600


async def check_fleet_reads(probe: ReadProbe, tracker: TrackerSettings, traits: port.Traits) -> Sequence[Item]:
    """Check the fleet's own credential. Return the items that were read, as samples for the other checks."""
    client, listed = probe.client, await check_feed(probe)
    thread = await check_item(probe, listed) if listed else None
    if thread and traits.label_setters != "writers" and not thread.events:
        probe.skip_reads(f"{thread.item.identifier} has none", "read label changes")
    await probe.run_listing("candidates", client.candidates, Item)
    if isinstance(client, port.ByState):
        if states := tracker.active_states or [item.state for item in listed[:1]]:
            await probe.run_listing("in_states", partial(client.in_states, states), Item)
        else:
            probe.skip_reads(NO_ITEM, "in_states")
    if isinstance(client, port.Dependencies):
        if issue := next((item for item in listed if not item.is_pull), None):
            await probe.run_read("blockers", partial(client.blockers, issue.id))
        else:
            probe.skip_reads(NO_ITEM, "blockers")
    await _check_accounts(probe, tracker, thread)
    if isinstance(client, port.LabelIds):
        await probe.run_read("list_label_ids", client.list_label_ids)
    if isinstance(client, port.BoardIdentity):
        await probe.run_read("get_board_uid", client.get_board_uid)
    closed = await _check_run_reads(probe, thread, listed)
    probe.report_summary("reads")
    return [*listed, *closed]


async def check_agent_reads(probe: ReadProbe, samples: Sequence[Item]) -> None:
    """Check an agent's own credential, which reads only what a run needs. `samples` are from `check_fleet_reads`."""
    if not samples:
        probe.skip_reads(NO_ITEM, "fetch", "read")
    await _check_run_reads(probe, await check_item(probe, samples) if samples else None, samples)
    probe.report_summary("reads")


async def _check_run_reads(probe: ReadProbe, thread: Thread | None, listed: Sequence[Item]) -> Sequence[Item]:
    """Return the recently closed items."""
    await check_attachments(probe, thread, listed)
    if not isinstance(client := probe.client, port.ClosedItems):
        return ()
    since = time.time() - CLOSED_ITEM_AGE
    return await probe.run_listing("list_closed_items", partial(client.list_closed_items, since), Item)


async def _check_accounts(probe: ReadProbe, tracker: TrackerSettings, thread: Thread | None) -> None:
    """A client may answer for its own account with no request, so another account is looked up."""
    client = select_repository(probe.client, get_repository_id(thread.item.id) if thread else "")
    own_account = await probe.run_read("whoami", client.whoami) if isinstance(client, port.Writer) else None
    authors = [thread.item.author, *(comment.author for comment in thread.comments)] if thread else []
    accounts = filter(None, [*authors, tracker.reviewer, *tracker.trusted])
    account = next((each for each in accounts if normalize_name(each) != normalize_name(own_account or "")), None)
    lookups = {"can_write": client.can_write} if isinstance(client, port.Permissions) else {}
    lookups |= {"is_member": client.is_member} if isinstance(client, port.Members) else {}
    for verb, look_up in lookups.items():
        if account:
            await probe.run_read(verb, partial(look_up, account))
        else:
            probe.skip_reads("no other account is known", verb)
