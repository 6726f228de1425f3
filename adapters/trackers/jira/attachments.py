"""The files of an issue. Jira attaches every file to the issue itself, and a text only refers to one by its name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from adapters.trackers.jira.payloads import Issue, RawAttachment, User, parse_timestamp, to_comment
from adapters.trackers.jira.reads import JiraReader
from adapters.trackers.jira.restrictions import WITHHELD_TEXT
from runtime.api import Attachment, Comment, Item, Rejected, build_path, normalize_name

MAX_UPLOAD_GAP = 3600
"""Seconds between an upload and a comment that shows the file without its name, as Cloud does for some."""


def _get_uploader(file: RawAttachment) -> str:
    return normalize_name((file.author or User()).account_id)


def _is_named_in(name: str, text: str) -> bool:
    return f"(attachment: {name})".replace("\\", "") in text.replace("\\", "")  # Markdown escapes parts of a name


def find_owning_comment(file: RawAttachment, comments: Sequence[Comment]) -> str | None:
    """Return the id of the comment with which `file` was uploaded, or None."""
    uploaded_at = parse_timestamp(file.created)
    own_comments = sorted(
        (comment for comment in comments if normalize_name(comment.author) == _get_uploader(file)),
        key=lambda comment: min(abs(time - uploaded_at) for time in (comment.created_at, comment.updated_at)),
    )
    named = (comment for comment in own_comments if _is_named_in(file.filename, comment.body))
    unnamed = (
        comment
        for comment in own_comments
        if _is_named_in("unnamed", comment.body) and abs(comment.updated_at - uploaded_at) <= MAX_UPLOAD_GAP
    )
    return next((comment.id for comment in (*named, *unnamed)), None)


def list_named_files(files: Sequence[RawAttachment], text: str, author: str, time: float) -> Iterator[RawAttachment]:
    """Yield one file for each name in `text`, which `author` wrote at `time`.

    Anyone can upload another file with the same name, so only the author's or an earlier one is meant.
    """
    for name in dict.fromkeys(file.filename for file in files if _is_named_in(file.filename, text)):
        versions = sorted((f for f in files if f.filename == name), key=lambda file: parse_timestamp(file.created))
        own = [file for file in versions if _get_uploader(file) == normalize_name(author)]
        yield from (own or [file for file in versions if parse_timestamp(file.created) <= time])[-1:]


class JiraAttachments(JiraReader):
    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        with suppress(msgspec.DecodeError):
            has_no_files = msgspec.json.decode(item.raw, type=Issue).fields.attachment == []
            if has_no_files and not any("(attachment: " in comment.body for comment in comments):
                return []
        issue = await self.fetch_issue(item.id)
        if not (files := issue.fields.attachment):
            return []
        # `comments` may be only some of the trusted ones, and a file of any other must not count as the description's.
        thread = [to_comment(comment, item.id, "") for comment in await self.fetch_all_comments(issue)]
        owner_ids = {file.id: find_owning_comment(file, thread) for file in files}
        unowned = [file for file in files if owner_ids[file.id] is None]
        uploaders = {normalize_name(item.author), *map(normalize_name, self.connection.trusted)} - {""}
        others = sorted(set(map(_get_uploader, unowned)) - uploaders - {""})
        uploaders |= {account for account in others if await self.site.can_edit(account)}
        files_by_text: dict[str | None, list[RawAttachment]] = {
            None: [
                *list_named_files(files, item.body, item.author, item.created_at),
                *(file for file in unowned if _get_uploader(file) in uploaders),
            ]
        }
        for comment in comments:
            owned = [file for file in files if owner_ids[file.id] == comment.id and comment.body != WITHHELD_TEXT]
            named = list_named_files(files, comment.body, comment.author, comment.updated_at)
            files_by_text[comment.id] = [*owned, *named]
        return [
            self._build_attachment(file, comment_id)
            for comment_id, listed in files_by_text.items()
            for file in {file.id: file for file in listed}.values()
        ]

    def _build_attachment(self, file: RawAttachment, comment_id: str | None) -> Attachment:
        url = f"{self.site_url}/{build_path('secure', 'attachment', file.id)}/"
        return Attachment(url=url, name=file.filename, size=file.size, comment_id=comment_id)

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        attachment_id = attachment.url.rstrip("/").rpartition("/")[2]
        content = await self.site.download_attachment(attachment_id, attachment.name, max_bytes)
        if attachment.size not in (None, len(content)):  # a single sign-on proxy answers with its login page
            raise Rejected(f"Jira sent {len(content):,} bytes, but the file has {attachment.size:,}.")
        return content
