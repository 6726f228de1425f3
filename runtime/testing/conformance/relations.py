"""Checks of the links between items."""

from contextlib import suppress

from runtime.domain.errors import Rejected
from runtime.domain.ports import tracker as port
from runtime.testing.conformance.subject import NotApplicable, Subject, expect


async def a_link_blocks_and_can_be_repeated(subject: Subject) -> None:
    links: port.Links = subject.require_protocol(port.Links)
    if "blocked-by" not in subject.traits.relations:
        raise NotApplicable("The client has no blocked-by relation.")
    item, blocker = await subject.create_item(), await subject.create_item()
    for _ in range(2):
        await links.link(item.id, "blocked-by", blocker.id)

    async def blockers() -> list[str]:
        known = (await subject.wait_for_item(item, "the item exists", bool)).blocked_by
        if known is None and isinstance(subject.client, port.Dependencies):
            known = tuple(await subject.client.blockers(item.id))
        return [each.id for each in known or ()]

    await subject.wait_until(f"its one blocker is {blocker.id}", blockers, lambda got: got == [blocker.id])


async def a_child_can_be_added_twice_and_keeps_its_parent(subject: Subject) -> None:
    sub_items: port.SubItems = subject.require_protocol(port.SubItems)

    async def create_parent() -> str:
        return await subject.create_parent() if subject.create_parent else (await subject.create_item()).id

    parent_id, other_id, child = await create_parent(), await create_parent(), await subject.create_item()
    try:
        await sub_items.add_child(parent_id, child.id)
    except Rejected as error:  # the port allows a project to have no sub-items
        raise NotApplicable(str(error)) from error
    await sub_items.add_child(parent_id, child.id)
    with suppress(Rejected):
        await sub_items.add_child(other_id, child.id)
        expect(False, "a second parent is rejected", other_id)
    await sub_items.add_child(parent_id, child.id)


CHECKS = (
    a_link_blocks_and_can_be_repeated,
    a_child_can_be_added_twice_and_keeps_its_parent,
)
