"""Creates, links and offers the children of a plan. Each step is safe to repeat, also by another instance."""

from functools import partial

from msgspec.structs import replace

from actors.worker.handle import JobHandle
from actors.worker.plan_comment import UnsentWrite, build_plan_guard, get_link_url, publish_progress, store_progress
from runtime.api import (
    Change,
    ClosedItems,
    Draft,
    Links,
    Plan,
    Record,
    StepOrigin,
    SubItems,
    compute_write_key,
    get_repository_id,
    normalize_name,
    retry_while_unavailable,
)
from runtime.domain.model.writes import AddChild, Link, Update
from runtime.domain.rules import plans
from runtime.domain.text import plan_wording
from runtime.domain.text.signature import parse_post


async def create_children(handle: JobHandle, plan: Plan) -> None:
    """Each child is recorded on the parent before the next is created."""
    await retry_while_unavailable(partial(_fetch_closed_children, handle, plan))
    may_exist = True
    for index in range(len(plan.steps)):
        if not handle.plan.progress.children[index].item_id:
            await _create_child(handle, plan, index, may_exist=may_exist)
            await publish_progress(handle)
            may_exist = handle.claim.is_inherited  # the earlier owner may not have stopped yet


async def _fetch_closed_children(handle: JobHandle, plan: Plan) -> None:
    """Add to the mirror each unrecorded child that was closed before the first sync, which lists no closed item."""
    board, progress = handle.board, handle.plan.progress
    proposal, cursor = board.mirror.find_posted_note(handle.item_id, progress.plan_key), board.metadata.get_cursor()
    if not (proposal and cursor and cursor.since > proposal.created_at):
        return
    indexes = [index for index, child in enumerate(progress.children) if not child.item_id]
    keys = {plans.get_child_key(progress.plan_key, index) for index in indexes}
    for repository_id in sorted({plan.steps[index].repository_id for index in indexes}):
        if isinstance(client := board.get_client(handle.prefix, repository_id), ClosedItems):
            items = await client.list_closed_items(proposal.created_at)
            if ids := [item.id for item in items if (record := parse_post(item.body).record) and record.key in keys]:
                await board.fetch(ids)


async def _create_child(handle: JobHandle, plan: Plan, index: int, *, may_exist: bool) -> None:
    """`may_exist` is True if an earlier attempt, perhaps by another instance, may have created the item."""
    board, step, plan_key = handle.board, plan.steps[index], handle.plan.progress.plan_key
    if not may_exist:  # a waiting claim can be taken over at any time, and the guard must see that
        await retry_while_unavailable(partial(board.read, handle.item_id))
    parent_link = plan_wording.format_link(board.format_reference(handle.item), get_link_url(board, handle.item_id))
    body = plan_wording.format_child_description(plan, index, parent_link)
    draft = Draft(
        title=step.title, body=body, labels=step.labels, repository_id=step.repository_id, parent_id=handle.item_id
    )
    origin, key = handle.services.budgets.get_origin(handle.key), plans.get_child_key(plan_key, index)
    record = Record(key=key, origin=origin, step=StepOrigin(handle.item_id, plan_key, index))
    receipt = board.create(handle.prefix, draft, record, guard=build_plan_guard(handle))
    if may_exist:  # the outbox then waits for a feed that lags, reads the parent, and searches for `key`
        board.writes.attempted_keys.add(key)
    if not (result := await receipt.wait()).sent:
        raise UnsentWrite(f"create the item of the step `{step.id}`", result)
    child = replace(handle.plan.progress.children[index], item_id=result.item_id)
    if item := board.mirror.item(result.item_id):
        may_name = board.repositories.may_name(step.repository_id, get_repository_id(handle.item_id))
        reference = board.format_reference(item) if may_name else plan_wording.PRIVATE_REPOSITORY
        child = replace(child, created_at=int(item.created_at), reference=reference)
    store_progress(handle, plans.replace_child(handle.plan.progress, index, child))


async def link_children(handle: JobHandle) -> None:
    """Show the order and the parent in the tracker's own fields. A refusal is only logged: the records suffice."""
    board, boards, progress = handle.board, handle.services.boards, handle.plan.progress
    client, guard = board.get_client(handle.prefix), build_plan_guard(handle)
    writes: list[tuple[str, Link | AddChild]] = []
    for child in (each for each in progress.children if each.item_id):
        if isinstance(client, Links) and "blocked-by" in board.traits.relations:
            blocker_ids = filter(None, (progress.children[index].item_id for index in child.blocked_by))
            writes += [(child.item_id, Link("blocked-by", blocker_id)) for blocker_id in blocker_ids]
        if isinstance(client, SubItems):
            writes.append((handle.item_id, AddChild(child.item_id)))
    for item_id, operation in writes:
        key = compute_write_key(progress.plan_key, item_id, repr(operation))
        result = await board.queue(handle.prefix, item_id, operation, key, guard=guard).wait()
        if not result.sent and boards.check_guard(guard):
            raise UnsentWrite("link the plan's items", result)
        boards.failed_writes.remove_failure(board.name, key)  # the operator has nothing to retry
    store_progress(handle, replace(handle.plan.progress, is_linked=True))


async def offer_child(handle: JobHandle, index: int) -> None:
    """Add the ready label, unless the child has ever had it. A child that is held or has ended is left as it is."""
    board, child = handle.board, handle.plan.progress.children[index]
    if (item := board.mirror.item(child.item_id)) is None or item.has(board.labels.hold):
        return
    entry = await retry_while_unavailable(partial(board.read, item.id))
    if entry is None or not entry.item.open or entry.item.has(board.labels.hold):
        return
    updates = [Update(Change(add_labels=(board.labels.ready,)), is_first_offer=True)]
    active_states = board.settings.active_states
    is_active = not active_states or normalize_name(entry.item.state) in map(normalize_name, active_states)
    if not (is_active or board.get_top_claim(item.id)):
        updates.insert(0, Update(Change(state=active_states[0])))
    for update in updates:
        key = compute_write_key(handle.plan.progress.plan_key, item.id, repr(update))
        result = await board.queue(handle.prefix, item.id, update, key, guard=build_plan_guard(handle)).wait()
        if not result.sent:
            raise UnsentWrite(f"offer {child.reference}", result)
    store_progress(handle, plans.replace_child(handle.plan.progress, index, replace(child, is_offered=True)))


def withdraw_offers(handle: JobHandle) -> None:
    """Remove the ready label from the children that have not started. One that was handed on has started."""
    board, progress = handle.board, handle.plan.progress
    for index, child in enumerate(progress.children):
        entry, item = board.mirror.entry(child.item_id), board.get_projected_item(child.item_id)
        is_offered = entry and item and item.has(board.labels.ready) and plans.is_child_entry(entry, progress, index)
        if is_offered and not any(note.record and note.record.delivered for note in board.mirror.notes(child.item_id)):
            board.update(handle.prefix, child.item_id, Change(remove_labels=(board.labels.ready,)))
