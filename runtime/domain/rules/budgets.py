"""The budgets: which there are, and whether one is exhausted.

A budget is a key of `Limits`, compared with the spend of an item, of an agent's day or of the fleet's day. To add one,
add its key to `Limits` and its comparison here. Claims, run starts, runs and model calls are all checked here.
"""

import time
from collections.abc import Callable
from typing import Protocol

from runtime.domain.model.records import Spend
from runtime.domain.model.settings import AgentSettings, Limits, Settings
from runtime.domain.text.durations import format_duration
from runtime.domain.text.formatting import format_count

DAY = 86400


class SpendLedger(Protocol):
    def get_item_spend(self, key: str) -> Spend: ...

    def get_daily_spend(self, prefix: str | None = None) -> Spend: ...


def find_exhausted_budget(
    ledger: SpendLedger,
    settings: Settings,
    agent: AgentSettings,
    key: str | None = None,
    *,
    starting: bool,
    get_reserved: Callable[..., Spend] | None = None,
) -> str | None:
    """Return a description of the first exhausted budget of `agent`: of the item `key`, if any, then of the day.

    A limit on runs only stops a run that is `starting`. `get_reserved` adds the model calls in progress to the spend.
    """
    get_reserved = get_reserved or (lambda **scope: Spend())
    if key:
        item_spend = ledger.get_item_spend(key) + get_reserved(account_key=key)
        if reason := find_exhausted_item_budget(item_spend, agent.limits, starting=starting):
            return reason
    for prefix, limits in ((None, settings.limits), (agent.prefix, settings.agents[agent.prefix].limits)):
        daily_spend = ledger.get_daily_spend(prefix) + get_reserved(prefix=prefix)
        if reason := find_exhausted_daily_budget(daily_spend, limits, starting=starting, prefix=prefix):
            return reason
    return None


def format_day(now: float) -> str:
    """Return the UTC date of `now`."""
    return time.strftime("%Y-%m-%d", time.gmtime(now))


def get_seconds_to_midnight(now: float) -> float:
    return DAY - now % DAY


def get_item_budget(limits: Limits) -> Spend:
    return Spend(usd=limits.item_usd, tokens=limits.item_tokens, runs=limits.item_runs, seconds=float(limits.item_time))


def get_daily_budget(limits: Limits) -> Spend:
    seconds = float(limits.daily_time)
    return Spend(usd=limits.daily_usd, tokens=limits.daily_tokens, runs=limits.daily_runs, seconds=seconds)


def find_exhausted_item_budget(spend: Spend, limits: Limits, *, starting: bool) -> str | None:
    return _find_exhausted_limit(spend, get_item_budget(limits), "the", "item", starting)


def find_exhausted_daily_budget(
    spend: Spend, limits: Limits, *, starting: bool, prefix: str | None = None
) -> str | None:
    """`spend` and `limits` are those of the agent `prefix`, or with None those of the whole fleet."""
    owner = f"{prefix}'s own" if prefix else "the"
    return _find_exhausted_limit(spend, get_daily_budget(limits), owner, "daily", starting)


def get_max_cost(left: Spend, right: Spend) -> Spend:
    """Return the larger money and the larger token count of two calls."""
    return Spend(usd=max(left.usd, right.usd), tokens=max(left.tokens, right.tokens))


def subtract_cost(left: Spend, right: Spend) -> Spend:
    """Return the money and tokens by which `left` exceeds `right`."""
    return Spend(usd=max(left.usd - right.usd, 0), tokens=max(left.tokens - right.tokens, 0))


def _find_exhausted_limit(spend: Spend, budget: Spend, owner: str, scope: str, starting: bool) -> str | None:
    if spend.usd >= budget.usd:
        return f"{owner} budget `{scope}_usd` of ${budget.usd:,.2f} is spent"
    if spend.tokens >= budget.tokens:
        return f"{owner} budget `{scope}_tokens` of {budget.tokens:,} tokens is spent"
    if spend.seconds >= budget.seconds:
        return f"{owner} budget `{scope}_time` of {format_duration(budget.seconds)} is spent"
    if starting and spend.runs >= budget.runs:
        return f"{owner} budget `{scope}_runs` of {format_count(budget.runs, 'run')} is spent"
    return None
