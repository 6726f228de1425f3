"""A plausible history for the results ledger, which is stored directly and so needs no agent run."""

import time
from random import Random

from anyio.from_thread import start_blocking_portal

from runtime.domain.model.accounts import ItemAccount
from runtime.domain.model.results import Charge, ItemResult
from runtime.state.result_ledger import ResultLedger
from runtime.state.store import directory
from runtime.state.store.database import open_on_disk
from runtime.state.store.store import open_store

DAY = 86_400
FIRST_NUMBER = 101
MAX_ITEM_USD = 14
# Each agent's repository, its models, and the share of the items that it gets.
AGENTS = {
    "API": ("payments", ["claude-sonnet-4-5", "claude-sonnet-4-5", "claude-opus-4-5"], 5),
    "WEB": ("storefront", ["claude-sonnet-4-5", "gpt-5-codex"], 4),
    "QA": ("payments", ["gpt-5-codex"], 2),
    "DOCS": ("handbook", ["claude-haiku-4-5"], 1),
}
CHANGES = [
    "Fix the time zone in {}",
    "Add pagination to {}",
    "Handle an expired card in {}",
    "Remove the deprecated fields from {}",
    "Speed up {} for large accounts",
    "Add tests for {}",
    "Validate the currency in {}",
    "Log the request id in {}",
]
SUBJECTS = [
    *("the payouts export", "invoice emails", "the refund form", "the disputes API"),
    *("subscription renewals", "the tax report", "checkout", "the settlement job"),
]


def add_result(ledger, number, title, outcome, at, *, usd, agent="IMP", model="", repository="", **fields):
    """Store the item BOARD-`number`, which had one run and has had `outcome` since `at`. `usd` is None if unknown."""
    fields = {"started_at": at - 60} | fields
    result = ItemResult(
        key=f"main/BOARD-{number}",
        kind="work",
        name=f"BOARD-{number}",
        title=title,
        agent=agent,
        model=model,
        repository=repository,
        outcome=outcome,
        changed_at=at,
        **fields,
    )
    spend = {"unpriced_run_count": 1} if usd is None else {"usd": usd, "tokens": int(usd * 110_000)}
    ledger.add_charge(result, Charge(result.started_at, agent, model, repository, run_count=1, **spend), ItemAccount())
    charged = ledger.get_result(result.key)
    ledger.save_outcome(charged, charged)


def add_past_results(ledger, now, day_count=30):
    """Store about nine ended items for each weekday. The merge rate rises and the cost falls, towards `now`."""
    random, number = Random(7), FIRST_NUMBER
    for age in reversed(range(day_count)):
        is_weekend = age % 7 in (5, 6)
        for _ in range(random.randint(1, 3) if is_weekend else random.randint(7, 13)):
            (agent,) = random.choices(list(AGENTS), [share for _, _, share in AGENTS.values()])
            repository, models, _ = AGENTS[agent]
            (outcome,) = random.choices(["merged", "completed", "abandoned"], [14, 3, 1.5 + 4 * age / day_count])
            ended_at, url = now - (age + random.uniform(0.01, 0.85)) * DAY, f"https://git.example.org/acme/{repository}"
            work_seconds, waited_seconds = random.lognormvariate(7, 0.6), random.lognormvariate(8.4, 0.8)
            pull = {
                "pull_key": f"main/{number + 1000}",
                "pull_url": f"{url}/pulls/{number + 1000}",
                "seconds_to_pull": work_seconds,
                "review_rounds": random.choice([0, 0, 0, 1, 1, 2]),
            }
            add_result(
                ledger,
                number,
                random.choice(CHANGES).format(random.choice(SUBJECTS)),
                outcome,
                ended_at,
                usd=round(min(random.lognormvariate(0.6 + 0.4 * age / day_count, 0.6), MAX_ITEM_USD), 2),
                agent=agent,
                model=random.choice(models),
                repository=repository,
                url=f"{url}/issues/{number}",
                started_at=ended_at - work_seconds - waited_seconds,
                waited_seconds=waited_seconds,
                **({} if outcome == "completed" else pull),
            )
            number += 1


def store_results(state_directory, add_results=add_past_results):
    """Call `add_results(ledger, now)` on the state directory of a fleet that has not started."""

    async def write_store():
        state_directory.mkdir(exist_ok=True)
        async with open_on_disk(directory.prepare_database(state_directory)) as database, open_store(database) as store:
            add_results(ResultLedger(store), time.time())

    with start_blocking_portal() as portal:  # in a thread, as Playwright may have a loop running in this one
        portal.call(write_store)
