"""The files of an issue, a pull request, a comment or a review. An image that is pasted in text is one of them.

The server gives any file to any account that can read the file's repository, and only recent versions compare that
with the repository in the URL. So a file is downloaded only if the API lists it on the item.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from adapters.forge.payloads import decode_rows
from adapters.forge.repository import parse_number
from adapters.trackers.forgejo.api import ForgejoApi, get_site_url
from runtime.api import Attachment, Comment, Item, NotFound, Rejected, build_path

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_LINK = re.compile(rf"(?<![^\s(<\"'=])(?P<prefix>[^\s()<>\"'=]{{0,300}}/)?attachments/(?P<uuid>{_UUID})")
_COMMENT_ANCHOR = re.compile(r"#issuecomment-([0-9]+)$")


class _Asset(Struct):
    uuid: Annotated[str, Meta(pattern=rf"^{_UUID}$")]
    name: str
    size: int


class _AssetOwner(Struct):
    """An issue or a comment."""

    id: int
    assets: list[_Asset] | msgspec.UnsetType | None = msgspec.UNSET


class Assets(ForgejoApi):
    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        """The issue's payload shows its own files. The timeline and the reviews do not show those of comments."""
        texts = {None: item.body} | {comment.id: comment.body for comment in comments}
        # Behind a proxy, people see another address than the endpoint.
        sites = (f"{get_site_url(self.connection)}/", f"{item.url.rsplit('/', 4)[0]}/")
        links = {comment_id: _find_links(text, sites) for comment_id, text in texts.items()}
        assets: dict[str | None, list[_Asset]] = {None: await self._list_issue_assets(item)}
        unknown_links = {uuid for uuids in links.values() for uuid in uuids} - {asset.uuid for asset in assets[None]}
        if unknown_links or any(comment.id.isdecimal() for comment in comments):
            reply = await self.request_repo("GET", f"issues/{parse_number(item.id)}/comments")
            assets |= {str(owner.id): owner.assets or [] for owner in decode_rows(reply, _AssetOwner)}
        for comment in comments:
            # The URL of a review has the id of the comment that holds its text and its files.
            if not comment.id.isdecimal() and (anchor := _COMMENT_ANCHOR.search(comment.url)):
                with suppress(NotFound):
                    assets[comment.id] = await self._list_assets(f"issues/comments/{parse_number(anchor[1])}")
        on_item = {asset.uuid: asset for owned in assets.values() for asset in owned}
        return [
            self._build_attachment(uuid, on_item.get(uuid), comment_id)
            for comment_id, uuids in links.items()
            for uuid in dict.fromkeys((*(asset.uuid for asset in assets.get(comment_id, ())), *uuids))
        ]

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        if not attachment.download_url:
            raise Rejected("The text links to it, but it is not attached to this item.")
        target = build_path("attachments", attachment.download_url.rpartition("/")[2])
        reply = await self.http.request("GET", f"../../{target}", download=True, max_bytes=max_bytes)
        # A proxy or a server that requires a sign-in answers with its login page.
        if len(reply.body) != attachment.size:
            raise Rejected(f"{reply.subject} with {len(reply.body):,} bytes, but the file has {attachment.size:,}.")
        return reply.body

    async def _list_issue_assets(self, item: Item) -> list[_Asset]:
        with suppress(msgspec.DecodeError):
            if (assets := msgspec.json.decode(item.raw, type=_AssetOwner).assets) is not msgspec.UNSET:
                return assets or []
        return await self._list_assets(f"issues/{parse_number(item.id)}")

    async def _list_assets(self, owner_path: str) -> list[_Asset]:
        return decode_rows(await self.request_repo("GET", f"{owner_path}/assets"), _Asset)

    def _build_attachment(self, uuid: str, asset: _Asset | None, comment_id: str | None) -> Attachment:
        url = f"{get_site_url(self.connection)}/attachments/{uuid}"
        attachment = Attachment(url=url, name=uuid, comment_id=comment_id)
        return replace(attachment, name=asset.name, size=asset.size, download_url=url) if asset else attachment


def _find_links(text: str, sites: tuple[str, ...]) -> list[str]:
    """Return the UUIDs in the relative attachment links of `text`, and in those that start with one of `sites`."""
    prefixes = ((link["prefix"] or "", link["uuid"]) for link in _LINK.finditer(text))
    return [uuid for prefix, uuid in prefixes if "//" not in prefix or prefix.startswith(sites)]
