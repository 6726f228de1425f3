"""A tracker and forge that live in memory, for tests and simulations. It needs only anyio, and no real time."""

import hmac
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Literal

import anyio
import anyio.lowlevel

from runtime.domain.errors import NotFound
from runtime.domain.model.items import (
    Anchor,
    Attachment,
    Blocker,
    Change,
    Comment,
    Draft,
    Item,
    Outline,
    Relation,
    Thread,
    Verdict,
    normalize_name,
)
from runtime.domain.model.labels import Labels
from runtime.domain.model.pulls import CheckResult, Checks, CommitIdentity, Pull, PullChange, PullReview
from runtime.domain.model.repositories import COORDINATION_ID, build_item_id
from runtime.domain.ports.tracker import Changes, Missed, Observer, Unobserved, bounded
from runtime.testing.memory_board import MemoryBoard
from runtime.testing.memory_items import PERSON

__all__ = [
    "BOARDS",
    "PERSON",
    "AtomicClient",
    "ForgeClient",
    "MemoryBoard",
    "MemoryClient",
    "TrackerClient",
    "WatchClient",
]


BOARDS: dict[str, MemoryBoard] = defaultdict(MemoryBoard)
"""The boards that a fleet file can name. One is made when it is first asked for."""


class TrackerClient:
    """One account's view of a board, with neither the watch nor the forge. Like most trackers it ignores keys."""

    def __init__(
        self, board: MemoryBoard, account: str = "bot", labels: Labels | None = None, observer: Observer | None = None
    ) -> None:
        self.board = board
        self.account = account
        self.labels = labels or Labels()
        self.observer = observer or Unobserved()
        self.request_count = 0
        self.repository_id = COORDINATION_ID

    async def perform_request[T](self, verb: str, act: Callable[[], T]) -> T:
        """Every request passes through here. Override it to delay or fail a request, before or after `act`
        applies it.
        """
        await anyio.lowlevel.checkpoint()
        return act()

    async def _send_request[T](self, verb: str, act: Callable[[], T]) -> T:
        self.request_count += 1
        self.board.requests[verb] += 1
        self.observer.request(verb, 200)
        return await self.perform_request(verb, act)

    async def check(self) -> None:
        await self._send_request("check", lambda: None)

    async def whoami(self) -> str:
        return await self._send_request("whoami", lambda: self.account)

    async def can_write(self, account: str) -> bool:
        return await self._send_request("can_write", lambda: self.board.can_write(account, self.repository_id))

    async def is_member(self, account: str) -> bool:
        return await self._send_request("is_member", lambda: account not in self.board.outsiders - self.board.readers)

    async def candidates(self) -> Sequence[Item]:
        return await self._send_request("candidates", lambda: self.board.find(open=True))

    async def in_states(self, states: Sequence[str]) -> Sequence[Item]:
        names = set(map(normalize_name, states))
        return await self._send_request(
            "in_states", lambda: [i for i in self.board.find() if normalize_name(i.state) in names]
        )

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        return await self._send_request(
            "list_closed_items", lambda: [item for item in self.board.find(open=False) if item.updated_at >= int(since)]
        )

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        return await self._send_request("fetch", lambda: [self.board.items[i] for i in ids if i in self.board.items])

    async def changes(self, cursor: str | None) -> Changes:
        return await self._send_request("changes", lambda: self.board.changes(cursor, self.labels.tracking))

    async def read(self, item: Item) -> Thread:
        return await self._send_request("read", lambda: self.board.thread(item.id))

    async def missed(self, item_id: str, after: float | None, max_count: int, max_bytes: int) -> Missed:
        return await self._send_request(
            "missed", lambda: bounded(self.board.comments(item_id), after, max_count, max_bytes)
        )

    async def blockers(self, item_id: str) -> Sequence[Blocker]:
        return await self._send_request("blockers", lambda: self.board.blockers(item_id))

    async def acknowledge(self, item: Item) -> None:
        await self._send_request("acknowledge", lambda: self.board.acknowledged.append(item.id))

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        return await self._send_request("comment", lambda: self.board.say(item_id, body, by=self.account))

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        return await self._send_request("edit_comment", lambda: self.board.edit_comment(item_id, comment_id, body))

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        await self._send_request("delete_comment", lambda: self.board.delete_comment(item_id, comment_id))

    async def update(self, item: Item, change: Change) -> Item:
        return await self._send_request("update", lambda: self.board.apply(item.id, change, by=self.account))

    async def create(self, draft: Draft, key: str) -> Item:
        return await self._send_request(
            "create",
            lambda: self.board.create(
                draft.title,
                draft.body,
                draft.labels,
                draft.assignees,
                by=self.account,
                repository_id=self.repository_id,
            ),
        )

    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        await self._send_request("link", lambda: self.board.link(item_id, relation, other_id))

    async def add_child(self, parent_id: str, child_id: str) -> None:
        await self._send_request("add_child", lambda: self.board.add_child(parent_id, child_id))

    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        ids = (None, *(comment.id for comment in comments))
        found = [each for owner in ids for each in self.board.attachments.get(item.id, ()) if each.comment_id == owner]
        return await self._send_request("list_attachments", lambda: found) if found else ()

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        return await self._send_request("download_attachment", lambda: self.board.read_file(attachment.url, max_bytes))

    async def prepare_labels(self, extra: Sequence[str], create: bool) -> Sequence[str]:
        def act() -> list[str]:
            required = [*self.labels.by_key().values(), *extra]
            if create:
                self.board.known_labels.update(map(normalize_name, required))
            return [label for label in required if normalize_name(label) not in self.board.known_labels]

        return await self._send_request("prepare_labels", act)


class WatchClient(TrackerClient):
    async def watch(self) -> AsyncIterator[None]:
        changed = anyio.Event()

        def wake() -> None:
            changed.set()

        self.board.listeners.append(wake)
        try:
            while True:
                yield  # the first one covers what changed before the watch began
                await changed.wait()
                changed = anyio.Event()
        finally:
            self.board.listeners.remove(wake)


class AtomicClient(TrackerClient):
    async def comment_with(
        self, item_id: str, body: str, change: Change, edits: Mapping[str, str], seen: Outline
    ) -> Thread | None:
        board = self.board

        def act() -> Thread | None:
            if Outline.of(board.item(item_id), (comment.id for comment in board.comments(item_id))) != seen:
                return None
            board.say(item_id, body, by=self.account)
            board.apply(item_id, change, by=self.account)
            for comment_id, text in edits.items():
                board.edit_comment(item_id, comment_id, text)
            return board.thread(item_id)

        return await self._send_request("comment_with", act)


class ForgeClient(TrackerClient):
    async def check_pull_access(self) -> None:
        """Every account may open pull requests."""

    async def git_authorization(self) -> str:
        return f"Bearer {self.account}"

    async def default_branch(self) -> str:
        return await self._send_request("default_branch", lambda: self.board.default_branch)

    async def find_pull(self, branch: str) -> Pull | None:
        return await self._send_request("find_pull", lambda: self.board.find_pull(branch))

    async def open_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        return await self._send_request(
            "open_pull",
            lambda: self.board.open_pull(
                branch, title, body, by=self.account, repository_id=self.repository_id, base=base
            ),
        )

    async def pull(self, pull_id: str) -> Pull:
        return await self._send_request("pull", lambda: self.board.pull(pull_id))

    async def checks(self, ref: str) -> Checks:
        ref = build_item_id(ref, self.repository_id) if ref == self.board.default_branch else ref
        return await self._send_request("checks", lambda: self.board.checks(ref))

    async def log_tail(self, check: CheckResult) -> str:
        return await self._send_request("log_tail", lambda: self.board.logs.get(check.id, ""))

    async def reviews(self, pull_id: str) -> Sequence[Comment]:
        return await self._send_request("reviews", lambda: self.board.reviews(pull_id))

    async def open_draft_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        return await self._send_request(
            "open_pull",
            lambda: self.board.open_pull(
                branch, title, body, by=self.account, repository_id=self.repository_id, base=base, is_draft=True
            ),
        )

    async def edit_pull(self, pull_id: str, change: PullChange) -> Pull:
        return await self._send_request("edit_pull", lambda: self.board.edit_pull(pull_id, change, by=self.account))

    async def get_commit_identity(self) -> CommitIdentity:
        return await self._send_request(
            "get_commit_identity", lambda: CommitIdentity(self.account, f"{self.account}@memory.invalid")
        )

    async def list_required_checks(self, branch: str) -> Sequence[str] | None:
        return await self._send_request("list_required_checks", lambda: self.board.required_checks)

    async def submit_review(self, pull_id: str, review: PullReview) -> None:
        def act() -> None:
            verdict = None
            if review.verdict != "comment" and self.board.pull(pull_id).author != self.account:
                verdict = Verdict("approved" if review.verdict == "approve" else "changes_requested", review.commit)
            summary = self.board.review(pull_id, review.body, by=self.account, verdict=verdict)
            for index, comment in enumerate(review.comments):
                anchor = Anchor(thread=f"{summary.id}-{index}", path=comment.path, line=comment.line)
                self.board.review(pull_id, comment.body, by=self.account, anchor=anchor)

        await self._send_request("submit_review", act)

    async def reply_to_thread(self, pull_id: str, thread: str, body: str) -> None:
        def act() -> Comment:
            for comment in self.board.reviews(pull_id):
                if comment.anchor and comment.anchor.thread == thread:
                    return self.board.review(pull_id, body, by=self.account, anchor=comment.anchor)
            raise NotFound(f"Pull request {pull_id} has no thread {thread}.")

        await self._send_request("reply_to_thread", act)

    async def resolve_thread(self, pull_id: str, thread: str) -> bool:
        await self._send_request("resolve_thread", lambda: self.board.resolved_threads.add(thread))
        return True

    async def update_branch(self, pull_id: str, expected_head: str) -> None:
        def act() -> None:
            self.board.push(self.board.get_mergeable_pull(pull_id, expected_head).branch)
            self.board.set_behind(pull_id, False)

        await self._send_request("update_branch", act)

    async def merge_pull(self, pull_id: str, expected_head: str) -> Literal["merged", "scheduled"]:
        return await self._send_request("merge_pull", lambda: self.board.request_merge(pull_id, expected_head))

    async def cancel_merge(self, pull_id: str) -> None:
        await self._send_request("cancel_merge", lambda: self.board.unschedule_merge(pull_id))


class MemoryClient(WatchClient, ForgeClient, AtomicClient):
    """A client with every ability. A webhook is authentic when `x-memory-secret` is the secret."""

    def authentic(self, headers: Mapping[str, str], body: bytes, secret: str) -> bool:
        return hmac.compare_digest(headers.get("x-memory-secret", "").encode(), secret.encode())
