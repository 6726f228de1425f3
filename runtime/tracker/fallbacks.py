"""Fallbacks for a client that has no change feed, or cannot write."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from runtime.domain.errors import NotFound
from runtime.domain.model.items import Change, Comment, Draft, Item, Thread
from runtime.domain.ports.tracker import Changes, Client, Feed, Recovery
from runtime.domain.rules.changes import apply_change, remove_overridden

ACCOUNT = "boardmate"
PAGE_COUNT, PAGE_BYTES = 100, 2**20


async def _read_all_comments(client: Recovery, item_id: str) -> list[Comment]:
    comments: list[Comment] = []
    while True:
        page = await client.missed(item_id, comments[-1].position if comments else None, PAGE_COUNT, PAGE_BYTES)
        comments += page.comments
        if not (page.more and page.comments):
            return comments


class ListedFeed:
    """A feed that lists the open items at each poll. Those that changed are read for new comments."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._listed: dict[str, Item] = {}
        self._poll_count = 0
        self._unconfirmed: dict[str, Item] = {}

    async def changes(self, cursor: str | None) -> Changes:
        if cursor == str(self._poll_count):  # only now is it certain that the last page was stored
            self._listed = self._unconfirmed
        listed = {item.id: item for item in await self._client.candidates()}
        missing_ids = [item_id for item_id in self._listed if item_id not in listed]
        ended = await self._client.fetch(missing_ids) if missing_ids else []
        changed = [item for item in listed.values() if item != self._listed.get(item.id)]
        self._unconfirmed, self._poll_count = listed, self._poll_count + 1
        return Changes(
            cursor=str(self._poll_count),
            items=[*changed, *ended],
            gaps=[item.id for item in changed if item.comment_count != 0] if cursor else (),
            removed=sorted(set(missing_ids) - {item.id for item in ended}),
        )


class _ItemOverlay(Struct):
    """The fleet's writes to one item."""

    changes: list[Change] = []
    comments: list[Comment] = []
    created: Item | None = field(name="made", default=None)
    last_read: Item | None = field(name="seen", default=None)
    """The item as the client last returned it, without its text."""


class WriteOverlay:
    """Stores the writes for a read-only client, and applies them to what it reads.

    Nobody else sees them, so it supports only one fleet. A person's later changes override them.
    """

    def __init__(
        self, client: Client, feed: Feed, overlays: MutableMapping[str, Any], now: Callable[[], float], ready_label: str
    ) -> None:
        self._client, self._feed, self._overlays, self._now, self._ready_label = (
            client,
            feed,
            overlays,
            now,
            ready_label,
        )

    async def candidates(self) -> Sequence[Item]:
        return [item for item in map(self._apply_overlay, await self._client.candidates()) if item.open]

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        found = {item_id: self._get_overlay(item_id).created for item_id in ids}
        if remote_ids := [item_id for item_id, created in found.items() if created is None]:
            found |= {item.id: item for item in await self._client.fetch(remote_ids)}
        return [self._apply_overlay(item) for item in found.values() if item]

    async def changes(self, cursor: str | None) -> Changes:
        page = await self._feed.changes(cursor)
        return replace(page, items=[self._apply_overlay(item) for item in page.items])

    async def whoami(self) -> str:
        return ACCOUNT

    async def read(self, item: Item) -> Thread:
        if not (found := await self.fetch([item.id])):
            raise NotFound(f"{item.identifier} no longer exists.")
        return Thread(found[0], tuple(await self._read_comments(item.id)))

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        # Just past the newest, so that whatever a person writes next comes after it.
        position = max((c.position for c in await self._read_comments(item_id)), default=0) + 1e-3
        now = self._now()
        comment = Comment(
            id=key, item_id=item_id, author=ACCOUNT, body=body, position=position, created_at=now, updated_at=now
        )
        return self._store_comment(comment)

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        for comment in self._get_overlay(item_id).comments:
            if comment.id == comment_id:
                return self._store_comment(replace(comment, body=body, updated_at=self._now()))
        raise NotFound("The comment is not one of the fleet's.")

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        overlay = self._get_overlay(item_id)
        self._overlays[item_id] = replace(overlay, comments=[c for c in overlay.comments if c.id != comment_id])

    async def update(self, item: Item, change: Change) -> Item:
        overlay = self._get_overlay(item.id)
        if overlay.created:
            self._overlays[item.id] = replace(
                overlay, created=replace(apply_change(overlay.created, change), updated_at=self._now())
            )
        else:
            self._overlays[item.id] = replace(overlay, changes=[*overlay.changes, change])
        return self._get_overlay(item.id).created or apply_change(item, change)

    async def create(self, draft: Draft, key: str) -> Item:
        name, now = f"kept-{len(self._overlays) + 1}", self._now()
        created = Item(
            id=name, identifier=name, title=draft.title, body=draft.body, state="open", state_type="unstarted"
        )
        created = replace(created, labels=draft.labels, author=ACCOUNT, created_at=now, updated_at=now)
        self._overlays[name] = _ItemOverlay(created=created)
        return created

    async def _read_comments(self, item_id: str) -> list[Comment]:
        overlay = self._get_overlay(item_id)
        client = self._client if overlay.created is None else None
        remote_comments: list[Comment] = (
            await _read_all_comments(client, item_id) if isinstance(client, Recovery) else []
        )
        return sorted([*remote_comments, *overlay.comments], key=lambda comment: comment.position)

    def _get_overlay(self, item_id: str) -> _ItemOverlay:
        return msgspec.json.decode(msgspec.json.encode(self._overlays.get(item_id, {})), type=_ItemOverlay)

    def _store_comment(self, comment: Comment) -> Comment:
        overlay = self._get_overlay(comment.item_id)
        others = [c for c in overlay.comments if c.id != comment.id]
        self._overlays[comment.item_id] = replace(overlay, comments=[*others, comment])
        return comment

    def _apply_overlay(self, item: Item) -> Item:
        if item.id not in self._overlays:
            return item
        overlay = self._get_overlay(item.id)
        current = Item(id="", identifier="", title="", state=item.state, state_type=item.state_type)
        current = replace(current, labels=item.labels, assignees=item.assignees)
        if not overlay.created and overlay.last_read != current:
            kept = [
                remove_overridden(change, overlay.last_read or current, current, self._ready_label)
                for change in overlay.changes
            ]
            self._overlays[item.id] = overlay = replace(overlay, changes=kept, last_read=current)
        for change in overlay.changes:
            item = apply_change(item, change)
        return item
