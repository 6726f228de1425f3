"""Whether an agent responds to a trusted comment, and how."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.jobs import Phase
from runtime.domain.model.mirror import InboxEntry, Note
from runtime.domain.model.preconditions import Guard
from runtime.domain.rules.identity import Identity, Trust, get_item_ownership, get_project_ownership
from runtime.domain.text.mentions import find_mentions, find_vocatives
from runtime.domain.text.quotations import remove_quotations

Handling = Literal["ignore", "notice", "keep", "answer", "interrupt", "next turn", "resume", "reply"]
PULL_ID_PREFIX = "pull-"
"""Precedes the id of a pull request's comment when that comment is routed to the job on its item."""
_EDIT_SUFFIX = re.compile(r"\.[0-9a-f]{8}$")


class RoutingDecision(NamedTuple):
    rule: int
    should_respond: bool
    reason: str


def build_edit_id(note: Note) -> str:
    """Return the id under which the current text of the edited `note` is routed and answered."""
    return f"{note.id}.{hashlib.sha256(note.text.encode()).hexdigest()[:8]}"


def parse_edit_id(edit_id: str) -> str:
    """Return the id of the comment from which `build_edit_id` made `edit_id`. Any other id is returned as it is."""
    return _EDIT_SUFFIX.sub("", edit_id)


def find_addressed_names(text: str, trust: Trust) -> tuple[str, ...]:
    """Return `Note.addressees`. A person counts only if spoken to: a comment that refers to one may be for an agent."""
    mentions = find_mentions(text)
    agents = ((mentions.slash | mentions.at) & trust.handles) | (mentions.at & trust.machines)
    return tuple(sorted(agents | find_vocatives(text)))


def is_for_others(addressees: Collection[str], handle: str, account: str) -> bool:
    """Return True if a comment has `addressees`, and the agent with `handle` and `account` is not among them."""
    return bool(addressees) and not {normalize_name(handle), normalize_name(account)} & set(addressees)


def find_skip_reason(note: Note, item: Item, entry: InboxEntry, agent: Identity) -> str | None:
    """Return why `note`, which addresses no agent, must not reach `agent` although the routing rules let it."""
    if note.verdict and note.verdict.state == "approved":
        return "it is an approval"
    if note.review and not item.open:
        return "the pull request has ended"
    names = {*note.addressees} & {*entry.slash_mentions, *entry.at_mentions}  # of appended lines, only theirs count
    is_skipped = not note.verdict and is_for_others(names, agent.handle, agent.account)
    return "it is addressed to someone else" if is_skipped else None


def list_addressees(entry: InboxEntry, agents: Sequence[Identity], owner: str) -> list[Identity]:
    """Return the `agents` that the comment addresses. For a shared account, that is `owner`, or else the first."""
    names = {*entry.slash_mentions, *entry.at_mentions}
    chosen = [agent for agent in agents if normalize_name(agent.handle) in names]
    for account in entry.at_mentions:
        sharing = [agent for agent in agents if agent.two_account and normalize_name(agent.account) == account]
        if sharing and not any(agent in chosen for agent in sharing):
            chosen.append(next((agent for agent in sharing if agent.prefix == owner), sharing[0]))
    return chosen


def decide_routing(
    note: Note, item: Item, agent: Identity, *, addressed: bool, parked: bool, engage: bool
) -> RoutingDecision:
    """Apply the five routing rules to `note`. The first that matches decides."""
    is_by_its_account = (
        agent.two_account
        and agent.alone
        and normalize_name(note.author) == normalize_name(agent.account)
        and not note.handle
    )
    if normalize_name(note.handle) == normalize_name(agent.handle) or is_by_its_account:
        return RoutingDecision(1, False, "it is the agent's own")
    if addressed:
        return RoutingDecision(2, True, "it addresses the agent")
    if parked and note.source == "person":
        return RoutingDecision(3, True, "a person commented on an item that the agent parked")
    ownership = get_item_ownership(item, agent)
    if (get_project_ownership(item, agent) if ownership == "unassigned" else ownership) == "other":
        return RoutingDecision(4, False, "the item is a teammate's")
    if engage and note.source == "person":
        return RoutingDecision(5, True, "nobody is addressed, and the agent is set to engage")
    return RoutingDecision(5, False, "nobody is addressed")


def decide_handling(
    decision: RoutingDecision, *, held: bool, phase: Phase | None, person: bool, on_pull: bool, finding: bool = False
) -> Handling:
    """Return what is done with the comment. `phase` is that of the agent's own job on the item, if it has one.

    `finding` is True for a review bot's comment on a pull request.
    """
    addressed = decision.rule == 2
    if decision.rule == 1 or not (addressed or person or finding):
        return "ignore"
    if held:
        return "notice" if addressed else "keep" if phase else "ignore"
    match phase:
        case None | "done" | "released":
            return "reply" if decision.should_respond else "ignore"
        case "parked":
            return "answer" if person and not on_pull else "keep"
        case "planned":
            return "resume"
        case "review":
            return "resume" if addressed or on_pull else "ignore"
        case _:
            return "interrupt" if addressed else "next turn"


def has_own_text(note: Note) -> bool:
    """Return False if `note` is empty or only quotes an outsider, so that it cannot answer a question."""
    return bool(remove_quotations(note.text))


def list_question_answers(notes: Sequence[Note], question_key: str) -> list[Note]:
    """Return people's comments that follow the question `question_key`, except those that are only for someone else."""
    for index, note in enumerate(notes):
        if note.source == "agent" and note.record and note.record.key == question_key:
            candidates = (later for later in notes[index + 1 :] if later.source == "person" and has_own_text(later))
            answers = (later for later in candidates if not (later.record and later.record.notice))
            return [later for later in answers if not is_for_others(later.addressees, note.handle, note.author)]
    return []


class ThreadSnapshot(NamedTuple):
    """The comments to test, and one item's responses. A pull request's comment has `PULL_ID_PREFIX` on its item."""

    comment_ids: Iterable[str]
    answered_ids: Mapping[str, Collection[str]]
    """The result of `index_answers`, which the mirror caches."""
    queued_guards: Sequence[Guard] = ()
    """The guards of the item's writes that are still in the outbox."""


def index_answers(notes: Iterable[Note]) -> dict[str, set[str]]:
    """Return the ids of the comments that `notes` answer, by normalized handle. A deleted response still counts.

    The answer to an edit also answers the comment itself, which is what a new state directory routes again.
    """
    answered_ids: dict[str, set[str]] = {}
    for note in notes:
        if note.source == "agent" and note.record:
            answers = note.record.answers
            answered_ids.setdefault(normalize_name(note.handle), set()).update(answers, map(parse_edit_id, answers))
    return answered_ids


def merge_pull_answers(
    on_pull: Mapping[str, Collection[str]], on_item: Mapping[str, Collection[str]]
) -> dict[str, set[str]]:
    """Return a pull request's `index_answers`, including the responses that were posted on its item."""
    merged = {handle: set(ids) for handle, ids in on_pull.items()}
    for handle, ids in on_item.items():
        pull_ids = (each.removeprefix(PULL_ID_PREFIX) for each in ids if each.startswith(PULL_ID_PREFIX))
        merged.setdefault(handle, set()).update(pull_ids)
    return merged


def list_unanswered_comments(thread: ThreadSnapshot, agent: Identity | None) -> list[str]:
    """Return the `thread.comment_ids` with no response, posted by any instance or queued, from `agent` or from any."""
    handles = [normalize_name(agent.handle)] if agent else thread.answered_ids
    answered = [thread.answered_ids.get(handle, ()) for handle in handles]
    answered += [guard.replies_to for guard in thread.queued_guards if not agent or guard.prefix == agent.prefix]
    return [comment_id for comment_id in thread.comment_ids if not any(comment_id in ids for ids in answered)]
