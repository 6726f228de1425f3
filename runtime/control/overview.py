"""The queries about the whole fleet. The overview never waits for the store, so it works while the disk is full."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import anyio

from runtime.agent.repository_problems import list_repository_problems
from runtime.control import item_detail, item_lists, item_needs, items, views
from runtime.control.explanations import (
    describe_executor_pause,
    describe_repo_pause,
    format_sentence,
    iterate_block_reasons,
)
from runtime.control.fleet import Fleet
from runtime.control.requests import GetChange, GetOverview
from runtime.control.views import MAX_ROWS
from runtime.control.workspaces import count_unused_workspaces, summarize_setup_cache
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Announcement
from runtime.domain.model.settings import AgentSettings
from runtime.domain.rules import budgets
from runtime.domain.rules.remotes import describe_remedy
from runtime.domain.text.formatting import mask_secrets, truncate_to_line
from runtime.domain.text.write_descriptions import describe_write
from runtime.kernel import Ref

SPEND_DAY_COUNT = 14
MAX_ACTORS = 500


def get_overview(fleet: Fleet, _: GetOverview) -> views.Overview:
    summary = item_lists.scan_states(item_lists.build_scope(fleet), fleet.store.get_reader())
    return _build_overview(fleet, summary.counts, items.build_item_rows(fleet, summary.held_keys))


async def fetch_overview(fleet: Fleet, _: GetOverview) -> views.Overview:
    """As `get_overview`, without stalling the event loop."""
    scope = item_lists.build_scope(fleet)
    summary = await fleet.store.run_read(partial(item_lists.scan_states, scope))
    return _build_overview(fleet, summary.counts, await item_lists.build_rows_in_batches(fleet, summary.held_keys))


def _build_overview(fleet: Fleet, counts: dict[views.ItemState, int], holds: list[views.ItemRow]) -> views.Overview:
    now = fleet.now()
    jobs = sorted(items.list_jobs(fleet), key=lambda job: job.since)
    announcements = fleet.tracking.read_announcements()
    blockers = [announcement for announcement in announcements if announcement.priority == "CI-Blocker"]
    parked = [job for job in jobs if job.phase == "parked"][:MAX_ROWS]
    days = [budgets.format_day(now - age * budgets.DAY) for age in reversed(range(SPEND_DAY_COUNT))]
    return views.Overview(
        at=now,
        fleet=_get_fleet_status(fleet),
        paused=fleet.breaker.is_fleet_paused(),
        pause_version=fleet.breaker.get_pause_version(),
        needs=views.AttentionLists(
            questions=[question for job in parked if (question := items.build_question_row(fleet, job))],
            holds=[row for row in holds if row.state == "held"],
            reviews=items.build_item_rows(fleet, [job.key for job in jobs if job.phase == "review"][:MAX_ROWS]),
            blockers=build_announcement_rows(fleet, blockers),
            details=item_needs.map_item_needs(fleet, jobs),
            ignored=item_needs.list_ignored_accounts(fleet),
            failed_writes=_build_failed_write_rows(fleet),
            problems=[
                views.Problem(
                    subject=truncate_to_line(subject, 1000),
                    message=truncate_to_line(mask_secrets(message, fleet.settings.secrets), 1000),
                )
                for subject, message in islice(_iterate_problems(fleet), MAX_ROWS)
            ],
        ),
        agents=[_build_agent_row(fleet, agent, jobs) for agent in fleet.settings.agents.values()],
        trackers=[
            views.TrackerRow(
                name=board.name,
                kind=board.settings.kind,
                url=board.url,
                editable=board.traits.own_board,
                polled_at=board.polled_at,
                waiting_writes=len(board.writes),
            )
            for board in fleet.boards
        ],
        states=counts,
        announcements=build_announcement_rows(
            fleet, [other for other in announcements if other.priority != "CI-Blocker"]
        ),
        today=fleet.budgets.get_daily_spend(),
        budget=budgets.get_daily_budget(fleet.settings.limits),
        days=[views.DailySpend(day=day, spend=fleet.budgets.get_daily_spend(day=day)) for day in days],
        actors=list(islice(_iterate_actor_rows(fleet.root, 0), MAX_ACTORS)) if fleet.root else [],
        keep_seconds=float(fleet.settings.keep),
        unused_workspaces=count_unused_workspaces(fleet),
        setup_cache=summarize_setup_cache(fleet),
    )


def _get_fleet_status(fleet: Fleet) -> views.FleetStatus:
    if fleet.root is None:
        return "stopped"
    if fleet.stop.is_set():
        return "stopping"
    return "running" if fleet.ready.is_set() or fleet.leadership.roles else "starting"


async def wait_for_change(fleet: Fleet, request: GetChange) -> int:
    """Return the store's commit count once it differs from `request.after`. The fleet keeps no state per viewer."""

    async def wait_for_stop() -> None:
        await fleet.stop.wait()
        tasks.cancel_scope.cancel()

    with anyio.move_on_after(request.timeout):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_for_stop)
            await fleet.store.wait_for_commit(request.after)
            tasks.cancel_scope.cancel()
    return fleet.store.commit_count


def build_announcement_rows(fleet: Fleet, announcements: list[Announcement]) -> list[views.AnnouncementRow]:
    return [
        views.AnnouncementRow(
            key=announcement.key,
            name=fleet.boards[announcement.tracker].format_reference(announcement.item),
            prefix=announcement.prefix,
            priority=announcement.priority,
            message=announcement.message,
            repo=announcement.condition.repo,
            url=announcement.item.url,
            at=announcement.item.created_at,
        )
        for announcement in announcements[:MAX_ROWS]
    ]


def _build_failed_write_rows(fleet: Fleet) -> list[views.FailedWriteRow]:
    return [
        views.FailedWriteRow(
            write=failed.write.key,
            tracker=failed.write.tracker,
            what=describe_write(failed.write),
            reason=truncate_to_line(mask_secrets(failed.reason, fleet.settings.secrets), 500),
            at=failed.at,
            is_retryable=not failed.is_stale,
        )
        for failed in sorted(fleet.store.failed, key=lambda failed: -failed.at)[:MAX_ROWS]
    ]


def _iterate_problems(fleet: Fleet) -> Iterator[tuple[str, str]]:
    if error := fleet.store.get_storage_error():
        yield "state directory", f"No new work starts, because {error}."
    yield from fleet.problems.items()
    yield from list_repository_problems(fleet).items()
    for name in fleet.settings.executors:
        if reason := describe_executor_pause(fleet, name):
            yield f"executor {name}", format_sentence(reason)
    for repo, health in fleet.list_paused_repos():
        if reason := describe_repo_pause(fleet, repo):
            yield f"repo {repo.display_name}", f"{format_sentence(reason)} {describe_remedy(health)}"
    yield from _iterate_budget_problems(fleet)
    for message in fleet.prompts.problems.values():
        yield "prompt", message
    for message in fleet.memory.list_problems():
        yield "memory", message
    for board in fleet.boards:
        for subject, message in board.iterate_problems():
            yield f"{board.name}: {subject}", message


def _iterate_budget_problems(fleet: Fleet) -> Iterator[tuple[str, str]]:
    spend = fleet.budgets.get_daily_spend()
    if reason := budgets.find_exhausted_daily_budget(spend, fleet.settings.limits, starting=True):
        yield "budget", f"The whole fleet waits, as {reason}; work goes on at midnight UTC."
        return
    for prefix in fleet.settings.agents:
        if reason := fleet.find_exhausted_daily_budget(prefix, starting=True):
            yield f"agent {prefix}", f"{reason}; its work goes on at midnight UTC. This stops no other agent."


def _build_agent_row(fleet: Fleet, agent: AgentSettings, jobs: list[Job]) -> views.AgentRow:
    agent_jobs, cycle = [job for job in jobs if job.prefix == agent.prefix], fleet.tracking.get_last_cycle(agent.prefix)
    running = [job.key for job in agent_jobs if job.phase in ("working", "publishing")] if fleet.root else []
    budget = budgets.get_daily_budget(agent.limits)
    return views.AgentRow(
        prefix=agent.prefix,
        handle=agent.handle,
        role=agent.role,
        tracker=agent.tracker,
        executor=agent.executor,
        schedule=agent.schedule,
        duty=fleet.leadership.roles.get(agent.prefix) or ("starting" if fleet.root else "stopped"),
        cycle=cycle.number if cycle else 0,
        concurrency=agent.concurrency,
        running=items.build_item_rows(fleet, running[:MAX_ROWS]),
        other_runs=item_detail.list_other_runs(fleet, agent.prefix),
        claimed=len(agent_jobs),
        spend=fleet.budgets.get_daily_spend(agent.prefix),
        budget=None if budget == budgets.get_daily_budget(fleet.settings.limits) else budget,
        obstacle=next(iterate_block_reasons(fleet, agent), ""),
    )


def _iterate_actor_rows(ref: Ref, depth: int) -> Iterator[views.ActorRow]:
    yield views.ActorRow(
        name=ref.spec.name, depth=depth, mailbox=len(ref.mailbox), restarts=ref.restarts, alive=ref.cell is not None
    )
    for child in ref.cell.children.refs.values() if ref.cell else ():
        yield from _iterate_actor_rows(child, depth + 1)
