"""Checks of labels, on an item and on the board."""

import uuid

import anyio

from runtime.domain.model.items import Change, normalize_name
from runtime.domain.ports import tracker as port
from runtime.testing.conformance.subject import NotApplicable, Subject, expect


async def labels_ignore_case(subject: Subject) -> None:
    item = await subject.create_item(subject.labels.low)
    item = await subject.writer.update(item, Change(add_labels=(subject.labels.low.upper(),)))
    item = await subject.wait_for_item(
        item,
        "it has the label once",
        lambda i: list(map(normalize_name, i.labels)).count(normalize_name(subject.labels.low)) == 1,
    )
    item = await subject.writer.update(item, Change(remove_labels=(subject.labels.low.swapcase(),)))
    expect(not item.has(subject.labels.low), "the result lacks the label", item)
    await subject.wait_for_item(item, "the label is gone", lambda i: not i.has(subject.labels.low))


async def a_label_added_meanwhile_stays(subject: Subject) -> None:
    stale = await subject.create_item(subject.labels.low)
    await subject.writer.update(stale, Change(add_labels=(subject.labels.hold,)))
    await subject.writer.update(
        stale, Change(add_labels=(subject.labels.assumption,), remove_labels=(subject.labels.low,))
    )
    await subject.wait_for_item(
        stale,
        "both are there",
        lambda i: i.has(subject.labels.hold) and i.has(subject.labels.assumption) and not i.has(subject.labels.low),
    )


async def label_events_name_their_actor(subject: Subject) -> None:
    if subject.traits.label_setters == "writers":
        raise NotApplicable("The client has no untrusted label setters.")
    item, label = await subject.create_item(), subject.labels.hold
    await anyio.sleep(subject.traits.history_delay)
    item = await subject.writer.update(item, Change(add_labels=(label,)))
    await subject.post_comment(item, "Between the two changes.")
    await subject.writer.update(item, Change(remove_labels=(label,)))
    account = normalize_name(await subject.writer.whoami())

    async def list_events() -> list[tuple[str, str]]:
        events = sorted((await subject.writer.read(item)).events, key=lambda event: event.position)
        return [(e.kind, normalize_name(e.actor)) for e in events if normalize_name(e.value) == normalize_name(label)]

    expected = [("labelled", account), ("unlabelled", account)]
    await subject.wait_until(f"the events of {label} are {expected}", list_events, lambda got: got == expected)


async def missing_labels_are_reported_until_created(subject: Subject) -> None:
    client: port.LabelSetup = subject.require_protocol(port.LabelSetup)
    label = f"conformance-{uuid.uuid4().hex[:8]}"
    first, second = [list(await client.prepare_labels([label], create=False)) for _ in range(2)]
    expect(first in ([label], []), f"only {label} is missing, or none where labels need no creation", first)
    expect(second == first, "`create=False` creates no label", second)
    for create in (True, False):
        missing = list(await client.prepare_labels(["conformance"], create=create))
        expect(not missing, "no label is missing once it is created", missing)


async def label_ids_are_stable(subject: Subject) -> None:
    client: port.LabelIds = subject.require_protocol(port.LabelIds)
    first, second = await client.list_label_ids(), await client.list_label_ids()
    for name in map(normalize_name, subject.labels.by_key().values()):
        expect(first.get(name), f"the label {name} has an id", first)
        expect(sorted(first[name]) == sorted(second.get(name, ())), f"the ids of {name} do not change", second)


CHECKS = (
    labels_ignore_case,
    a_label_added_meanwhile_stays,
    label_events_name_their_actor,
    missing_labels_are_reported_until_created,
    label_ids_are_stable,
)
