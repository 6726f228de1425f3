"""Checks of creating, fetching, editing and listing items."""

from runtime.domain.model.items import Change, Item
from runtime.domain.model.repositories import build_item_id, split_item_id
from runtime.domain.ports import tracker as port
from runtime.testing.conformance.subject import NotApplicable, Subject, expect


async def candidates_can_be_fetched(subject: Subject) -> None:
    if isinstance(subject.client, port.Writer):
        ids = {(await subject.create_item()).id for _ in range(2)}
        await subject.wait_until(
            f"{ids} are candidates", subject.client.candidates, lambda got: ids <= {item.id for item in got}
        )
    items = await subject.client.candidates()
    if not items:
        raise NotApplicable("The board has no open item, and the client cannot create one.")
    expect(all(item.open for item in items), "every candidate is open", [i.id for i in items if not i.open])
    sample_ids = [item.id for item in items[:3]][::-1]
    got = [item.id for item in await subject.client.fetch(sample_ids)]
    expect(got == sample_ids, f"fetch returns {sample_ids}", got)


async def fetch_keeps_the_order_asked(subject: Subject) -> None:
    first, second, third = [(await subject.create_item()).id for _ in range(3)]
    ids = [second, third, first]
    await subject.wait_until(
        f"fetch returns {ids}", lambda: subject.client.fetch(ids), lambda got: [i.id for i in got] == ids
    )


async def fetch_leaves_out_missing_ids(subject: Subject) -> None:
    item = await subject.create_item()
    number, repository_id = split_item_id(item.id)
    stem = number.rstrip("0123456789")
    keeps_length = len(number) - len(stem) > 5 or len(number) == 36  # as a timestamp or a UUID must
    missing_number = (number[:-6] if keeps_length else stem) + "999999"
    ids = [subject.missing_id or build_item_id(missing_number, repository_id), item.id]
    await subject.wait_until(
        "only the real item", lambda: subject.client.fetch(ids), lambda got: [i.id for i in got] == [item.id]
    )
    got = await subject.client.fetch([])
    expect(not got, "no ids give no items", got)


async def an_item_round_trips(subject: Subject) -> None:
    body = subject.sign_text("Première ligne, with `code`.\n\nSecond paragraph.")
    item = await subject.create_item(subject.labels.low, body=body)
    expect(item.open and item.identifier and item.has(subject.labels.low), "a new item is open and labelled", item)
    await subject.wait_for_item(item, f"the body is {body!r}", lambda i: (i.title, i.body) == (item.title, body))
    await subject.wait_until("it is a candidate", subject.client.candidates, lambda got: item.id in [i.id for i in got])


async def title_and_body_can_be_edited(subject: Subject) -> None:
    item = await subject.create_item()
    title, body = f"[IMP] Status: {item.title} (Cycle 2)", subject.sign_text("Rewritten.")
    result = await subject.writer.update(item, Change(title=title, body=body))
    expect((result.title, result.body) == (title, body), "the result shows the change", result)
    await subject.wait_for_item(item, "the edit is kept", lambda i: (i.title, i.body) == (title, body))
    uids = {item.uid, result.uid, *(fetched.uid for fetched in await subject.client.fetch([item.id]))}
    expect(len(uids - {""}) <= 1, "an edit does not change the uid", uids)


async def an_update_can_be_repeated(subject: Subject) -> None:
    item = await subject.create_item(subject.labels.low)
    change = Change(add_labels=(subject.labels.assumption,), state_type="started", remove_labels=(subject.labels.low,))

    def is_changed(got: Item) -> bool:
        return got.open and got.has(subject.labels.assumption) and not got.has(subject.labels.low)

    result = await subject.writer.update(item, change)
    for again in (result, await subject.writer.update(item, change), await subject.writer.update(result, change)):
        expect(is_changed(again), "the result shows the change", again)
    await subject.wait_for_item(
        item, "nothing else changed", lambda i: is_changed(i) and (i.title, i.body) == (item.title, item.body)
    )


async def an_item_closes_and_reopens(subject: Subject) -> None:
    item = await subject.writer.update(await subject.create_item(), Change(state_type="completed"))
    expect(item.state_type == "completed", "the result is completed", item)
    await subject.wait_for_item(item, "it is completed", lambda i: i.state_type == "completed")
    await subject.wait_until(
        "it is no candidate", subject.client.candidates, lambda got: item.id not in [i.id for i in got]
    )
    await subject.writer.update(item, Change(state_type="unstarted"))
    await subject.wait_for_item(item, "it is open again", lambda i: i.open)


async def items_are_found_by_state(subject: Subject) -> None:
    by_state: port.ByState = subject.require_protocol(port.ByState)
    item, closed = (
        await subject.create_item(),
        await subject.writer.update(await subject.create_item(), Change(state_type="completed")),
    )
    await subject.wait_until(
        f"only {item.id} of the two is in {item.state}",
        lambda: by_state.in_states([item.state.upper()]),
        lambda got: {i.id for i in got} & {item.id, closed.id} == {item.id},
    )


async def closed_items_are_listed(subject: Subject) -> None:
    client: port.ClosedItems = subject.require_protocol(port.ClosedItems)
    item, closed = await subject.create_item(), await subject.create_item()
    await subject.writer.update(closed, Change(state_type="completed"))
    await subject.wait_until(
        f"only {closed.id} of the two is listed",
        lambda: client.list_closed_items(item.created_at),
        lambda got: {each.id for each in got} & {item.id, closed.id} == {closed.id},
    )


async def an_acknowledgement_changes_no_state(subject: Subject) -> None:
    client: port.Acknowledge = subject.require_protocol(port.Acknowledge)
    item = await subject.create_item(subject.labels.low)
    for _ in range(2):
        await client.acknowledge(item)
    thread = await subject.writer.read(item)
    actual = thread.item.open, thread.item.labels, thread.comments
    expect(actual == (True, item.labels, ()), "the item has the same state, labels and comments", thread)


CHECKS = (
    candidates_can_be_fetched,
    fetch_keeps_the_order_asked,
    fetch_leaves_out_missing_ids,
    an_item_round_trips,
    title_and_body_can_be_edited,
    an_update_can_be_repeated,
    an_item_closes_and_reopens,
    items_are_found_by_state,
    closed_items_are_listed,
    an_acknowledgement_changes_no_state,
)
