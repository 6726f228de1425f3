"""Routes each inbox entry to the agents that it concerns, and removes the pending comments that are resolved."""

from collections.abc import Iterable
from typing import NamedTuple

from runtime.api import (
    Board,
    Guard,
    Item,
    ItemHeld,
    Kind,
    Message,
    Note,
    Tick,
    compute_write_key,
    normalize_name,
    split_key,
)
from runtime.domain.model.comments import PendingComment
from runtime.domain.model.messages import CommentsArrived, CommentsResolved, ItemAssigned, PendingChanged
from runtime.domain.model.mirror import DESCRIPTION_ID, InboxEntry
from runtime.domain.rules import approvals, claims, comments, plan_proposals
from runtime.domain.rules.identity import Identity
from runtime.domain.text import wording
from runtime.state.comment_ledger import NoticeFlag
from runtime.tracker import recipients

RETRY_DELAY = 1
"""Seconds between attempts to route a comment that waits for its item's next owner, or for its description."""


class _IncomingComment(NamedTuple):
    board: Board
    item: Item
    note: Note
    entry: InboxEntry
    work: recipients.Work

    @property
    def work_key(self) -> str:
        """The key of the job's item, or else of the comment's."""
        return self.work.job.key if self.work.job else self.entry.key


class CommentRouter(Kind):
    subscribes = (CommentsArrived, CommentsResolved, ItemHeld)

    async def start(self) -> None:
        self._remove_resolved(self.context.comments)
        await self.receive(CommentsArrived())

    async def receive(self, message: Message) -> None:
        if isinstance(message, ItemHeld):
            self.context.comments.set_notice_flag(message.name, "hold_noticed", False)
        if isinstance(message, CommentsResolved):
            self._remove_resolved(each for each in self.context.comments if message.name in (each.key, each.on))
        self._counted_keys: set[tuple[str, str]] = set()
        """The work keys and prefixes whose exchange is counted. Comments that arrive together cause one run."""
        for board in self.context.boards:
            # One run answers a new description together with the comments and review requests that came with it.
            waiting_keys = {entry.key for entry in board.inbox if entry.is_unverified}
            for entry in [entry for entry in board.inbox if not entry.is_unverified]:
                comment = self._read_comment(board, entry)
                if comment and ((entry.key in waiting_keys and not comment.work.job) or self._must_wait(comment)):
                    self.context.after(RETRY_DELAY, Tick())
                    continue
                board.inbox.remove_entry(entry)  # in the same commit as the result of routing it
                if comment:
                    self._route_comment(comment)

    def _remove_resolved(self, candidates: Iterable[PendingComment]) -> None:
        for pending in candidates:
            if not self.context.boards.is_unresolved(pending):
                self.context.comments.remove_pending(pending.key, pending.prefix, [pending.id])

    def _read_comment(self, board: Board, entry: InboxEntry) -> _IncomingComment | None:
        item_id = split_key(entry.key)[1]
        stored, note = board.mirror.entry(item_id), board.mirror.get_note(item_id, entry.note)
        if stored is None or note is None or note.source == "outsider":
            return None
        work = recipients.find_work(self.context.boards, board, stored)
        return _IncomingComment(board, stored.item, note, entry, work)

    def _must_wait(self, comment: _IncomingComment) -> bool:
        """Return True if the comment is on a pull request, for an agent that is about to claim its item."""
        board, _, _, entry, work = comment
        if work.key == entry.key:
            return False
        if job := work.job:
            hand_to = getattr(job.delivery.delivered or job.attempt.outcome, "hand_to", "")
            return bool(hand_to) and job.phase in ("publishing", "done")
        owners = recipients.list_next_owners(self.context.boards, work)
        if not (owners := [prefix for prefix in owners if not self.context.leadership.is_standby(prefix)]):
            return False
        addressees, _ = recipients.find_recipients(self.context.boards, board, entry, work, owners[0])
        return not addressees or any(agent.prefix in owners for agent in addressees)

    def _route_comment(self, comment: _IncomingComment) -> None:
        board, item, note, entry, work = comment
        if note.source == "person" and not entry.only_prefix:
            self.context.comments.reset_counters(comment.work_key)
        if _is_part_of_hand_off(comment):
            return
        boards, owner = self.context.boards, ""
        if note.id == DESCRIPTION_ID:  # a mention of a shared account is for the agent that the item is offered to
            agents = recipients.rank_agents(boards, board, work, "")
            owner = next((agent.prefix for agent in agents if recipients.is_offered_to(board, item, agent)), "")
        addressees, default_agent = recipients.find_recipients(boards, board, entry, work, owner)
        for agent in addressees:
            self._route_to_agent(comment, agent, is_addressed=True)
        if default_agent and not (addressees or entry.is_edit or note.id == DESCRIPTION_ID):
            self._route_to_agent(comment, default_agent, is_addressed=False)

    def _route_to_agent(self, comment: _IncomingComment, agent: Identity, *, is_addressed: bool) -> None:
        (board, item, note, entry, (_, _, job)), work_key = comment, comment.work_key
        context, prefix, is_person = self.context, agent.prefix, note.source == "person"
        if entry.only_prefix not in ("", prefix):
            return
        own_job = job if job and job.prefix == prefix else None
        key, phase = (own_job.key, own_job.phase) if own_job else (entry.key, None)
        engage = context.settings.agents[prefix].ambiguous_bias == "engage" and not item.has(board.labels.tracking)
        is_parked, is_held = phase == "parked", context.boards.is_held(work_key)
        decision = comments.decide_routing(note, item, agent, addressed=is_addressed, parked=is_parked, engage=engage)
        # With no forge there is no pull request, and review happens on the item.
        on_pull = item.is_pull or bool(own_job and phase == "review" and not own_job.delivery.pull_id)
        is_finding = item.is_pull and _is_review_bot(board, note)
        handling = comments.decide_handling(
            decision, held=is_held, phase=phase, person=is_person, on_pull=on_pull, finding=is_finding
        )
        if handling == "answer" and not comments.has_own_text(note):
            handling = "keep"
        pending = PendingComment(
            id=entry.id if key == entry.key else comments.PULL_ID_PREFIX + entry.id,
            key=key,
            on=entry.key,
            note=note.id,
            prefix=prefix,
            addressed=is_addressed,
            person=is_person,
        )
        skip_reason = None
        if handling != "ignore":
            skip_reason = self._find_skip_reason(comment, agent, is_addressed=is_addressed)
            skip_reason = skip_reason or self._admit_comment(comment, pending, has_job=bool(own_job))
        if skip_reason or (context.mode.terminal and not own_job):
            handling = "ignore"
        summary, reason = f"comment {note.id} by {note.author}: {handling}", skip_reason or decision.reason
        context.log_decision(summary, f"rule {decision.rule}, {reason}", key, prefix, quiet=handling == "ignore")
        if handling == "notice":
            self._post_notice_once(comment, prefix, "hold_noticed", wording.format_held_notice(board.labels))
        if handling != "ignore":
            context.comments.add_pending(pending)
            context.publish(PendingChanged(key) if own_job else ItemAssigned(prefix, key, reply=True))

    def _find_skip_reason(self, comment: _IncomingComment, agent: Identity, *, is_addressed: bool) -> str | None:
        board, item, note, entry, _ = comment
        if note.id == DESCRIPTION_ID:
            is_offered = recipients.is_offered_to(board, item, self.context.settings.agents[agent.prefix])
            return "the item is offered to the agent" if is_offered else None
        job = comment.work.job
        if job and job.phase == "planned" and plan_proposals.is_approval(note.text, agent):
            return "the plan is approved already"
        if _is_plain_review_approval(comment, agent):
            return (
                "it only approves the change, which needs no run; to accept it, use the dashboard or boardmate accept"
            )
        return None if is_addressed else comments.find_skip_reason(note, item, entry, agent)

    def _admit_comment(self, comment: _IncomingComment, pending: PendingComment, *, has_job: bool) -> str | None:
        """Return why `pending` must be ignored. Otherwise count it as an exchange, unless a person wrote it."""
        context, prefix = self.context, pending.prefix
        if not context.boards.is_unresolved(pending):
            return "it has been answered"
        if not has_job and context.leadership.is_standby(prefix):
            return "another instance is on duty"
        if not pending.person and (comment.work_key, prefix) not in self._counted_keys:
            limit = context.settings.agents[prefix].limits.agent_exchanges
            if context.comments.get_exchange_count(comment.work_key) >= limit:
                self._post_notice_once(comment, prefix, "muted", wording.format_muted_notice(limit))
                return "agents have prompted each other too often here"
            context.comments.count_exchange(comment.work_key)
            self._counted_keys.add((comment.work_key, prefix))
        return None

    def _post_notice_once(self, comment: _IncomingComment, prefix: str, flag: NoticeFlag, text: str) -> None:
        is_standby = self.context.leadership.is_standby(prefix)
        if not is_standby and self.context.comments.set_notice_flag(comment.work_key, flag, True):
            key = compute_write_key(flag, comment.item.id, comment.note.id)
            comment.board.notice(prefix, comment.item.id, text, key, guard=Guard(comment.entry.key, prefix))


def _is_plain_review_approval(comment: _IncomingComment, agent: Identity) -> bool:
    """The label counts too, since a job that is being recovered or is held has not reached its review phase."""
    note, work = comment.note, comment.work
    phase = work.job.phase if work.job else None
    is_in_review = phase == "review" or (phase != "parked" and work.entry.item.has(work.board.labels.review))
    if not is_in_review or (note.verdict and note.verdict.state == "changes_requested"):
        return False
    return approvals.is_review_approval(note.text, (agent.handle, agent.account))


def _is_review_bot(board: Board, note: Note) -> bool:
    """Return True if a bot in `trusted` or `peers` wrote `note`. The fleet's own accounts are no review bots."""
    own = (normalize_name(agent.account) for agent in board.identities.values())
    return note.source == "bot" and board.inbox.trust.is_listed(note.author) and normalize_name(note.author) not in own


def _is_part_of_hand_off(comment: _IncomingComment) -> bool:
    """Return True for an agent's review of the item that it had claimed. The next owner reads it with the item."""
    _, _, note, entry, work = comment
    if not (note.review and note.source == "agent") or work.key == entry.key:
        return False
    notes = work.board.mirror.get_record_index(work.entry.item.id).list_notes()
    return claims.was_claimed_by(notes, note.handle, note.created_at)
