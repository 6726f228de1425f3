"""Explains why an item is or is not being worked on."""

from collections.abc import Iterator, Sequence

from runtime.agent.host_access import HOST_REFUSED, MAX_REFUSED_HOSTS
from runtime.agent.startup import list_missing_dependencies
from runtime.control import blockers, item_status, items
from runtime.control.fleet import Fleet
from runtime.control.views import AgentReason, Explanation, RefusedHost
from runtime.domain.model.decisions import Decision
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Entry, build_item_key
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.model.settings import AgentSettings, RepoSettings
from runtime.domain.rules import escalation
from runtime.domain.rules.setup_cache import describe_wait
from runtime.domain.text import plan_wording
from runtime.domain.text.durations import format_duration
from runtime.domain.text.formatting import truncate_to_line
from runtime.tracker import plan_gate
from runtime.tracker.board import READ_ONLY

_RESOLUTION_SUMMARIES = {"completed": "It is done.", "canceled": "It was cancelled.", "merged": "It was merged."}


def format_sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."


def _format_due_time(fleet: Fleet, until: float) -> str:
    seconds = round(until - fleet.now())
    return f"in {format_duration(seconds if seconds < 120 else seconds // 60 * 60)}" if seconds > 0 else "now"


def describe_executor_pause(fleet: Fleet, name: str) -> str | None:
    health = fleet.breaker.get_executor_pause(name)
    if health is None or health.probe_at is None:
        return None
    cause, due = truncate_to_line(health.message, 200).rstrip("."), _format_due_time(fleet, health.probe_at)
    reason, takeover = "several items failed alike", ""
    if health.signature == escalation.QUOTA:
        reason = escalation.describe_quota(health)
        selected = fleet.breaker.select_executor(fleet.settings.get_executor_chain(name))
        if selected != name and not fleet.breaker.get_executor_pause(selected):
            takeover = f"{selected} takes its runs, and "
    return f"the executor {name} is paused, as {reason} ({cause}); {takeover}its next try is due {due}"


def describe_repo_pause(fleet: Fleet, repo: RepoSettings | None, entry: Entry | None = None) -> str | None:
    """Return the cause of the pause that stops `entry` in `repo`, or None if there is none."""
    reason = fleet.breaker.get_pause_reason(repo, items.get_key(entry) if entry else "")
    health = fleet.breaker.get_remote_pause(repo)
    return f"{reason} ({truncate_to_line(health.message, 300).rstrip('.')})" if reason and health else None


def iterate_block_reasons(fleet: Fleet, agent: AgentSettings, entry: Entry | None = None) -> Iterator[str]:
    """Yield each reason why `agent` cannot start a run, except for the concurrency limits."""
    boards, role = fleet.boards, fleet.leadership.roles.get(agent.prefix)
    missing = list_missing_dependencies(fleet, agent)
    not_started = f"it waits for {' and '.join(missing)}" if missing else "it has not opened its status issue yet"
    reasons = (
        "" if fleet.root else "the fleet is not running",
        fleet.get_halt_reason(),
        fleet.store.get_storage_error(),
        "it is on standby, as another instance has its prefix" if role == "standby" else "",
        not_started if fleet.root and role is None else "",
        boards.get_blocker_reason(agent.prefix, entry.item, boards[entry.tracker])
        if entry
        else boards.get_agent_blocker_reason(agent.prefix),
        boards[entry.tracker].write_targets.refusals.get(get_repository_id(entry.item.id)) if entry else "",
        f"the tracker {agent.tracker} is read-only" if READ_ONLY in fleet.boards[agent.tracker].problems else "",
        fleet.find_exhausted_daily_budget(agent.prefix, starting=True),
        describe_executor_pause(fleet, fleet.select_executor(agent.prefix)),
        ""
        if agent.schedule or (entry is None and boards.has_several_repositories(agent.prefix))
        else describe_repo_pause(
            fleet,
            fleet.boards.get_repo(agent.prefix, build_item_key(entry.tracker, entry.item.id) if entry else None),
            entry,
        ),
    )
    return filter(None, reasons)


def _describe_block(fleet: Fleet, agent: AgentSettings, entry: Entry) -> str | None:
    if reasons := " and ".join(iterate_block_reasons(fleet, agent, entry)):
        return reasons
    key = items.get_key(entry)
    busy = {job.key: job.prefix for job in fleet.jobs if job.phase in ("offered", "working") and job.key != key}
    prefixes = [*busy.values(), *(run.agent.prefix for run in items.list_active_runs(fleet) if run.kind != "work")]
    if prefixes.count(agent.prefix) >= agent.concurrency:
        return f"it is at its `concurrency` of {agent.concurrency}"
    if len(prefixes) >= fleet.settings.concurrency:
        return f"the fleet is at its `concurrency` of {fleet.settings.concurrency}"
    return None


def _format_hold_reason(fleet: Fleet, entry: Entry, job: Job | None) -> str:
    """Return the reason for the item's hold after a colon, or "" if none was given."""
    reason = item_status.find_hold_reason(fleet.boards[entry.tracker], entry, job)
    return reason and f": {truncate_to_line(reason, 600).rstrip('.')}"


def _explain_claimed(fleet: Fleet, job: Job, entry: Entry) -> str:
    """Return the rest of a sentence that starts with the agent's prefix."""
    reason = truncate_to_line(job.reason, 300).rstrip(".")
    block_reason = _describe_block(fleet, fleet.settings.agents[job.prefix], entry)
    if skip_reason := fleet.boards.find_repository_obstacle(job.prefix, job.key):
        return f"has claimed it, but {skip_reason}"
    match job.phase:
        case "parked" if job.claim.question and (plan := job.claim.question.plan):
            return f"waits for a person to approve its plan: {truncate_to_line(plan.summary, 300)}"
        case "planned" if job.plan:
            return (
                f"waits for the steps of its plan: {plan_wording.format_status(job.plan.progress, job.plan.approved)}"
            )
        case "parked":
            question = job.claim.question
            return f"waits for a person to answer: {truncate_to_line(question.text if question else reason, 300)}"
        case "review":
            waiting_for = "; ".join(job.delivery.review.waiting_for) or "a person's review"
            return f"waits for {waiting_for}" + (f" ({job.delivery.pull_url})" if job.delivery.pull_url else "")
        case "held":
            given = _format_hold_reason(fleet, entry, job)
            return ("has put it on hold" if job.claim.hold_key else "waits for a person to release their hold") + given
        case "done" | "released":
            return f"is letting it go: {reason}"
        case "retrying" if not block_reason:
            return f"tries again {_format_due_time(fleet, job.attempt.retry_at)}, after this: {reason}"
        case "working" if wait := fleet.setup_waits.get(job.key):
            return f"{describe_wait(wait)}, for {format_duration(round(fleet.now() - wait.since))} so far"
        case "working" if fleet.root:
            return f"is working on it, in attempt {job.attempt.failed_count + 1}"
        case "publishing" if fleet.root:
            return "has finished, and is publishing the work"
        case "offered" if fleet.root:
            return f"is claiming it, as {reason}"
    return "has claimed it, " + (f"but {block_reason}" if block_reason else "and starts once the tracker confirms that")


def _explain_unclaimed(fleet: Fleet, agent: AgentSettings, entry: Entry) -> tuple[bool, str]:
    if agent.schedule:
        return False, "runs on a schedule, and takes no items"
    decision = fleet.boards.decide_claim(entry, agent)
    if not decision.is_allowed:
        return False, f"leaves it: {decision.reason}"
    if block_reason := _describe_block(fleet, agent, entry):
        return True, f"would take it, but {block_reason}"
    if fleet.boards[entry.tracker].mirror.has_unread_blockers(entry.item):
        return True, "would take it, but its blockers have not been read"
    if fleet.boards[entry.tracker].writes.list_writes(entry.item.id):
        return True, "would take it, but writes to it are still waiting in the outbox"
    return True, f"takes it in its turn, as {decision.reason}"


def list_refused_hosts(decisions: Sequence[Decision]) -> list[RefusedHost]:
    """Return the most recently refused hosts, each once. `decisions` is in chronological order."""
    hosts: dict[str, RefusedHost] = {}
    for decision in reversed(decisions):
        if decision.what == HOST_REFUSED:
            address, _, reason = decision.why.partition(": ")
            host = RefusedHost(address=address, reason=reason, agent=decision.prefix, at=decision.at)
            hosts.setdefault(address, host)
    return list(hosts.values())[:MAX_REFUSED_HOSTS]


def _describe_ignored_lift(fleet: Fleet, entry: Entry) -> str:
    """Return a sentence to append if the item is held although someone removed the label."""
    board = fleet.boards[entry.tracker]
    lifts = board.mirror_writer.label_history.list_ignored_lifts(entry, board.mirror.notes(entry.item.id))
    if not (lifts and entry.item.has(hold := board.labels.hold)):
        return ""
    remedy = "add and remove it" if entry.is_hold_retained else "remove it"
    return f" `{hold}` was removed by {lifts[-1].actor}, who is not trusted; a trusted account must {remedy}."


def explain_item(fleet: Fleet, entry: Entry) -> Explanation:
    board, job = fleet.boards[entry.tracker], items.get_job(fleet, entry)
    if error := item_status.get_read_error(board, entry.item.id):
        claim = f" {job.prefix} has claimed it, and cannot update it" if job else " No agent can take it"
        return Explanation(summary=f"{error}{claim} until that is corrected.", agents=[])
    agents = [agent for agent in fleet.settings.agents.values() if agent.tracker == entry.tracker]
    if job:
        reasons = {agent.prefix: (False, f"leaves it: {job.prefix} has claimed it") for agent in agents}
        reasons[job.prefix] = (True, _explain_claimed(fleet, job, entry))
    else:
        reasons = {agent.prefix: _explain_unclaimed(fleet, agent, entry) for agent in agents}
    claimants = [agent for agent in agents if not agent.schedule]
    claimants.sort(key=lambda agent: bool(fleet.boards.find_scope_refusal(agent.prefix, items.get_key(entry))))
    best_match = min(claimants, key=lambda agent: not all(map(entry.item.has, agent.labels)), default=None)
    if candidates := [f"{prefix} {why}" for prefix, (takes, why) in reasons.items() if takes]:
        summary = candidates[0] if candidates[0].endswith(("?", "!", ".", "…")) else candidates[0] + "."
    elif resolution := item_status.get_resolution(board, entry):
        summary, reasons = _RESOLUTION_SUMMARIES[resolution], {}
    elif best_match:
        plan_reason = plan_gate.find_wait_reason(board, entry) if entry.item.open else None
        is_held = entry.item.open and entry.item.has(board.labels.hold)
        given = _format_hold_reason(fleet, entry, None) if is_held else ""
        reason = plan_reason or fleet.boards.decide_claim(entry, best_match).reason
        summary = f"No agent takes it: {reason}." + (given and f" The reason for the hold{given}.")
    else:
        summary = f"No agent takes items from the tracker {entry.tracker}."
    if entry.item.open and not job:
        summary += blockers.describe_stuck_blockers(blockers.list_blocker_rows(fleet, entry))
    summary += _describe_ignored_lift(fleet, entry)
    for run in items.list_active_runs(fleet):
        if run.kind == "reply" and run.key == items.get_key(entry):
            summary += f" {run.agent.prefix} is replying to a comment on it."
    for name, wait in fleet.setup_waits.items():
        if name != wait.item_key == items.get_key(entry):
            summary += f" Before it replies, {wait.agent} {describe_wait(wait)}."
    agent_reasons = [AgentReason(agent=prefix, why=why) for prefix, (_, why) in reasons.items()]
    return Explanation(summary=summary, agents=agent_reasons)
