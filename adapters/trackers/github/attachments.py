"""Files that are uploaded to an issue, a comment or a review. They appear only as links in its text.

GitHub.com serves a private image or video only by a signed link, which is in the HTML form of the text and expires
after five minutes. So a link is requested just before each download, and listing needs no request.
"""

import re
from collections.abc import Sequence
from html import unescape
from urllib.parse import unquote, urlsplit

import httpx
from msgspec import Struct

from adapters.forge.repository import parse_number
from adapters.trackers.github.api import GitHubApi
from runtime.api import Attachment, Comment, Http, Item, NotFound, Rejected, Reply, Unauthorized

FULL_MEDIA_TYPE = "application/vnd.github.full+json"
MAX_RENDERED_BYTES = 4 << 20
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_FILE_NAME = r"[\w%+~@=-][\w%+~@=.-]*(?<!\.)"


class _RenderedText(Struct):
    body_html: str | None = None


def compile_link_pattern(site: str, repo_name: str) -> re.Pattern[str]:
    """Match a link to the storage of `site`. The group `alt` is the text of a Markdown image, if it is one."""
    scheme, host = map(re.escape, urlsplit(site)[:2])
    repo = re.escape(repo_name)
    forms = [
        rf"{host}/(?:user-attachments/assets|{repo}/assets/\d+|storage/user/\d+/files)/{_UUID}",
        rf"{host}/(?:user-attachments|{repo})/files/\d+/{_FILE_NAME}",
        rf"media\.{host}/user/\d+/files/{_UUID}",
    ]
    if site == "https://github.com":
        forms.append(rf"user-images\.githubusercontent\.com/\d+/{_FILE_NAME}")
    return re.compile(rf"(?:!\[(?P<alt>[^\[\]\n]{{1,200}})\]\()?(?P<url>{scheme}://(?:{'|'.join(forms)}))", re.I)


def find_signed_link(html: str, site: str, uuid: str) -> str | None:
    """Return the link in `html` to the upload `uuid` in the storage of `site`, with its signature."""
    scheme, host = map(re.escape, urlsplit(site)[:2])
    hosts = r"private-user-images\.githubusercontent\.com" if site == "https://github.com" else rf"(?:media\.)?{host}"
    match = re.search(rf'(?:src|href)="({scheme}://{hosts}/(?:[\w-]+/)+[\w-]*{uuid}(?:\.\w+)?\?[^"]+)"', html, re.I)
    return unescape(match[1]) if match else None


def _build_source_target(item: Item, comment: Comment | None) -> str:
    """Return the route of `comment`, or of `item` if that is None."""
    if comment is None:
        return f"issues/{parse_number(item.id)}"
    prefix, _, number = comment.id.rpartition("-")
    routes = {"review": f"pulls/{parse_number(item.id)}/reviews", "review-line": "pulls/comments"}
    return f"{routes.get(prefix, 'issues/comments')}/{parse_number(number)}"


class AttachmentReader(GitHubApi):
    transport: httpx.AsyncBaseTransport | None = None
    """Replaces the network in tests."""

    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        pattern = compile_link_pattern(self.urls.site, self.repo_name)
        attachments: dict[str, Attachment] = {}
        for comment in (None, *comments):
            for match in pattern.finditer(comment.body if comment else item.body):
                url, file_name = match["url"], unquote(match["url"].rpartition("/")[2])
                is_media = re.fullmatch(_UUID, file_name, re.I) is not None
                attachment = Attachment(
                    url=url,
                    name=(match["alt"] or file_name) if is_media else file_name,
                    comment_id=comment.id if comment else None,
                    download_url=_build_source_target(item, comment) if is_media else "",
                )
                attachments.setdefault(url, attachment)
        return list(attachments.values())

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        """For an image or video, `attachment.download_url` is the route of the text that has its signed link."""
        if not compile_link_pattern(self.urls.site, self.repo_name).fullmatch(attachment.url):
            raise Rejected(f"{attachment.url[:200]} is not in the storage of {self.urls.site}.")
        signed_link = await self._request_signed_link(attachment) if attachment.download_url else None
        # Enterprise Server has one host for the API and for uploads. Other files are numbered in sequence across
        # repositories, so with the token, a guessed link could fetch another repository's file.
        is_on_api_host = self.urls.is_enterprise_server and attachment.url.lower().startswith(
            f"{self.urls.site.lower()}/"
        )
        needs_token = is_on_api_host and bool(attachment.download_url) and signed_link is None
        headers = {"Authorization": f"Bearer {await self.get_token()}"} if needs_token else {}
        try:
            reply = await self._download(httpx.URL(signed_link or attachment.url), headers, max_bytes)
        except NotFound, Unauthorized:
            reply = None
        if reply is None or _is_login_page(reply):
            raise Rejected("It was deleted, or GitHub serves it only to a signed-in browser.")
        return reply.body

    async def _request_signed_link(self, attachment: Attachment) -> str | None:
        path, accept = f"{self.repo_path}/{attachment.download_url}", {"Accept": FULL_MEDIA_TYPE}
        reply = await self.send_authorized(  # with `max_bytes`, no cached link is returned
            lambda headers: self.http.request("GET", path, headers=headers | accept, max_bytes=MAX_RENDERED_BYTES)
        )
        html = reply.json(_RenderedText).body_html or ""
        return find_signed_link(html, self.urls.site, attachment.url.rpartition("/")[2])

    async def _download(self, url: httpx.URL, headers: dict[str, str], max_bytes: int) -> Reply:
        """A client of its own keeps the API's credential and rate limit apart from the storage's."""
        origin, path = f"{url.scheme}://{url.netloc.decode()}", url.raw_path.decode().partition("?")[0]
        async with Http(self.connection, origin, headers, transport=self.transport) as storage:
            return await storage.request("GET", path, params=url.params, download=True, max_bytes=max_bytes)


def _is_login_page(reply: Reply) -> bool:
    is_html = reply.headers.get("content-type", "").startswith("text/html")
    return is_html and not reply.headers.get("content-disposition", "").startswith("attachment")
