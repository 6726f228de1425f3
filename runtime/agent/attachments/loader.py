"""Keeps a workspace's attachment directory current, and describes to the agent what is new in it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import anyio
import anyio.to_thread
from msgspec import Struct
from msgspec.structs import replace

from runtime.agent.attachments.listing import AttachmentIndex, ListedAttachment
from runtime.agent.job_context import JobContext
from runtime.agent.job_messages import AttachmentsChanged
from runtime.agent.pull_context import PullContext
from runtime.agent.services import Services
from runtime.domain.errors import BoardmateError, Rejected, TrackerError, Unavailable, WorkspaceError
from runtime.domain.model.attachments import AttachmentState, Image
from runtime.domain.ports.workspace import Workspace
from runtime.domain.rules import attachments as rules
from runtime.domain.text.formatting import mask_secrets, truncate_to_line
from runtime.domain.text.sizes import format_size
lazy from runtime.agent.attachments.images import convert_image

LOAD_TIMEOUT = 45
"""Seconds for the requests of one `load_attachments`. An agent's call of `finish` may be waiting for them."""
MAX_SKIPPED_COUNT = 20
MAX_INLINE_BYTES = 1 << 16
"""A file up to this size that is not an image is processed without a thread."""


class AttachmentText(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One attachment as the agent reads it. It has either a `path` or the reason why it was `skipped`."""

    name: str
    source: str
    link: str
    path: str = ""
    size: str = ""
    image_number: int = 0
    """Its position among the prompt's image blocks, from 1."""
    skipped: str = ""


@dataclass
class LoadedAttachments:
    files: list[AttachmentText] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    omitted_count: int = 0
    """Skipped attachments that are not in `files`."""
    error: str = ""
    """Why the list may be incomplete."""


class AttachmentLoader:
    """One per run. `record_activity` restarts the run's stall timeout."""

    def __init__(
        self,
        services: Services,
        prefix: str,
        key: str,
        job_context: JobContext | None,
        pull: PullContext | None,
        workspace: Workspace,
        record_activity: Callable[[], None],
    ) -> None:
        self._services, self._prefix, self._key, self._job_context = services, prefix, key, job_context
        self._pull, self._workspace, self._record_activity = pull, workspace, record_activity
        self._index, self._lock = AttachmentIndex(services, prefix), anyio.Lock(fast_acquire=True)
        if job_context:
            self.state = job_context.job.attempt.attachments
        else:  # a reply stores no state of its own
            self.state = AttachmentState(
                are_images_refused=bool(key and services.comments.get_reply_state(key, prefix).reply_failures)
            )
        self._reported: dict[str, str] = {}
        """The `AttachmentText.skipped` that the agent last read in this run, by id."""
        self._rejections: dict[str, str] = {}
        """The errors that a retry would repeat, by id."""

    def reset_session(self) -> None:
        """Start over for a session with no history."""
        self._reported = {}
        self._save_state(replace(self.state, session_ids=(), image_count=0))

    def refuse_images(self) -> None:
        self._save_state(replace(self.state, image_count=0, are_images_refused=True))

    async def load_attachments(self, pending: Container[tuple[str, str]], *, with_images: bool) -> LoadedAttachments:
        """Return the attachments that this run has not reported yet. A tracker's error is part of the result.

        `pending` has the item key and id of each comment to act on, whose attachments come first within the limits.
        """
        async with self._lock:
            loaded, deadline = LoadedAttachments(), anyio.current_time() + LOAD_TIMEOUT
            loaded.error = f"The tracker did not answer within {LOAD_TIMEOUT} s."
            with anyio.CancelScope(deadline=deadline):
                try:
                    listed, loaded.error = await self._list_attachments(pending), ""
                except TrackerError as error:
                    loaded.error = self._format_error(error)
            self._record_activity()
            if not loaded.error:
                await self._store_attachments(
                    listed, loaded, deadline, with_images and not self.state.are_images_refused
                )
            return loaded

    async def _list_attachments(self, pending: Container[tuple[str, str]]) -> list[ListedAttachment]:
        """Return each attachment once: of pending comments, then of descriptions, then of the newest comments."""
        job = self._job_context.job if self._job_context else None
        listed: list[ListedAttachment] = []
        pull_key = (
            pull.forge.mirror.key(pull.pull.id) if (pull := self._pull) else self._services.boards.get_pull_key(job)
        )
        for key in dict.fromkeys(filter(None, (self._key, pull_key))):
            reviews = pull.list_reviews() if pull and key == pull_key else []
            listed += await self._index.list_attachments(key, await self._get_description(key), reviews, pending)
        if job:
            described = [each for each in listed if each.key == self._key and each.note is None]
            if (offered_ids := self.state.offered_ids) is None:
                offered_ids = tuple(each.id for each in described)[: rules.MAX_FILE_COUNT + MAX_SKIPPED_COUNT]
                self._save_state(replace(self.state, offered_ids=offered_ids))
            if not job.attempt.is_author_trusted:
                listed = [each for each in listed if each.id in offered_ids or each not in described]

        def get_rank(each: ListedAttachment) -> tuple[int, float]:
            if each.note is None:
                return 1, 0
            return (0, each.note.created_at) if (each.key, each.note.id) in pending else (2, -each.note.created_at)

        unique: dict[str, ListedAttachment] = {}
        for each in sorted(listed, key=get_rank):
            unique.setdefault(each.id, each)
        return list(unique.values())

    async def _get_description(self, key: str) -> str | None:
        """Return the description of the item `key` as the agent reads it, or None if its attachments are untrusted."""
        if self._job_context and key == self._key and (text := self._job_context.job.attempt.item_text):
            return text[1]
        board, item_id = self._services.boards.locate_item(key)
        item = board.mirror.item(item_id)
        return item.body if item and await board.trusts_author(item) else None

    async def _store_attachments(
        self, listed: Sequence[ListedAttachment], loaded: LoadedAttachments, deadline: float, with_images: bool
    ) -> None:
        selected_ids = rules.select_downloads([each.attachment for each in listed])
        stored, kept_ids, free_bytes = await self._prune_files(selected_ids), [], rules.MAX_TOTAL_BYTES
        for each in listed:
            text = self._describe_attachment(each)
            try:
                self._check_limits(each, selected_ids, free_bytes, stored.get(each.id))
                has_room = with_images and self.state.image_count + len(loaded.images) < rules.MAX_SESSION_IMAGES
                with_block = has_room and each.id not in self.state.session_ids
                if each.id not in stored or with_block:
                    stored[each.id], image = await self._download_file(each, free_bytes, deadline, with_block)
                    if image:
                        loaded.images.append(image)
                        text = replace(text, image_number=len(loaded.images))
                path, size = stored[each.id]
                text, free_bytes = replace(text, path=path, size=format_size(size)), free_bytes - size
                kept_ids.append(each.id)
            except (TrackerError, WorkspaceError) as error:
                text = replace(text, skipped=self._format_error(error))
                if not isinstance(error, Rejected):
                    self._index.clear()  # its `download_url` may have expired by the next turn
            self._report_attachment(each.id, text, loaded)
        if stored.keys() - kept_ids:
            await self._prune_files(kept_ids)
        image_count = self.state.image_count + len(loaded.images)
        self._save_state(replace(self.state, session_ids=tuple(kept_ids), image_count=image_count))

    def _check_limits(
        self, listed: ListedAttachment, selected_ids: Container[str], free_bytes: int, file: tuple[str, int] | None
    ) -> None:
        """Raise `Rejected` with the reason to skip `listed`. `file` is its path and size, if the workspace has it."""
        size = file[1] if file else listed.attachment.size or 0
        if rules.is_oversized(listed.attachment):
            raise Rejected(f"It has {size:,} bytes, and the limit is {format_size(rules.MAX_FILE_BYTES)}.")
        if listed.id not in selected_ids:
            raise Rejected(f"A run gets at most {rules.MAX_FILE_COUNT} files.")
        if size > free_bytes:
            raise Rejected(f"A run gets at most {format_size(rules.MAX_TOTAL_BYTES)} in total.")
        if rejection := self._rejections.get(listed.id):
            raise Rejected(rejection)

    async def _download_file(
        self, listed: ListedAttachment, free_bytes: int, deadline: float, with_block: bool
    ) -> tuple[tuple[str, int], Image | None]:
        """Write the attachment to the workspace. Return its path and size, and with `with_block` an image's block."""
        max_bytes, content = min(free_bytes, rules.MAX_FILE_BYTES), None
        try:
            with anyio.CancelScope(deadline=deadline):
                content = await listed.client.download_attachment(listed.attachment, max_bytes)
            if content is None:
                raise Unavailable(f"The downloads took more than {LOAD_TIMEOUT} s.")
            if len(content) > max_bytes:
                raise Rejected(f"It has {len(content):,} bytes, and the limit is {format_size(max_bytes)}.")
        except Rejected as error:
            self._rejections[listed.id] = str(error)
            raise
        finally:
            self._record_activity()
        secrets = self._services.settings.secrets
        if len(content) <= MAX_INLINE_BYTES and not rules.has_image_signature(content):
            content, media_type, image = _prepare_content(content, secrets, with_block)
        else:
            content, media_type, image = await anyio.to_thread.run_sync(_prepare_content, content, secrets, with_block)
        attachment = replace(listed.attachment, name=mask_secrets(listed.attachment.name, secrets))
        path = await self._workspace.add_attachment(rules.build_file_name(attachment, media_type), content)
        return (path, len(content)), image

    async def _prune_files(self, kept_ids: Sequence[str]) -> dict[str, tuple[str, int]]:
        """Delete the other attachments. Return the path and size of those that the workspace has, by id."""
        sizes: Mapping[str, int] = await self._workspace.prune_attachments(kept_ids)
        return {PurePosixPath(path).name.partition("-")[0]: (path, size) for path, size in sizes.items()}

    def _describe_attachment(self, listed: ListedAttachment) -> AttachmentText:
        note, secrets = listed.note, self._services.settings.secrets
        source = "the description" if note is None else f"a {'review' if note.review else 'comment'} by {note.author}"
        if listed.key != self._key:
            source += " of the pull request" if note is None else " on the pull request"
        return AttachmentText(
            name=rules.sanitize_name(mask_secrets(listed.attachment.name, secrets)),
            source=truncate_to_line(source, 200),
            link=truncate_to_line(mask_secrets(listed.attachment.url, secrets), 300).replace(" ", "%20"),
        )

    def _report_attachment(self, attachment_id: str, text: AttachmentText, loaded: LoadedAttachments) -> None:
        if self._reported.get(attachment_id) == text.skipped and not text.image_number:
            return
        self._reported[attachment_id] = text.skipped
        if text.skipped and sum(bool(file.skipped) for file in loaded.files) >= MAX_SKIPPED_COUNT:
            loaded.omitted_count += 1
            return
        loaded.files.append(text)
        if text.skipped:
            self._services.log_decision("attachment skipped", f"{text.name}: {text.skipped}", self._key, self._prefix)

    def _format_error(self, error: BoardmateError) -> str:
        return truncate_to_line(mask_secrets(str(error), self._services.settings.secrets), 400)

    def _save_state(self, state: AttachmentState) -> None:
        self.state = state
        if self._job_context:
            self._job_context.send(AttachmentsChanged(state))


def _prepare_content(
    content: bytes, secrets: Sequence[str], with_block: bool
) -> tuple[bytes, str | None, Image | None]:
    """Return an image with its media type and its image block, and any other `content` with `secrets` masked."""
    if rules.has_image_signature(content) and (converted := convert_image(content, with_block=with_block)):
        return content, *converted
    return mask_secrets(content.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape"), None, None
