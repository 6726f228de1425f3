"""Opens a job's pull request, and keeps its title, description, draft state and review requests current."""

from functools import partial

from msgspec.structs import replace

from actors.worker.handle import JobHandle
from runtime.agent.job_context import list_references
from runtime.api import (
    Board,
    Delivered,
    Forge,
    Guard,
    Note,
    Pull,
    PullChange,
    PullEditing,
    Record,
    WriteResult,
    build_item_id,
    get_repository_id,
    remove_invisible_characters,
    retry_while_unavailable,
)
from runtime.domain.model.outcomes import Finished
from runtime.domain.model.records import ParsedPost
from runtime.domain.model.writes import EditPull, OpenPull
from runtime.domain.rules import pull_conventions
from runtime.domain.rules.merging import collect_verdicts
from runtime.domain.rules.pull_conventions import compute_text_digest
from runtime.domain.text import signature, wording
from runtime.domain.text.closing_keywords import disarm_closing_keywords
from runtime.domain.text.pull_description import PullDescription, format_description, parse_description
from runtime.tracker.forge.clients import get_forge_client


async def open_pull(handle: JobHandle, forge: Board, finished: Finished, base: str, guard: Guard) -> WriteResult:
    """Open the pull request of the pushed branch, or find the one that is open."""
    key, branch = handle.get_write_key("pull"), handle.build_workspace_spec().branch
    body = _sign_description(handle, forge, finished, _build_first_description(handle, finished), key)
    title = _format_title(handle, forge, finished, finished.title or handle.title)
    repo = handle.services.boards.get_repo(handle.prefix, handle.key)
    assert repo is not None
    operation = OpenPull(branch, base, title, body, is_draft=bool(finished.hand_to), repository_id=repo.repository_id)
    if handle.delivery.pull_write_key == key:  # it may have been sent while no worker waited for it, and closed since
        forge.writes.attempted_keys.add(key)
    handle.update_delivery(pull_write_key=key)
    ordering_key = build_item_id(f"pull {branch}", repo.repository_id)
    result = await forge.queue(handle.prefix, ordering_key, operation, key, guard=guard).wait()
    if pull := result.pull:
        _record_pull(handle, forge, pull)
        handle.update_delivery(pull_head=handle.delivery.head)
    return result


async def fetch_current_pull(handle: JobHandle, forge: Board) -> Pull:
    """Read the job's pull request. If it was closed and its branch has an open one, make that the job's.

    A recovered job may name the closed one: its instance died between opening the next and recording it.
    """
    client = get_forge_client(forge, handle.prefix, Forge, get_repository_id(handle.delivery.pull_id))
    pull = await client.pull(handle.delivery.pull_id)
    if pull.state == "closed" and not handle.delivery.is_offered_pull:
        pull = await client.find_pull(handle.build_workspace_spec().branch) or pull
    _record_pull(handle, forge, pull)
    return pull


def _record_pull(handle: JobHandle, forge: Board, pull: Pull) -> None:
    if pull.id != handle.delivery.pull_id and forge.mirror.notes(pull.id):
        handle.update_claim(is_inherited=True)  # those comments arrived before the job had the pull request
    handle.update_delivery(pull_id=pull.id, pull_url=pull.url)


class OwnPull:
    """The job's open pull request, as it was read for the delivery of `finished`."""

    def __init__(self, handle: JobHandle, forge: Board, pull: Pull, finished: Finished) -> None:
        self._handle, self._forge, self._pull, self._finished = handle, forge, pull, finished
        self._body = signature.parse_post(pull.body)
        self._can_edit = isinstance(forge.get_client(handle.prefix), PullEditing)
        last = handle.delivery.last_delivered or handle.read_recovered_job().last_delivered
        self._previous = last if last and last.pull == pull.id else None
        """The last summary's record. It is None until a person or an agent has been given this pull request."""
        self._is_head_new = not self._previous or self._previous.head != compute_text_digest(handle.delivery.head)

    async def takes_summary(self) -> bool:
        """Return True if the summary is the description: this run opened the pull request, or first delivers it."""
        record, forge, pull = self._body.record, self._forge, self._pull
        if not pull.body:  # a forge need not report it
            await retry_while_unavailable(partial(forge.fetch, [pull.id]))
            record = entry.record if (entry := forge.mirror.entry(pull.id)) else None
        if record and record.key == self._handle.get_write_key("pull"):
            return True
        is_reply = bool(pull_conventions.list_pull_answers(self._finished))
        return self._previous is None and self._is_description_own() and not is_reply

    def get_unused_description(self) -> str:
        """Return the new description that the agent gave, if it cannot replace the current one."""
        return "" if self._is_description_own() else self._finished.description or ""

    async def update_pull(self, delivered: Delivered, summary_url: str | None, guard: Guard) -> Delivered | WriteResult:
        """Return `delivered` with the state of the pull request, or the result of a write that was dropped.

        `summary_url` is None if the summary is the description. A refused edit does not stop the delivery.
        """
        handle, pull, finished = self._handle, self._pull, self._finished
        if not self._can_edit:
            return delivered
        title, title_digest = self._select_title()
        reviewers, requested = self._select_reviewers()
        keeps_draft = pull_conventions.is_persons_draft(pull, self._previous) and not handle.delivery.has_made_draft
        change = PullChange(
            title=title,
            body=self._build_body(summary_url),
            is_draft=pull_conventions.decide_draft(pull, finished, keeps_draft=keeps_draft),
            add_reviewers=reviewers,
        )
        if change.is_draft:
            handle.update_delivery(has_made_draft=True)
        if change != PullChange():
            operation = EditPull(change, compute_text_digest(pull.title), compute_text_digest(pull.body))
            key = handle.get_write_key("pull-edit")
            result = await self._forge.queue(handle.prefix, pull.id, operation, key, guard=guard).wait()
            if result.status == "dropped":
                return result
            if not result.sent:
                title_digest = compute_text_digest(pull.title) if title else title_digest
                requested = self._previous.requested if self._previous else None
        if not finished.hand_to:
            handle.update_delivery(has_made_draft=False)
        head = compute_text_digest(handle.delivery.head)
        return replace(delivered, title=title_digest, head=head, requested=requested, keeps_draft=keeps_draft)

    def _is_description_own(self) -> bool:
        return self._can_edit and pull_conventions.is_unedited(self._pull.body)

    def _select_title(self) -> tuple[str | None, str]:
        """Return the new title or None, and the digest of the last title that the fleet chose."""
        current, finished = compute_text_digest(self._pull.title), self._finished
        own = self._previous.title if self._previous else current if self._is_description_own() else ""
        title = _format_title(self._handle, self._forge, finished, finished.title or self._pull.title)
        if own == current:
            return (None if title == self._pull.title else title), compute_text_digest(title)
        return None, current if finished.title and title == self._pull.title else own

    def _select_reviewers(self) -> tuple[tuple[str, ...], float | None]:
        """Return whose review to request, and the new `Delivered.requested`."""
        handle, requested = self._handle, self._previous.requested if self._previous else None
        if self._finished.hand_to:
            return (), requested
        pending = handle.services.boards.list_pending_comments(handle.key, handle.prefix)
        unread_ids = {comment.note for comment in pending if comment.id not in self._finished.answers}
        reviews = (note for note in self._forge.mirror.notes(self._pull.id) if note.id not in unread_ids)
        answered = pull_conventions.list_change_requests(reviews, requested or 0)
        identity = self._forge.get_identity(handle.prefix)
        first = [identity.reviewer] if requested is None and identity.two_account else []
        authors = (note.author for note in (*answered, *self._list_outdated_approvals()))
        reviewers = pull_conventions.list_new_reviewers(self._pull, [*first, *authors])
        return reviewers, max([requested or 0, *(note.created_at for note in answered)])

    def _list_outdated_approvals(self) -> tuple[Note, ...]:
        """Return the approvals of earlier commits, if the fleet's merge needs an approval of the delivered one."""
        handle = self._handle
        if not ((repo := handle.services.boards.get_repo(handle.prefix, handle.key)) and repo.merge == "approved"):
            return ()
        # The forge may not show the pushed commit yet.
        head = handle.delivery.head if self._is_head_new else self._pull.head
        verdicts = collect_verdicts(self._forge.mirror.notes(self._pull.id), head)
        return () if verdicts.approvals else verdicts.outdated_approvals

    def _build_body(self, summary_url: str | None) -> str | None:
        """Return the new description, or None if it is current or a person has edited it."""
        handle, finished, record = self._handle, self._finished, self._body.record
        if not (record and self._is_description_own()):
            return None
        description = parse_description(self._body.text)
        assumptions = (*description.assumptions, *handle.attempt.assumptions)
        if summary_url is None:
            description = _build_first_description(handle, finished)
        elif finished.description:
            description = PullDescription(text=finished.description)
        elif self._is_head_new:
            description = replace(description, update_urls=(*description.update_urls, summary_url or self._pull.url))
        description = replace(description, assumptions=assumptions)
        body = _sign_description(handle, self._forge, finished, description, record.key)
        return None if signature.parse_post(body).text == self._body.text else body


def _build_first_description(handle: JobHandle, finished: Finished) -> PullDescription:
    parts = (wording.format_excluded_paths(handle.delivery), finished.summary.strip(), finished.description)
    return PullDescription(text="\n\n".join(filter(None, parts)), assumptions=handle.attempt.assumptions)


def _sign_description(
    handle: JobHandle, forge: Board, finished: Finished, description: PullDescription, key: str
) -> str:
    """The record has a digest of the text as it is read back, by which a person's edit is detected."""
    item = handle.item
    reference = (
        forge.names.format_link(item, get_repository_id(item.id))
        if forge is handle.board
        else item.url or item.identifier
    )
    text = _disarm_text(handle, finished, format_description(description, reference, is_resolved=finished.is_resolved))

    def sign_text(post: ParsedPost) -> str:
        record = Record(key=key, item_key=handle.key, text_digest=compute_text_digest(post.text))
        return forge.sign_text(handle.prefix, text, record)

    return sign_text(signature.parse_post(sign_text(ParsedPost(""))))


def _format_title(handle: JobHandle, forge: Board, finished: Finished, title: str) -> str:
    return forge.format_title(_disarm_text(handle, finished, title))


def _disarm_text(handle: JobHandle, finished: Finished, text: str) -> str:
    references = list_references(handle.services, handle.agent, handle.item)
    return disarm_closing_keywords(remove_invisible_characters(text), references, closes_item=finished.is_resolved)
