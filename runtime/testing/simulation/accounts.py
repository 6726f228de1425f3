"""The invariants on status issues and on spend."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from runtime.domain.model.items import Item
from runtime.domain.model.records import Spend
from runtime.domain.model.settings import Limits
from runtime.domain.rules import budgets
from runtime.domain.text.titles import StatusTitle, parse_title
from runtime.state.store.store import COMMIT_DELAY
from runtime.testing.simulation.environment import Environment
from runtime.testing.simulation.events import AgentRun, Changed, Crashed, Event, Prompted, Recorded, Spent
from runtime.testing.simulation.host import SLOWEST_REPLY, SLOWEST_REQUEST
from runtime.testing.simulation.invariants import Invariant


class _Issue(NamedTuple):
    by: str
    at: float
    cycle: int
    open: bool


class Cycles(Invariant):
    number, statement = 5, "A prefix has at most one open status issue, and never reuses a cycle number."

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._issues: dict[str, dict[str, _Issue]] = defaultdict(dict)

    def observe_event(self, event: Event) -> None:
        if not isinstance(event, Changed):
            return
        item, title = event.after, parse_title((event.before or event.after).title)
        if not isinstance(title, StatusTitle):
            return
        issues = self._issues[title.prefix]
        if event.before is None:
            self._check_new_issue(event.by, item, title)
            self.environment.superseded_owners.update(
                (other.by, title.prefix) for other in issues.values() if other.by != event.by
            )
            issues[item.id] = _Issue(event.by, self.environment.now(), title.cycle, open=True)
        elif isinstance(parse_title(item.title), StatusTitle):
            issues[item.id] = issues[item.id]._replace(open=item.open)
        else:
            del issues[item.id]

    def _check_new_issue(self, by: str, item: Item, title: StatusTitle) -> None:
        """No tracker can create an issue only if there is none, so two instances may each find none."""
        race_window = self.environment.get_board(item.id).traits.lag + SLOWEST_REPLY + SLOWEST_REQUEST
        for other_id, other in self._issues[title.prefix].items():
            raced = other.by != by and self.environment.now() - other.at <= race_window
            if (other.open or other.cycle >= title.cycle) and not raced:
                state = "open" if other.open else "closed"
                self.report_violation(
                    f"{by} opened {item.title!r}, though #{other_id} is {state} with cycle {other.cycle}"
                )

    def iterate_outstanding(self) -> Iterator[str]:
        for prefix in self.environment.agents:
            issues = self._issues[prefix].values()
            if (open_now := sum(issue.open for issue in issues)) != 1:
                yield f"{prefix} has {open_now} open status issues"
            if len({issue.cycle for issue in issues}) < len(issues):
                yield f"two status issues of {prefix} have one cycle number"


class _Report(NamedTuple):
    at: float
    by: str
    spend: Spend


class _Account:
    """What counts against one budget."""

    def __init__(self) -> None:
        self.reports: list[_Report] = []
        self.total = Spend()

    def add_report(self, report: _Report) -> None:
        self.reports.append(report)
        self.total += report.spend

    def discard_reports(self, by: str, after: float) -> None:
        self.reports = [report for report in self.reports if report.by != by or report.at < after]
        self.total = sum((report.spend for report in self.reports), Spend())


class Budgets(Invariant):
    """A crash loses the uncommitted usage reports, and a takeover those that were not yet on the board."""

    number, statement = 6, "No budget is passed by more than one usage report per running agent."

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._accounts: dict[tuple[str, ...], _Account] = defaultdict(_Account)
        self._spender: dict[tuple[str, ...], str] = {}
        self._written: dict[tuple[str, str], float] = {}
        """When an instance last put its count on the board, for an item or a prefix."""
        self._renewals: Counter[str] = Counter()
        """How often a person has given an item a fresh budget."""
        self._participants: dict[str, set[tuple[str, str]]] = defaultdict(set)
        """By item: each agent that has run on it or on its pull request. These runs may overlap."""

    def observe_event(self, event: Event) -> None:
        match event:
            case Spent(run, spend):
                self._charge_run(run, spend)
            case Prompted(run, first=True):
                self._charge_run(run, Spend(runs=1))
            case Crashed(by):
                for account in self._accounts.values():
                    account.discard_reports(by, self.environment.now() - COMMIT_DELAY)
            case Recorded(by, item, record, skew) if record.claim:
                self._written[by, item] = record.claim.at - skew
            case Recorded(by, item, record, skew) if record.status:
                if title := parse_title(self.environment.get_item(item).title):
                    self._written[by, title.prefix] = record.status.at - skew
                for renewal in record.status.renewals:
                    renewed_at = record.status.at - renewal.age - skew
                    self._written[by, renewal.item_id] = max(renewed_at, self._written.get((by, renewal.item_id), 0))
            case Changed("", Item() as before, after):
                hold, ends = (
                    self.environment.get_labels(after.id).hold,
                    after.is_pull and before.open and not after.open,
                )
                if before.has(hold) and (ends or not after.has(hold)):  # a hold ends with its pull request
                    self._renewals[self.environment.get_work_item_id(after.id)] += 1

    def _charge_run(self, run: AgentRun, spend: Spend) -> None:
        agent, day = run.agent, budgets.format_day(self.environment.now() + run.skew)
        self._check_account((run.by, day), run, spend, _get_daily_limit(run.settings.limits), run.settings.concurrency)
        self._check_account((agent.prefix, day), run, spend, _get_daily_limit(agent.limits), agent.concurrency)
        if run.item:  # a run that is cut short by no fault of the agent's is not counted in `item_runs`
            item = self.environment.get_work_item_id(run.item)
            self._participants[item].add((agent.prefix, run.item))
            cap = Spend(usd=agent.limits.item_usd, tokens=agent.limits.item_tokens)
            self._check_account(
                (item,), run, Spend(usd=spend.usd, tokens=spend.tokens), cap, len(self._participants[item])
            )

    def _check_account(self, name: tuple[str, ...], run: AgentRun, spend: Spend, cap: Spend, running: int) -> None:
        account, scenario, times = self._accounts[name], self.environment.scenario, 1 + self._renewals[name[0]]
        if (before := self._spender.get(name, run.by)) != run.by:
            account.discard_reports(before, self._written.get((before, name[0]), 0))
        self._spender[name] = run.by
        account.add_report(_Report(self.environment.now(), run.by, spend))
        for unit, report in (("usd", scenario.report_usd), ("tokens", scenario.report_tokens), ("runs", 1)):
            total, limit = getattr(account.total, unit), getattr(cap, unit)
            if total > (limit + report * running) * times + 1e-6:
                self.report_violation(
                    f"{' on '.join(name)} has spent {total:g} {unit}, with a budget of {limit * times:g}"
                )


def _get_daily_limit(limits: Limits) -> Spend:
    return Spend(usd=limits.daily_usd, tokens=limits.daily_tokens, runs=limits.daily_runs)
