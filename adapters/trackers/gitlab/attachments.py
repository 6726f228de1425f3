"""Uploads. They appear only as links in the text of a description or a note."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from adapters.trackers.gitlab.api import GitLabApi
from runtime.api import Attachment, Comment, Item, NotFound, build_path


def compile_link_pattern(site_url: str, project_path: str, project_id: int) -> re.Pattern[str]:
    """Match a link to an upload of the project. A relative link belongs to the project of the text that has it."""
    site, by_id = re.escape(site_url), f"/-/project/{project_id}"
    prefix = rf"(?:(?<=[(\"'<\s])|^)(?:{site}/{re.escape(project_path)}|(?:{site})?{by_id})?"
    return re.compile(rf"{prefix}/uploads/(?P<secret>[0-9a-f]{{32}})/(?P<name>[^\s/()<>\"'?#]+)", re.IGNORECASE)


class Uploads(GitLabApi):
    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        texts = [(None, item.body), *((comment.id, comment.body) for comment in comments)]
        if not any("/uploads/" in text for _, text in texts):
            return ()
        project_id = (await self.get_project()).id
        pattern = compile_link_pattern(self.site_url, self.repo_name, project_id)
        attachments: dict[str, Attachment] = {}
        for comment_id, text in texts:
            for match in pattern.finditer(text):
                name = unquote(match["name"].rstrip(".,;:!"))
                if name.strip("."):
                    target = build_path("uploads", match["secret"].lower(), name)
                    url = f"{self.site_url}/-/project/{project_id}/{target}"
                    attachments.setdefault(
                        url, Attachment(url=url, name=name, comment_id=comment_id, download_url=target)
                    )
        return list(attachments.values())

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        """With object storage, the reply redirects to a signed link on another host."""
        target = f"v4/{build_path('projects', (await self.get_project()).id)}/{attachment.download_url}"
        try:
            return (await self.http.request("GET", target, download=True, max_bytes=max_bytes)).body
        except NotFound:
            raise NotFound(f"{self.repo_name} has no such upload, or GitLab is older than 17.4.") from None
