"""Files that are uploaded to a description or a comment. They appear only as links to Linear's storage."""

import re
from collections.abc import Sequence
from functools import partial

from adapters.trackers.linear.api import Api
from runtime.api import Attachment, Comment, Http, Item, NotFound, Rejected, Reply, TrackerError

STORAGE = "https://uploads.linear.app"
_URL = rf"{re.escape(STORAGE)}(?:/[0-9A-Za-z_-]++){{2,4}}+"
_LINK = re.compile(rf"(?:\[(?P<name>(?:\\.|[^\[\]\\\n]){{1,200}})\]\(<?)?(?P<url>{_URL})(?![/%]|\.\w)")


class AttachmentReader(Api):
    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        attachments: dict[str, Attachment] = {}
        for comment in (None, *comments):
            for match in _LINK.finditer(comment.body if comment else item.body):
                url, name = match["url"], re.sub(r"\\(.)", r"\1", match["name"] or "")
                name = url.rpartition("/")[2] if not name or name.startswith(STORAGE) else name
                attachments.setdefault(url, Attachment(url=url, name=name, comment_id=comment.id if comment else None))
        return list(attachments.values())

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        if not re.fullmatch(_URL, attachment.url):
            raise Rejected(f"{attachment.url[:200]} is not in Linear's storage.")
        return await self.send_authorized(partial(self._download, attachment.url.removeprefix(STORAGE), max_bytes))

    async def _download(self, path: str, max_bytes: int, headers: dict[str, str]) -> bytes:
        """A client of its own keeps the API's rate limit apart from the storage's."""
        async with Http(self.connection, STORAGE, headers, classify=_classify_reply, transport=self.transport) as http:
            return (await http.request("GET", path, download=True, max_bytes=max_bytes)).body


def _classify_reply(reply: Reply) -> TrackerError | None:
    """The storage answers 401 also for another workspace's file, so that is no reason to retry or to renew a token."""
    if reply.status in (401, 403, 404):
        return NotFound("It was deleted, or the fleet's account in Linear may not read it.")
    return None
