"""Fills a state directory's results ledger with a year of work."""

import sqlite3
import time
from contextlib import closing
from random import Random

import msgspec

from runtime.domain.model.accounts import ItemAccount
from runtime.domain.model.records import Counters
from runtime.domain.model.results import Charge, Ending, ItemResult
from runtime.state.store.database import apply_migrations, list_migrations
from runtime.state.store.rows import TABLE_NAMES, compute_checksum

YEAR = 365 * 86_400
AGENTS = ("IMP", "FIX", "DOCS", "WEB", "API")
MODELS = ("claude-opus", "claude-sonnet", "gpt-codex")
REPOSITORIES = tuple(f"acme/service-{number}" for number in range(12))


def write_results_year(state_directory, item_count=50_000, now=None):
    """Add results for `main/BOARD-1` and up, with three charges each on average. No fleet may be running."""
    state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    now, random = now or time.time(), Random(1)
    with closing(sqlite3.connect(state_directory / "state.db", isolation_level=None)) as connection:
        apply_migrations(connection, list_migrations())
        connection.executescript("PRAGMA cache_size = -200000; BEGIN")
        for number in range(1, item_count + 1):
            for group, row_id, row in generate_rows(number, now - YEAR * (1 - (number - 1) / item_count), now, random):
                document = msgspec.json.encode(row).decode()
                connection.execute(
                    f"INSERT OR REPLACE INTO {TABLE_NAMES[type(row)]} (grp, id, doc, checksum) VALUES (?, ?, ?, ?)",
                    (group, row_id, document, compute_checksum(group, row_id, document)),
                )
        connection.execute("COMMIT")


def generate_rows(number, started_at, now, random):
    """Yield the group, id and row of one item's charges, ending and result."""
    key, names = f"main/BOARD-{number}", [random.choice(choices) for choices in (AGENTS, MODELS, REPOSITORIES)]
    is_priced = random.random() > 0.02
    charges = [
        Charge(min(started_at + 900 * index, now), *names, round(random.expovariate(2), 4), 40_000, 1)
        if is_priced
        else Charge(min(started_at + 900 * index, now), *names, 0, 0, 1, 1)
        for index in range(random.randint(1, 5))
    ]
    for index, charge in enumerate(charges):
        yield f"{key} 0", str(index), charge
    waited_seconds = random.expovariate(1 / 14_400)
    ended_at = charges[-1].at + waited_seconds
    outcome = random.choices(("merged", "completed", "abandoned"), (7, 2, 1))[0] if ended_at < now else "waiting"
    pull_key = "" if outcome == "completed" else f"main/{number}"
    if outcome != "waiting":
        yield f"{key} 0", pull_key or "claim 1", Ending(ended_at, *names, outcome)
    usd, tokens = round(sum(charge.usd for charge in charges), 9), sum(charge.tokens for charge in charges)
    counters = Counters(usd, tokens, len(charges))
    result = ItemResult(
        key=key,
        kind="work",
        name=f"BOARD-{number}",
        title=f"The page for order {number} shows the wrong total",
        agent=names[0],
        model=names[1],
        repository=names[2],
        outcome=outcome,
        epoch=1,
        claim_key=f"{number:014x}-claim",
        is_released=outcome != "waiting",
        started_at=started_at,
        claimed_at=started_at,
        changed_at=charges[-1].at if outcome == "waiting" else ended_at,
        charged_at=charges[-1].at,
        usd=usd,
        tokens=tokens,
        run_count=len(charges),
        unpriced_run_count=0 if is_priced else len(charges),
        counted={0: ItemAccount(total=counters, shares={"0123456789ab": counters})},
        pull_key=pull_key,
        pull_url=pull_key and f"https://git.example.org/{names[2]}/pulls/{number}",
        merged_count=int(outcome == "merged"),
        seconds_to_pull=random.uniform(120, 2400) if pull_key else None,
        waited_seconds=0 if outcome == "waiting" else waited_seconds,
        waiting_since=charges[-1].at if outcome == "waiting" else None,
        review_rounds=len(charges) // 2 if pull_key else None,
    )
    yield key, "0", result
