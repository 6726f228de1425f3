"""Checks of an item's comments."""

from runtime.domain.model.items import Change, Outline, normalize_name
from runtime.domain.ports import tracker as port
from runtime.testing.conformance.subject import Subject, expect


async def a_signed_comment_round_trips(subject: Subject) -> None:
    item, body = await subject.create_item(), subject.sign_text("Première ligne, with `code`.\n\nSecond paragraph.")
    posted = await subject.post_comment(item, body)
    (read,) = await subject.wait_for_thread(item, f"the only comment is {body!r}", [(posted.id, body)])
    account = await subject.writer.whoami()
    for comment in (posted, read):
        expect(comment.item_id == item.id and comment.body == body, "it has its item and body", comment)
        expect(normalize_name(comment.author) == normalize_name(account), f"its author is {account}", comment)


async def comments_keep_their_order(subject: Subject) -> None:
    item = await subject.create_item()
    posted = [await subject.post_comment(item, text) for text in ("one", "two", "three")]
    read = await subject.wait_for_thread(item, "comments are oldest first", [(c.id, c.body) for c in posted])
    expect(len({c.id for c in read}) == 3, "ids differ", read)
    expect(read == sorted(read, key=lambda c: (c.position, c.id)), "positions give the order", read)
    expect([c.position for c in read] == [c.position for c in posted], "positions are as when posted", read)


async def an_edit_keeps_id_and_position(subject: Subject) -> None:
    item = await subject.create_item()
    first, second = await subject.post_comment(item, subject.sign_text("one")), await subject.post_comment(item, "two")
    body = subject.sign_text("edited")
    edited = await subject.writer.edit_comment(item.id, first.id, body)
    read = await subject.wait_for_thread(item, "the edit is in place", [(first.id, body), (second.id, "two")])
    for comment in (edited, read[0]):
        expect((comment.id, comment.position, comment.body) == (first.id, first.position, body), "it stays", comment)
        expect(comment.updated_at >= first.updated_at, "its time does not go back", comment)


async def deleting_twice_succeeds(subject: Subject) -> None:
    item = await subject.create_item()
    first, second = await subject.post_comment(item, "one"), await subject.post_comment(item, "two")
    for _ in range(2):
        await subject.writer.delete_comment(item.id, first.id)
    (left,) = await subject.wait_for_thread(item, "only the other comment is left", [(second.id, "two")])
    expect(left.position == second.position, "the other keeps its position", left)


async def an_atomic_write_does_all_or_nothing(subject: Subject) -> None:
    atomic: port.Atomic = subject.require_protocol(port.Atomic)
    item, change = await subject.create_item(), Change(add_labels=(subject.labels.low,))
    first = await subject.post_comment(item, "First.")
    stale = await atomic.comment_with(item.id, "Never.", change, {first.id: "Never."}, Outline.of(item, []))
    expect(stale is None, "a write that missed a comment is not made", stale)
    done = await atomic.comment_with(item.id, "Second.", change, {first.id: "Edited."}, Outline.of(item, [first.id]))
    expect(done and done.item.has(subject.labels.low), "the result shows the change", done)
    assert done is not None
    both = [(first.id, "Edited."), (done.comments[-1].id, "Second.")]
    stale = await atomic.comment_with(item.id, "Never.", Change(), {}, Outline.of(item, dict(both)))
    expect(stale is None, "a write that missed a label is not made", stale)
    await subject.wait_for_thread(item, "it has the edit and the new comment", both)


async def recovery_keeps_its_bounds(subject: Subject) -> None:
    recovery: port.Recovery = subject.require_protocol(port.Recovery)
    item = await subject.create_item()
    long = subject.sign_text("word " * 200 + "end")
    posted = [await subject.post_comment(item, text) for text in ("one", "two", long)]
    await subject.wait_for_thread(item, "all three are there", [(c.id, c.body) for c in posted])
    ids = [c.id for c in posted]
    for after, count, size, expected, more in (
        (None, 10, 10_000, ids, False),
        (None, 2, 10_000, ids[:2], True),
        (None, 10, 300, ids[:2], True),
        (posted[0].position, 10, 10_000, ids[1:], False),
        (posted[2].position, 10, 10_000, [], False),
        (posted[1].position, 10, 300, ids[2:], False),
    ):
        got = await recovery.missed(item.id, after, count, size)
        asked = f"{count} comments and {size} bytes after {after}"
        expect(
            ([c.id for c in got.comments], got.more) == (expected, more), f"{asked} are {expected}, more={more}", got
        )
        expect(sum(len(c.body.encode()) for c in got.comments) <= size, f"{asked} fit", got)
    expect(got.comments[0].body.endswith(subject.sign_text("")), "a shortened comment keeps its marker", got)


async def a_link_to_another_site_is_no_attachment(subject: Subject) -> None:
    client: port.Attachments = subject.require_protocol(port.Attachments)
    text = "![image](https://example.invalid/attachments/image.png) [log](https://example.invalid/uploads/log.txt)"
    item = await subject.create_item(body=text)
    attachments = await client.list_attachments(item, [await subject.post_comment(item, text)])
    expect(not attachments, "only files in the tracker's own storage are listed", attachments)


CHECKS = (
    a_signed_comment_round_trips,
    comments_keep_their_order,
    an_edit_keeps_id_and_position,
    deleting_twice_succeeds,
    an_atomic_write_does_all_or_nothing,
    recovery_keeps_its_bounds,
    a_link_to_another_site_is_no_attachment,
)
