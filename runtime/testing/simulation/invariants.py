"""The invariants about work and comments. They watch the board and the agents, and never look inside a fleet."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from runtime.domain.model.items import Item
from runtime.domain.model.records import Claim, Delivered
from runtime.domain.rules.announcements import get_repo_slug
from runtime.testing.simulation.agents import ABOUT, RE
from runtime.testing.simulation.environment import Environment
from runtime.testing.simulation.events import AgentRun, Changed, Event, Fetched, Intervened, Posted, Prompted, Recorded
from runtime.testing.simulation.people import TEAMMATE

_WORK = re.compile(r"\bw\d+\b")
_ADDRESS = re.compile(r"/(\S+) what about ([qa]\d+)")


class Invariant:
    number: ClassVar[int]
    statement: ClassVar[str]

    def __init__(self, environment: Environment) -> None:
        self.environment = environment

    def observe_event(self, event: Event) -> None:
        """Checks what must hold at every moment."""

    def iterate_outstanding(self) -> Iterator[str]:
        """Yield a description of each thing that must still happen after the faults have stopped."""
        return iter(())

    def report_violation(self, how: str) -> None:
        self.environment.report_violation(f"Invariant {self.number}: {how}.")


class SingleDelivery(Invariant):
    number, statement = 1, "At most one claim publishes for an item, and no write lands twice."

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._landed: set[tuple[str, ...]] = set()
        self._claim_deliveries: set[tuple[str, Delivered]] = set()
        self._rounds: Counter[str] = Counter()
        """By item: the number of summaries, minus the number of requests for more work."""
        self._work_runs: dict[str, AgentRun] = {}
        """By item: the last run, unless a person has since taken the item back, which its fleet may not know yet."""

    def observe_event(self, event: Event) -> None:
        match event:
            case Posted(by, comment, text, handle, record):
                item = self.environment.get_work_item_id(comment.item_id)
                if record:
                    # Two fleets may each find it right to close one announcement, or to say that an item is held.
                    self._check_unique_write(comment.item_id, record.key, by if record.notice else "")
                    for tag in _WORK.findall(text) if not record.claim else ():
                        self._check_unique_write(comment.item_id, tag)
                if record and record.delivered and not record.claim:
                    self._check_publisher(by, item, "posted a summary")
                    if item == comment.item_id:  # one on a pull request is counted when the claim records it
                        self._count_delivery(f"/{handle}", item)
                if not (record and record.notice) and ABOUT.search(text):
                    self._rounds[item] -= 1
            case Recorded(by, item, record) if record.claim and record.delivered:
                if (item, record.delivered) not in self._claim_deliveries:
                    self._claim_deliveries.add((item, record.delivered))
                    self._count_delivery(by, item)
            case Changed(by, None, after, record) if by and record:
                self._check_unique_write(record.key, "" if after.is_pull else by)
                if after.is_pull:
                    self._check_publisher(by, self.environment.get_work_item_id(after.id), "opened a pull request")
            case Changed(by, Item() as before, after) if by and after.id in self.environment.offered:
                if before.open and not after.open:
                    self._check_publisher(by, after.id, "closed it")
            case Intervened(item, how):
                self._rounds[item] -= 1
                if how == "withdrew":
                    self._work_runs.pop(item, None)
            case Prompted(run, first=True) if run.is_work_run:
                if (other := self._work_runs.get(run.item)) and other.is_working:
                    self.report_violation(f"{run.by} started a run on #{run.item} while {other.by} was working on it")
                self._work_runs[run.item] = run

    def _count_delivery(self, by: str, item: str) -> None:
        self._rounds[item] += 1
        if self._rounds[item] > 1:
            self.report_violation(f"{by} delivered #{item} again, and nobody had asked for more")

    def _check_unique_write(self, *write: str) -> None:
        if write in self._landed:
            self.report_violation(f"a write landed twice ({' '.join(write).strip()})")
        self._landed.add(write)

    def _check_publisher(self, by: str, item: str, how: str) -> None:
        top = find_top_claim(self.environment, item)
        if top is None or top.instance != by:
            self.report_violation(
                f"{by} {how} for #{item}, where the claim of {top.instance if top else 'nobody'} stands"
            )


class _ExpectedResponse(NamedTuple):
    item: str
    handle: str
    """Who must respond. Without one, the comment need only reach the agent that works on the item."""
    at: float


class Comments(Invariant):
    number, statement = 2, "No trusted comment is lost, and none is answered twice."

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._expected: dict[str, _ExpectedResponse] = {}
        self._answered: set[tuple[str, str]] = set()
        self._declined: set[str] = set()
        """The items on which a fleet has said that it could not respond."""
        self._muted: set[str] = set()

    def observe_event(self, event: Event) -> None:
        match event:
            case Posted():
                self._observe_post(event)
            case Changed(by, _, after, record) if by and record and after.is_pull:  # its description is a summary
                for tag in RE.findall(after.body):
                    self._expected.pop(tag, None)
            case Prompted(run, text):
                for tag in ABOUT.findall(text):
                    if tag[0] == "x":
                        self.report_violation(f"an outsider's comment, {tag}, reached /{run.agent.handle}")
                    if tag[0] == "r" and run.is_work_run:
                        self._expected.pop(tag, None)

    def _observe_post(self, event: Posted) -> None:
        environment, on, text, record = self.environment, event.comment.item_id, event.text, event.record
        if record and record.notice:
            if text.startswith("I could not answer"):
                self._declined.add(on)
            if text.startswith("Agents have prompted each other"):
                self._muted.add(environment.get_work_item_id(on))
            if environment.get_item(on).is_pull:
                return  # a link to the summary
        for tag in RE.findall(text) if record and not record.claim else ():
            if (tag, event.handle) in self._answered:
                self.report_violation(f"/{event.handle} answered {tag} twice")
            self._answered.add((tag, event.handle))
            if tag in self._expected and self._expected[tag].handle == event.handle:
                del self._expected[tag]
        for handle, tag in _ADDRESS.findall(text):
            self._expected[tag] = _ExpectedResponse(on, handle, environment.now())
        for tag in ABOUT.findall(text):
            if tag[0] == "r":
                self._expected[tag] = _ExpectedResponse(on, "", environment.now())

    def iterate_outstanding(self) -> Iterator[str]:
        for tag, expected in self._expected.items():
            if not self._is_exempt(tag, expected):
                yield f"the comment {tag} on #{expected.item} is lost"

    def _is_exempt(self, tag: str, expected: _ExpectedResponse) -> bool:
        environment, work = self.environment, self.environment.get_work_item_id(expected.item)
        item, on = environment.get_item(work), environment.get_item(expected.item)
        owner = (
            find_top_claim(environment, work)
            if item.open and item.has(environment.get_labels(work).needs_input)
            else None
        )
        parked = owner is not None and expected.handle in ("", environment.agents[owner.prefix].handle)
        if parked or environment.is_held(work) or on.has(environment.get_labels(on.id).hold):
            return True  # it is kept until a person lets the item go on
        if not expected.handle:
            return not (item.open and on.open) or work in environment.withdrawn_ids
        # The response to a comment on a pull request goes to its item, and so does the word that there will be none.
        if self._declined & {expected.item, work} or (tag[0] == "a" and work in self._muted):
            return True
        # A new state directory starts from the open items, and so misses a fresh comment on a closed one.
        return not on.open and environment.first_read.get(expected.handle, 0) > expected.at


class Holds(Invariant):
    number = 3
    statement = "No run starts on a held item, or under a blocker except the fix, once the fleet has seen it."

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._stops: dict[str, tuple[float, dict[str, float]]] = {}
        """For each held item and open blocker: since when, and when each instance was shown it."""
        self._named: set[str] = set()
        """The pull requests that a summary names. Until then, nothing on the board ties one to its item."""

    def observe_event(self, event: Event) -> None:
        match event:
            case Changed(after=item):
                if item.has(self.environment.get_labels(item.id).hold) or self._is_blocker(item):
                    self._stops.setdefault(item.id, (self.environment.now(), {}))
                else:
                    self._stops.pop(item.id, None)
            case Recorded(record=record) if record.delivered:
                self._named.add(record.delivered.pull)
            case Fetched(by, items, read_at) if self._stops:
                for item in items:
                    if (stop := self._stops.get(item.id)) and stop[0] <= read_at:
                        stop[1].setdefault(by, self.environment.now())
            case Prompted(run, first=True):
                for item_id, (_, shown) in self._stops.items():
                    if shown.get(run.by, self.environment.now()) < self.environment.now() and self._is_run_forbidden(
                        item_id, run
                    ):
                        self.report_violation(
                            f"/{run.agent.handle} started on #{run.item}, though {run.by} had seen #{item_id}"
                        )

    def _is_blocker(self, item: Item) -> bool:
        labels = self.environment.get_labels(item.id)
        return item.open and item.has(labels.tracking) and item.has(labels.ci_blocker)

    def _is_run_forbidden(self, item_id: str, run: AgentRun) -> bool:
        environment, stop = self.environment, self.environment.get_item(item_id)
        if not self._is_blocker(stop):
            is_its_pull = (
                run.is_work_run and item_id in self._named and stop in environment.iterate_item_and_pull(run.item)
            )
            return item_id == run.item or is_its_pull
        named, repo = re.search(r"^Repo: (\S+)", stop.body, re.M), run.settings.repos.get(run.agent.repo)
        repository = environment.get_repository(run.item) if run.item else None
        slug = repository.full_name if repository and repo else get_repo_slug(repo) if repo else None
        if named and slug != named[1]:
            return False
        if run.is_work_run:
            return not environment.get_item(run.item).has(environment.get_labels(run.item).ci_blocker)
        return not run.item or (
            bool(run.comment_tags) and all(tag[0] == "a" for tag in run.comment_tags)
        )  # people get their reply


class Parked(Invariant):
    number, statement = 4, "A parked item moves only on a person's answer."

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._parked: set[str] = set()

    def observe_event(self, event: Event) -> None:
        match event:
            case Posted(by, comment, record=record):
                if record and record.question and comment.item_id not in self.environment.withdrawn_ids:
                    self._parked.add(comment.item_id)
                elif record and record.delivered and comment.item_id in self._parked:
                    self.report_violation(f"#{comment.item_id} was delivered with its question open")
                elif not by and comment.author_can_write:
                    self._parked.discard(comment.item_id)
            case Intervened(item, "withdrew"):
                self._parked.discard(item)
            case Prompted(run, first=True) if run.is_work_run and run.item in self._parked:
                self.report_violation(
                    f"/{run.agent.handle} went on with #{run.item}, whose question no person has answered"
                )
            case Changed(by, Item() as before, after) if by and after.id in self._parked:
                labels = self.environment.get_labels(after.id)
                if not after.open:  # the fix for a CI failure is cancelled when CI passes
                    self._parked.discard(after.id)
                    if not after.has(labels.ci_blocker):
                        self.report_violation(f"{by} closed #{after.id} with its question open")
                elif any(before.has(label) and not after.has(label) for label in (labels.needs_input, labels.claimed)):
                    self.report_violation(
                        f"{by} took its labels off #{after.id}, whose question no person has answered"
                    )


class Quiescence(Invariant):
    number, statement = 7, "When faults stop, every item ends done, in review, parked or held."

    def iterate_outstanding(self) -> Iterator[str]:
        for board in self.environment.boards.values():
            for item in board.find(open=True):
                if not item.is_pull and (why := self._describe_unfinished(item)):
                    yield f"#{item.id} {why}"

    def _describe_unfinished(self, item: Item) -> str | None:
        environment, labels = self.environment, self.environment.get_labels(item.id)
        if item.has(labels.tracking):
            return "still blocks all work" if item.has(labels.ci_blocker) else None
        if environment.is_held(item.id):
            return None
        top, pull = find_top_claim(environment, item.id), environment.get_pull(item.id)
        if TEAMMATE in item.assignees:  # only the claim's own instance touches a teammate's item, to drop its labels
            is_cleaned_up = not (item.has(labels.claimed) and top) or (
                top and (top.instance, top.prefix) in environment.superseded_owners
            )
            return None if is_cleaned_up else "is a teammate's, and still labelled claimed"
        if not item.has(labels.claimed):
            if item.has(labels.ready):
                return None if self._is_waiting_for_plan(item) else "is still on offer"
            # `Plans` checks that a plan offers its items.
            is_unstarted_child = item.id in environment.parents and (top is None or self._is_waiting_for_plan(item))
            return None if is_unstarted_child or item.id in environment.withdrawn_ids else "was dropped"
        if top is None or top.state != "waiting":
            return f"is labelled claimed, and its claim is {top.state if top else 'missing'}"
        if item.has(labels.needs_input):
            return "is parked, though its question was answered" if self._is_answered(item.id) else None
        if not item.has(labels.review):
            return None if item.id in environment.parents.values() else "waits, and no label says for what"
        return f"is in review, though its pull request is {pull.state}" if pull and pull.state != "open" else None

    def _is_waiting_for_plan(self, item: Item) -> bool:
        """A plan's item does not start while a blocker is open or its parent is held, even if a person offers it."""
        environment = self.environment
        if (parent_id := environment.parents.get(item.id)) is None:
            return False
        blockers = (environment.get_item(blocker.id) for blocker in item.blocked_by or ())
        parent, labels = environment.get_item(parent_id), environment.get_labels(parent_id)
        return parent.has(labels.hold) or parent.has(labels.needs_input) or any(each.open for each in blockers)

    def _is_answered(self, item_id: str) -> bool:
        """A comment that addresses only another agent is no answer."""
        answered, asker = False, ""
        for comment, signed in self.environment.get_board(item_id).iterate_posts(item_id):
            if signed.record and signed.record.question:
                answered, asker = False, signed.handle
            elif not signed.handle and comment.author_can_write:
                handles = [handle for handle, _ in _ADDRESS.findall(signed.text)]
                answered = answered or not handles or asker in handles
        return answered


def find_top_claim(environment: Environment, item_id: str) -> Claim | None:
    """The earliest claim of the highest epoch, among all that are on the board, visible or not."""
    records = (signed.record for _, signed in environment.get_board(item_id).iterate_posts(item_id))
    return max((r.claim for r in records if r and r.claim), key=lambda claim: claim.epoch, default=None)
