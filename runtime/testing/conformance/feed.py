"""Checks of the change feed, and of what wakes the poller."""

import uuid
from collections.abc import Callable

from runtime.domain.model.items import Change, Item
from runtime.domain.ports import tracker as port
from runtime.testing.conformance.subject import Subject, expect


class _FeedReader:
    """Follows the feed as the poller does."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.feed: port.Feed = subject.require_protocol(port.Feed)
        self.cursor: str | None = None
        self.items: dict[str, Item] = {}
        self.comments: dict[tuple[str, str], str] = {}

    async def read_to_end(self) -> int:
        """Read every page, and return the number of entries."""
        entry_count, more = 0, True
        while more:
            page = await self.feed.changes(self.cursor)
            self.cursor, more = page.cursor, page.more
            self.items.update({item.id: item for item in page.items})
            comments = list(page.comments)
            for item in self.subject.created:
                if item.id in page.gaps:
                    comments += (await self.subject.writer.read(item)).comments
            self.comments.update({(c.item_id, c.id): c.body for c in comments})
            entry_count += len(page.items) + len(page.comments) + len(page.gaps) + len(page.removed)
        return entry_count

    async def wait_until(self, what: str, holds: Callable[[], object]) -> None:
        await self.subject.wait_until(f"the feed shows {what}", self.read_to_end, lambda _: holds())


async def the_feed_starts_with_open_and_tracking_items(subject: Subject) -> None:
    subject.require_protocol(port.Feed)
    item, status = await subject.create_item(), await subject.create_item(subject.labels.tracking)
    await subject.writer.update(status, Change(state_type="completed"))

    async def first_sync() -> dict[str, bool]:
        follower = _FeedReader(subject)
        await follower.read_to_end()
        return {i: follower.items[i].open for i in (item.id, status.id) if i in follower.items}

    await subject.wait_until("a first sync has both", first_sync, lambda got: got == {item.id: True, status.id: False})


async def the_feed_shows_every_change(subject: Subject) -> None:
    feed = _FeedReader(subject)
    await feed.read_to_end()
    item = await subject.create_item()
    await feed.wait_until("a new item", lambda: item.id in feed.items)
    item = await subject.writer.update(item, Change(add_labels=(subject.labels.hold,)))
    await feed.wait_until("a new label", lambda: feed.items[item.id].has(subject.labels.hold))
    comment = await subject.post_comment(item, "one")
    await feed.wait_until("a new comment", lambda: feed.comments.get((item.id, comment.id)) == "one")
    await subject.writer.edit_comment(item.id, comment.id, "edited")
    await feed.wait_until("an edited comment", lambda: feed.comments[item.id, comment.id] == "edited")
    item = await subject.writer.update(item, Change(remove_labels=(subject.labels.hold,)))
    await feed.wait_until("a label's removal", lambda: not feed.items[item.id].has(subject.labels.hold))
    await subject.writer.update(item, Change(state_type="completed"))
    await feed.wait_until("that it closed", lambda: not feed.items[item.id].open)


async def an_idle_feed_goes_quiet(subject: Subject) -> None:
    """Repeats are allowed while a feed's overlap lasts, but they must end."""
    feed = _FeedReader(subject)
    item = await subject.create_item()
    await feed.wait_until("a new item", lambda: item.id in feed.items)
    comment = await subject.post_comment(item, "one")
    await feed.wait_until("a new comment", lambda: (item.id, comment.id) in feed.comments)
    await subject.wait_until("an idle feed shows nothing", feed.read_to_end, lambda news: news == 0)


async def an_unsigned_webhook_is_refused(subject: Subject) -> None:
    client: port.Webhooks = subject.require_protocol(port.Webhooks)
    is_authentic = client.authentic({"content-type": "application/json"}, b"{}", uuid.uuid4().hex)
    expect(not is_authentic, "a delivery without a signature is not authentic", is_authentic)


CHECKS = (
    the_feed_starts_with_open_and_tracking_items,
    the_feed_shows_every_change,
    an_idle_feed_goes_quiet,
    an_unsigned_webhook_is_refused,
)
