"""Pending comments and reply state, keyed by item and agent.

An item has one shared `ReplyState` row, with an empty id, for its exchanges and notices. Each agent whose reply
failed there has another, with its prefix as the id. Release 0.1.0 counted failures in the shared row: those apply to
every agent that has no row, until a person comments.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from runtime.domain.model.comments import PendingComment, ReplyState
from runtime.state.store.store import Store

type NoticeFlag = Literal["hold_noticed", "muted"]


@dataclass(frozen=True)
class CommentLedger:
    """`key` is an item key, and `prefix` an agent's prefix."""

    store: Store

    def __iter__(self) -> Iterator[PendingComment]:
        return iter(self.store.pending)

    def list_pending_prefixes(self, key: str) -> list[str]:
        return sorted({pending.prefix for pending in self.store.pending.get_group(key).values()})

    def list_pending(self, key: str, prefix: str) -> list[PendingComment]:
        return [pending for pending in self.store.pending.get_group(key).values() if pending.prefix == prefix]

    def add_pending(self, pending: PendingComment) -> None:
        self.store.pending.put(pending.key, pending, f"{pending.prefix} {pending.id}")

    def remove_pending(self, key: str, prefix: str, comment_ids: Iterable[str]) -> None:
        """Call it in the same commit as the queueing of the response."""
        for comment_id in comment_ids:
            self.store.pending.delete(key, f"{prefix} {comment_id}")

    def mark_shown(self, key: str, prefix: str, comment_ids: Iterable[str]) -> None:
        """Record that a run dealt with `comment_ids`, although its summary has not been posted."""
        for comment_id in comment_ids:
            if pending := self.store.pending.get(key, f"{prefix} {comment_id}"):
                self.add_pending(replace(pending, shown=True))

    def get_reply_state(self, key: str, prefix: str) -> ReplyState:
        return self.store.reply_states.get(key, prefix) or self._get_shared(key)

    def count_reply_failure(self, key: str, prefix: str) -> None:
        state = self.get_reply_state(key, prefix)
        self.store.reply_states.put(
            key, ReplyState(reply_failures=state.reply_failures + 1, given_up=state.given_up), prefix
        )

    def give_up_replies(self, key: str, prefix: str) -> None:
        failure_count = self.get_reply_state(key, prefix).reply_failures
        self.store.reply_states.put(key, ReplyState(reply_failures=failure_count, given_up=True), prefix)

    def get_exchange_count(self, key: str) -> int:
        return self._get_shared(key).exchanges

    def count_exchange(self, key: str) -> None:
        """Record that an agent, and no person, triggered a run on the item."""
        self.store.reply_states.put(key, replace(self._get_shared(key), exchanges=self.get_exchange_count(key) + 1))

    def set_notice_flag(self, key: str, flag: NoticeFlag, value: bool) -> bool:
        """Record whether the notice has been posted. Return True if that changed `flag`."""
        shared = self._get_shared(key)
        if is_changed := getattr(shared, flag) != value:
            self.store.reply_states.put(key, replace(shared, **{flag: value}))
        return bool(is_changed)

    def reset_counters(self, key: str) -> None:
        """Restart the item's exchanges and every agent's failures, because a person has intervened."""
        is_hold_noticed = self._get_shared(key).hold_noticed
        self.forget_reply_state(key)
        self.set_notice_flag(key, "hold_noticed", is_hold_noticed)

    def forget_reply_state(self, key: str) -> None:
        self.store.reply_states.clear(key)

    def _get_shared(self, key: str) -> ReplyState:
        return self.store.reply_states.get(key) or ReplyState()
