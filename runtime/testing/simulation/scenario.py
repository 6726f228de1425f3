"""What is simulated: the fleets, the trackers, the work and the faults. Times are in seconds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import msgspec
from msgspec.structs import replace

from runtime import plugins
from runtime.domain.model.settings import ExecutorSettings, NudgeSettings, Settings
from runtime.domain.ports.tracker import NoOptions, Traits
from runtime.domain.rules.budgets import DAY
from runtime.settings.load import parse_settings
from runtime.testing.memory_items import format_clone_url

Team = tuple[str, ...]
ACCOUNT = "bot"
"""The account that a fleet posts as, unless its tracker's `api_key` names another."""


@dataclass(frozen=True, kw_only=True)
class Faults:
    """The default is none."""

    requests: float = 0
    """The share of requests that meet a 429 or a 500, land in part, or whose reply is late or lost."""
    crash_every: float = 0
    """The mean time between one fleet's crashes."""
    outage_every: float = 0
    partial_outage_every: float = 0
    """The same for a fault that concerns only renewals: see `_Simulation._inject_partial_outage`."""
    lost_state: float = 0
    """The share of crashes that take the state directory with them."""
    skew: float = 0
    """How far a fleet's clock may be from the tracker's."""
    has_coarse_times: bool = False
    """The tracker's times are whole seconds."""
    has_delayed_visibility: bool = False
    """Comments and changes show as late as the tracker's traits allow, and so out of order."""
    crash_at: int = 0
    """The first fleet crashes at exactly this step."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    seed: int
    fleets: Sequence[Settings]
    """Those with the same prefixes stand by for each other."""
    traits: Mapping[str, Traits]
    """By tracker."""
    atomic: Collection[str] = ()
    """The trackers that can comment and change an item in one write."""
    duration: float
    """How long work is offered and faults go on."""
    items: int
    faults: Faults = field(default_factory=Faults)
    run_time: float = 15
    """The mean length of a run."""
    long_run_share: float = 0
    """The share of work runs that last for up to three leases."""
    report_usd: float = 1
    report_tokens: int = 50_000
    """The most that one usage report holds."""
    person_interval: float = 60
    """The mean time between two actions of a person on an item."""
    irregularity: float = 0.4
    """The probability that an agent does not simply finish, or a person does not simply answer or merge."""
    has_merge_queue: bool = False
    plan_share: float = 0
    """The share of people's items for which an agent proposes a plan."""


def build_random_scenario(seed: int, *, may_merge: bool = True, may_plan: bool = True) -> Scenario:
    """Draw one to three fleets on one tracker, with short leases, small budgets and ten minutes of faults.

    With `may_merge`, the fleets of a third of the seeds have `merge = "approved"`. With `may_plan`, agents
    propose plans in a third, a fifth of those with a repository have two, and half omit a `cycle_interval` of 4h,
    so that an idle cycle can be extended; most trackers then share leases, and a third of the seeds have long runs
    and partial outages. Neither changes any other draw.
    """
    random, merge_random = Random(f"{seed} scenario"), Random(f"{seed} merging")
    merge = merge_random.choice(["manual", "manual", "approved"]) if may_merge else "manual"
    app: dict[str, object] = {"url": "https://git.example.org/acme/app.git", "forge": "main", "merge": merge}
    app |= {"forge_verdicts": ["approve", "request_changes"]}  # the fleet must not count such an approval either
    plan_random = Random(f"{seed} planning")
    plan_share = plan_random.choice([0, 0, 0.5]) if may_plan else 0
    if may_plan and plan_random.random() < 0.2:
        del app["url"]
    cycle_tables = [
        {"cycle_interval": "5m"},
        {} if may_plan and plan_random.random() < 0.5 else {"cycle_interval": "4h"},
    ]
    first: Team = random.choice([("IMP",), ("IMP",), ("IMP", "ARCH")])
    rivals: list[list[Team]] = [[], [first], [first], [("OPS",)], [first, ("OPS",)], [("OPS",), ("QA",)]]
    teams = [first, *random.choice(rivals)]
    shared, repo = random.random() < 0.25, random.random() < 0.8
    accounts = {team: ACCOUNT if shared or random.random() < 0.5 else f"{team[0].lower()}-bot" for team in teams}
    limits = {
        "lease": random.choice(["2m", "3m"]),
        "stall": "40s",
        "max_turns": 2,
        "agent_exchanges": 3,
        **random.choice([{"item_usd": 4}, {"item_tokens": 200_000}, {"item_usd": 10}]),
        **random.choice([{"daily_usd": 12}, {"daily_tokens": 600_000}, {"daily_runs": 10}] + [{}] * 9),
    }
    fleets = []
    for team in teams:
        tracker = {"kind": "memory", "poll_interval": random.choice(["10s", "20s"]), "sweep_interval": "10m"}
        tables: dict[str, Any] = {
            "concurrency": random.choice([1, 2, 4]),
            "trackers": {"main": tracker | ({} if shared else {"reviewer": "reviewer"})},
            "repos": {"app": app} if repo else {},
            "executors": {"script": {"kind": "command", "command": ["true"], "models": ["small", "large"]}},
            "agents": {prefix: random.choice(cycle_tables) for prefix in team},
            "limits": limits,
        }
        settings = parse_settings(msgspec.toml.encode(tables).decode(), "fleet.toml", {})
        peers = () if shared else tuple(accounts.values())
        main = replace(settings.trackers["main"], api_key=accounts[team], peers=peers)
        fleets.append(replace(settings, trackers={"main": main}))
    lease_random = Random(f"{seed} leases")
    has_long_runs = may_plan and lease_random.random() < 1 / 3
    traits = Traits(
        settle=random.choice([0, 1, 2]),
        lag=random.choice([0, 0, 10]),
        hides_records=random.random() < 0.8,
        parallel_writes=random.choice([1, 4]),
        reference="#{}",
        shares_leases=may_plan and lease_random.random() < 0.8,
    )
    faults = Faults(
        requests=random.choice([0, 0.05, 0.2]),
        crash_every=random.choice([0, 100, 300]),
        outage_every=random.choice([0, 300]),
        partial_outage_every=200 if has_long_runs else 0,
        lost_state=random.choice([0, 0.4]),
        skew=random.choice([0, 5, 1200]),
        has_coarse_times=random.random() < 0.7,
        has_delayed_visibility=random.random() < 0.8,
    )
    items, irregularity = random.randint(2, 6), random.choice([0.2, 0.5, 0.7])
    atomic = ["main"] if not traits.settle and random.random() < 0.5 else []
    return Scenario(
        seed=seed,
        fleets=fleets,
        traits={"main": traits},
        atomic=atomic,
        duration=600,
        items=items,
        faults=faults,
        irregularity=irregularity,
        has_merge_queue=merge_random.random() < 0.3,
        plan_share=plan_share,
        long_run_share=0.5 if has_long_runs else 0,
    )


def build_fleet_scenario(
    settings: Settings, seed: int, days: float, items_per_day: float, faults: bool = True
) -> Scenario:
    """Return a scenario for a user's `settings`, on trackers with the traits of the real ones."""
    bad = Faults(
        requests=0.01,
        crash_every=DAY,
        outage_every=DAY,
        lost_state=0.1,
        skew=60,
        has_coarse_times=True,
        has_delayed_visibility=True,
    )
    trackers = {name: replace(tracker, api_key=ACCOUNT) for name, tracker in settings.trackers.items()}
    traits = {name: plugins.load_kind("trackers", tracker.kind).traits for name, tracker in trackers.items()}
    return Scenario(
        seed=seed,
        fleets=[replace(settings, trackers=trackers)],
        traits=traits,
        atomic=[name for name in trackers if traits[name].own_board],
        duration=days * DAY,
        items=round(days * items_per_day),
        faults=bad if faults else Faults(),
        run_time=300,
        report_usd=0.5,
        person_interval=3600,
        irregularity=0.2,
        plan_share=0.05,
    )


def isolate_settings(settings: Settings) -> Settings:
    """Return `settings` without any real tracker, agent, nudge target, plugin or prompt file."""
    trackers = {
        name: replace(tracker, kind=f"simulated {name}", options=NoOptions(), tools=("local",), active_states=())
        for name, tracker in settings.trackers.items()
    }
    executors = {
        name: ExecutorSettings(kind="scripted", name=name, models=executor.models, options=NoOptions())
        for name, executor in settings.executors.items()
    }
    organisations = {repo.forge for repo in settings.repos.values() if not repo.url}
    repos = {
        name: replace(repo, url=format_clone_url(name)) if repo.url and repo.forge in organisations else repo
        for name, repo in settings.repos.items()
    }
    return replace(
        settings,
        trackers=trackers,
        repos=repos,
        executors=executors,
        agents={prefix: replace(agent, prompt=None, api_key="") for prefix, agent in settings.agents.items()},
        nudge=NudgeSettings(repeat=settings.nudge.repeat),
        actors=(),
        secrets=(),
    )
