"""The doctor's reads of a tracker's items: the feed, one item with its thread, and an attachment."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from runtime.cli.setup.read_probe import PAGE_LIMIT, ReadProbe, validate_types
from runtime.domain.errors import BoardmateError
from runtime.domain.model.items import Attachment, Comment, Event, Item, Thread
from runtime.domain.ports.tracker import Attachments, Changes, Client, Feed, Recovery, Writer
from runtime.domain.rules.attachments import MAX_FILE_BYTES, is_oversized
from runtime.tracker.fallbacks import PAGE_BYTES, PAGE_COUNT, ListedFeed

SAMPLE_SIZE = 3
"""Items to fetch by id. With more than one, an item that was deleted a moment ago does not fail the check."""
ATTACHMENT_SAMPLE_SIZE = 10
"""Items whose descriptions are searched for an attachment."""
NO_ITEM = "no open item was read"


class FirstSync(NamedTuple):
    items: Sequence[Item]
    last_page: Changes


async def check_feed(probe: ReadProbe) -> Sequence[Item]:
    """Read the first pages of a first sync, then poll once more. Return the items, the best sample first."""
    feed, subject = probe.client if isinstance(probe.client, Feed) else ListedFeed(probe.client), f"items {probe.label}"
    first_sync = await probe.run_read("changes", partial(_read_pages, feed, None), subject)
    if detail := probe.observer.describe_listing_problems():
        fix = f"Check the names in trackers.{probe.label}, and the token's access to each."
        probe.report.add_warning(f"listing {probe.label}", detail, fix)
    if first_sync is None:
        return ()
    if first_sync.last_page.more:
        probe.skip_reads(f"the first sync has more than {PAGE_LIMIT} pages", "poll for later changes")
    elif await probe.run_read("changes", partial(_read_pages, feed, first_sync.last_page.cursor), subject) is None:
        return ()
    if not first_sync.items:
        extent = f"The first {PAGE_LIMIT} pages of the feed have" if first_sync.last_page.more else "The board has"
        detail = f"{extent} no open item, so reading an item could not be checked."
        probe.report.add_skipped(subject, detail, "Create an item, and run this again.")
    return sorted(first_sync.items, key=_rank_item)


async def _read_pages(feed: Feed, cursor: str | None) -> FirstSync:
    items: dict[str, Item] = {}
    for _ in range(PAGE_LIMIT):
        page = await feed.changes(cursor)
        validate_types(page.comments, Comment)
        items |= {item.id: item for item in validate_types(page.items, Item)}
        cursor = page.cursor
        if not page.more:
            break
    return FirstSync(list(items.values()), page)


def _rank_item(item: Item) -> tuple[bool, bool, bool, float]:
    """Prefer an issue to a pull request, then one that has comments but no more than a page, then a recent one."""
    return item.is_pull, (item.comment_count or 0) > PAGE_COUNT, not item.comment_count, -item.updated_at


async def check_item(probe: ReadProbe, listed: Sequence[Item]) -> Thread | None:
    """Fetch one of `listed` and read its thread. Return None if that fails."""
    client, subject, report = probe.client, f"items {probe.label}", probe.report
    if (item := await probe.run_read("fetch", partial(_fetch_sample, client, listed), subject)) is None:
        return None
    detail = f"Item {item.identifier} was listed and fetched by id"
    if isinstance(client, Writer):
        thread = await probe.run_read("read", partial(_read_thread, client, item), subject)
        if thread and isinstance(client, Recovery):
            await probe.run_read("missed", partial(_read_first_page, client, item))
    elif isinstance(client, Recovery):
        thread = await probe.run_read("missed", partial(_read_first_page, client, item), subject)
    else:
        report.add_ok(subject, f"{detail}. This tracker provides no comments.")
        return Thread(item)
    if thread is None:
        return None
    if thread.comments:
        report.add_ok(subject, f"{detail}, and its comments were read ({len(thread.comments)}).")
    elif item.comment_count:
        detail += f", but none of its comments was returned (comment_count is {item.comment_count})."
        report.add_warning(subject, detail, "Check that the token may read comments.")
    else:
        report.add_ok(subject, f"{detail}.")
        probe.skip_reads(f"{item.identifier} has none", "read comments")
    return thread


async def _fetch_sample(client: Client, listed: Sequence[Item]) -> Item:
    ids = [item.id for item in listed[:SAMPLE_SIZE]]
    if not (fetched := [item for item in await client.fetch(ids) if item.id in ids]):
        names = ", ".join(item.identifier for item in listed[:SAMPLE_SIZE])
        raise BoardmateError(f"The tracker lists {names}, but a fetch by id returns none of them.")
    return validate_types(fetched, Item)[0]


async def _read_thread(client: Writer, item: Item) -> Thread:
    thread = await client.read(item)
    validate_types(thread.comments, Comment)
    validate_types(thread.events, Event)
    return thread


async def _read_first_page(client: Recovery, item: Item) -> Thread:
    page = await client.missed(item.id, None, PAGE_COUNT, PAGE_BYTES)
    return Thread(item, tuple(validate_types(page.comments, Comment)))


async def check_attachments(probe: ReadProbe, thread: Thread | None, listed: Sequence[Item]) -> None:
    """Download the smallest file of the first item that has one. Its content is discarded."""
    if not isinstance(client := probe.client, Attachments):
        return
    threads = [thread] if thread else []
    threads += [Thread(item) for item in listed[:ATTACHMENT_SAMPLE_SIZE] if not thread or item.id != thread.item.id]
    for sample in threads:
        attachments = await probe.run_read("list_attachments", partial(_list_attachments, client, sample))
        if attachments is None:
            return probe.skip_reads("none could be listed", "download_attachment")
        if attachments:
            smallest = min(attachments, key=lambda each: MAX_FILE_BYTES if each.size is None else each.size)
            await probe.run_read("download_attachment", partial(client.download_attachment, smallest, MAX_FILE_BYTES))
            return
    reason = "the latest items have none" if threads else NO_ITEM
    probe.skip_reads(reason, "list_attachments", "download_attachment")


async def _list_attachments(client: Attachments, thread: Thread) -> list[Attachment]:
    attachments = validate_types(await client.list_attachments(thread.item, thread.comments), Attachment)
    return [attachment for attachment in attachments if not is_oversized(attachment)]
