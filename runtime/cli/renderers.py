"""Renders the control API's views for a terminal."""

import shlex
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from runtime.cli import terminal
from runtime.cli.review_renderers import render_review_state
from runtime.cli.terminal import format_age, format_spend, format_time, render_line, render_section, render_table
from runtime.control import views
from runtime.domain.text.formatting import format_count, truncate_text, truncate_to_line
from runtime.domain.text.sizes import format_size

MAX_ROWS_SHOWN = 10
"""Per kind of row in `boardmate status`. `--json` has more."""
MAX_QUESTION_LENGTH = 4000
"""In `boardmate status`. A longer question loses its middle."""
Parts = list[RenderableType]
_OUTCOME_COLOURS = {"finished": "green", "running": "cyan", "failed": "red", "lost": "red"}
_ANNOUNCEMENT_HEADING = ("ITEM", "PRIORITY", "FROM", "MESSAGE")


def render_status(view: views.Overview, show_tree: bool) -> Parts:
    states = ", ".join(f"{count:,} {state}" for state, count in view.states.items() if count)
    totals = {"Items": states or "none", "Today": format_spend(view.today, view.budget)}
    if write_count := sum(tracker.waiting_writes for tracker in view.trackers):
        totals["Outbox"] = f"{format_count(write_count, 'write')} waiting"
    if view.unused_workspaces:
        unused = format_count(view.unused_workspaces, "unused workspace")
        totals["Disk"] = f"{unused}; to list: boardmate workspaces --unused"
    if (cache := view.setup_cache).result_count:
        size = f"{format_size(cache.size)} of {format_size(cache.max_size)}"
        totals["Prepared"] = (
            f"{format_count(cache.result_count, 'result')}, {size}, {format_count(cache.hit_count, 'hit')}"
        )
    wait_rows = [
        [wait.agent, wait.item or "-", format_age(view.at - wait.since), wait.activity]
        for wait in cache.waits[:MAX_ROWS_SHOWN]
    ]
    attention_rows = _render_attention_rows(view)
    agent_rows = [_render_agent(agent, view) for agent in view.agents]
    announcement_rows = _list_announcement_cells(view.announcements[:MAX_ROWS_SHOWN])
    return [
        _render_headline(view, needs_attention=bool(attention_rows)),
        *render_section("Needs you", attention_rows),
        *render_section("Agents", agent_rows, ("PREFIX", "ROLE", "DUTY", "CYCLE", "BUSY", "TODAY", "NOW")),
        *render_section("Set-up", wait_rows, ("PREFIX", "ITEM", "FOR", "NOW")),
        *render_section("Announcements", announcement_rows, _ANNOUNCEMENT_HEADING),
        *render_section(
            "Actors", map(_render_actor, view.actors if show_tree else ()), ("MAILBOX", "RESTARTS", "ACTOR")
        ),
        Text(),
        render_table((Text(name, "bold"), value) for name, value in totals.items()),
    ]


def _render_headline(view: views.Overview, *, needs_attention: bool) -> Text:
    status: str = "not running" if view.fleet == "stopped" else view.fleet
    colour = "green" if view.fleet == "running" and not view.paused else "yellow"
    if view.paused:
        status = "paused" if view.fleet == "running" else f"{status}, and paused"
    note = " This is what it last saw." if view.fleet == "stopped" else "" if needs_attention else " Nothing needs you."
    resume_hint = " `boardmate resume` lets it go on." if view.paused else ""
    return Text.assemble((f"The fleet is {status}.", f"bold {colour}"), note, resume_hint)


def _render_attention_rows(view: views.Overview) -> list[Parts]:
    needs = view.needs
    rows: list[Parts] = []

    def add_rows(kind: str, colour: str, blocks: Sequence[RenderableType], command: str = "", total: int = 0) -> None:
        rows.extend([Text(kind, colour), block] for block in blocks[:MAX_ROWS_SHOWN])
        if (hidden_count := (total or len(blocks)) - MAX_ROWS_SHOWN) > 0:
            rows.append([Text(), render_line(f"and {hidden_count:,} more", "dim")])
        if blocks and command:
            rows.append([Text(), render_line(f"boardmate {command}", "dim")])

    def render_item(item: views.ItemRow, *details: Text) -> Group:
        agent = f"{item.agent}, " if item.agent else ""
        age = Text(f"  ({agent}{format_age(view.at - item.since)} ago)", "dim")
        return Group(Text.assemble(_render_title(item), age), *filter(None, details))

    def format_argument(item: views.ItemRow) -> str:
        """Return the item's name as a shell argument, in which `#` would start a comment."""
        return shlex.quote(item.key if len(view.trackers) > 1 else item.name.removeprefix("#"))

    def render_blocker(row: views.AnnouncementRow) -> Text:
        scope = f" (stops only {row.repo})" if row.repo and row.repo not in row.message else ""
        return render_line(f"{row.name} {row.message}{scope}", "bold")

    add_rows("Blocker", "red", list(map(render_blocker, needs.blockers)))
    add_rows("Problem", "red", [render_line(f"{row.subject}: {row.message}", max_bytes=1000) for row in needs.problems])
    add_rows("Failed", "red", list(map(render_failed_write, needs.failed_writes)), "retry [--dismiss]")
    questions = [
        render_item(
            row.item, *_render_question(row, MAX_QUESTION_LENGTH), _render_answer_hint(row, format_argument(row.item))
        )
        for row in needs.questions
    ]
    add_rows("Question", "yellow", questions, total=view.states["parked"])
    holds = [
        render_item(item, render_line(item.reason, max_bytes=1000), _render_release_hint(item, format_argument(item)))
        for item in needs.holds
    ]
    add_rows("Hold", "yellow", holds, total=view.states["held"])
    reviews = [
        render_item(item, *render_review_state(item, needs.details.get(item.key), format_argument(item)))
        for item in needs.reviews
    ]
    add_rows("Review", "cyan", reviews, total=view.states["review"])
    return rows


def _render_title(item: views.ItemRow) -> Text:
    return Text.assemble(render_line(item.name, "bold"), " ", render_line(item.title, max_bytes=120))


def _render_question(question: views.QuestionRow, max_length: int | None = None) -> list[Text]:
    """A plan is always shown whole."""
    text = question.text
    if max_length and not question.is_plan:
        text = truncate_text(text, max_length, f"boardmate why {shlex.quote(question.item.key)}")
    options = (Text("  ") + render_line(f"{number}. {option}") for number, option in enumerate(question.options, 1))
    return [terminal.render_text(text), *options]


def _render_answer_hint(question: views.QuestionRow, argument: str) -> Text:
    if question.answer:
        waiting = " (waiting for the tracker)" if question.item.queued_action == "answer" else ""
        return render_line(f"Answered{waiting}: {question.answer}", "dim")
    return Text(f"boardmate answer {argument} NUMBER-OR-TEXT --question {question.item.question_version}", "dim")


def _render_release_hint(item: views.ItemRow, argument: str) -> Text:
    if item.queued_action == "release":
        return Text("Released (waiting for the tracker)", "dim")
    return Text(f"boardmate release {argument} --hold {item.hold_version}", "dim")


def render_failed_write(row: views.FailedWriteRow) -> Text:
    return render_line(f"Could not {row.what}: {row.reason}", max_bytes=600)


def render_action_subject(view: views.ItemDetail) -> Parts:
    """Return the item, with its whole question or the reason for its state, for a confirmation prompt."""
    item, question = view.item, view.question
    parts: Parts = [_render_title(item)]
    if item.hold_version or not question:
        parts.append(render_line(view.why.summary, max_bytes=1000))
    return [*parts, *_render_question(question)] if question else parts


def _render_agent(agent: views.AgentRow, view: views.Overview) -> Parts:
    activity = [_render_title(item) for item in agent.running]
    activity += (
        render_line(f"replying on {run.name}" if run.kind == "reply" else "in a scheduled run")
        for run in agent.other_runs
    )
    run_count = len(activity)
    if not activity and view.fleet != "stopped":
        idle_text = f"runs at {agent.schedule}" if agent.schedule else "idle"
        activity = [render_line(f"waits: {agent.obstacle}" if agent.obstacle else idle_text, "dim")]
    numbers = (str(agent.cycle or "-"), f"{run_count}/{agent.concurrency}", f"${agent.spend.usd:,.2f}")
    return [agent.prefix, render_line(agent.role, max_bytes=24), agent.duty, *numbers, Text("\n").join(activity)]


def _render_actor(actor: views.ActorRow) -> Parts:
    name = Text("  " * actor.depth) + render_line(actor.name if actor.alive else f"{actor.name} (restarting)")
    return [str(actor.mailbox), Text(str(actor.restarts), "red" if actor.restarts else ""), name]


def _list_announcement_cells(rows: list[views.AnnouncementRow]) -> list[Parts]:
    return [[row.name, row.priority, row.prefix, row.message] for row in rows]


def render_announcements(rows: list[views.AnnouncementRow]) -> RenderableType:
    return render_table(_list_announcement_cells(rows), _ANNOUNCEMENT_HEADING) if rows else "No announcement is open."


def render_review(view: views.AnnouncementReview) -> Parts:
    parts: Parts = []
    for title, rows in {"It listens to": view.others, "Its own": view.own, "Closed as stale": view.closed}.items():
        parts += render_section(title, _list_announcement_cells(rows), _ANNOUNCEMENT_HEADING)
    return parts[1:] or ["No announcement concerns it."]


def render_runs(runs: list[views.RunRow], now: float) -> RenderableType:
    rows = (
        (
            format_time(run.at),
            (run.name or run.id) + (f" ({run.kind})" if run.kind != "work" else ""),
            run.agent,
            "-" if run.outcome == "lost" else format_age((run.ended or now) - run.at),
            f"${run.spend.usd:,.2f}" if run.spend.usd else "-",
            f"{run.spend.tokens:,}",
            Text.assemble(
                render_line(run.outcome, _OUTCOME_COLOURS.get(run.outcome, "yellow")),
                Text(" on ") + render_line(run.model) if run.model else "",
                Text(": ") + render_line(run.detail) if run.detail else "",
            ),
        )
        for run in runs
    )
    heading = ("BEGAN", "ITEM", "AGENT", "TOOK", "COST", "TOKENS", "OUTCOME")
    return render_table(rows, heading) if runs else "No runs yet."


def render_explanation(view: views.ItemDetail) -> Parts:
    item = view.item
    if item.read_error:
        return [render_line(item.name, "bold"), Text(), render_line(view.why.summary, "red", max_bytes=2000)]
    facts = ", ".join([item.tracker_state, *item.labels, *(f"@{name}" for name in item.assignees)])
    facts = f"{truncate_to_line(facts, 250)} (version {item.version})"
    parts: Parts = [_render_title(item), render_line(facts, "dim"), Text()]
    parts.append(render_line(view.why.summary, max_bytes=2000))
    if question := view.question:
        is_in_summary = not question.is_plan and question.text.strip() in view.why.summary
        parts += _render_question(question)[is_in_summary:]
    argument = shlex.quote(item.key)
    parts += [_render_answer_hint(view.question, argument)] if view.question else []
    parts += [_render_release_hint(item, argument)] if item.hold_version else []
    if view.budget:
        parts.append(render_line(f"Spent on it: {format_spend(view.spend, view.budget)}.", "dim"))
    if len(view.why.agents) > 1:
        parts += render_section(
            "Agents", ((row.agent, render_line(row.why, max_bytes=1000)) for row in view.why.agents)
        )
    hosts = ((Text(format_time(host.at), "dim"), host.address, host.reason) for host in view.refused_hosts)
    comments = [
        _render_comment(row)
        for row in sorted(view.comments, key=lambda row: row.at)
        if row.rulings or row.source != "agent"
    ][-20:]
    history = [
        (Text(format_time(event.at), "dim"), event.agent, ": ".join(filter(None, (event.what, event.why))))
        for event in view.timeline
        if not event.what.startswith(("comment ", "host refused"))
    ]
    parts += render_section("Blocked by", (_render_blocker(row, argument) for row in view.blocked_by))
    parts += render_section("Refused hosts", hosts)
    return parts + render_section("Comments", comments) + render_section("History", history[-15:])


def _render_blocker(blocker: views.BlockerRow, argument: str) -> Parts:
    status = (blocker.item and blocker.item.resolution) or blocker.status
    lines = [render_line(blocker.read_error or (blocker.item.title if blocker.item else ""))]
    if blocker.is_removable and blocker.status != "closed":
        lines.append(render_line(f"boardmate unblock {argument} {shlex.quote(blocker.id)}", "dim"))
    return [blocker.name, status, Text("\n").join(filter(None, lines))]


def _render_comment(comment: views.CommentRow) -> Parts:
    author = render_line(f"/{comment.handle}" if comment.handle else comment.author, max_bytes=30)
    decisions = (render_line(f"→ {decision}", "dim") for decision in comment.rulings or ["put to no agent"])
    text = Text("\n").join([render_line(comment.text or "(not shown)", max_bytes=160), *decisions])
    return [Text(format_time(comment.at), "dim"), author, text]


def render_last_state(view: views.TrackingState) -> Parts:
    if (issue := view.last) is None:
        return [render_line(f"{view.prefix} has had no status issue.")]
    state = Text("  open" if issue.open else "  closed", "dim")
    heading = Text.assemble(render_line(f"{issue.name} {issue.title}", "bold"), state)
    notes = render_section("Notes", ([terminal.render_text(f"- {note}")] for note in issue.notes))
    return [heading, Text(), terminal.render_text(issue.body), *notes]
