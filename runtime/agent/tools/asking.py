"""The tools for deciding, asking and remembering."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from runtime.agent.decision_records import record_answer
from runtime.agent.host_access import approve_host
from runtime.agent.job_context import JobContext
from runtime.agent.job_messages import AnswerChanged, AnswerReused, AssumptionMade
from runtime.agent.memory_scope import get_memory_scope, store_preference
from runtime.agent.run import Run
from runtime.agent.tools.common import tool
from runtime.agent.tools.ending import end_run
from runtime.domain.errors import BoardmateError
from runtime.domain.model.items import Change
from runtime.domain.model.jobs import Answer
from runtime.domain.model.outcomes import Asked
from runtime.domain.model.records import Question
from runtime.domain.ports.tools import Arguments, Result
from runtime.domain.rules import host_requests, ladder
from runtime.domain.rules.hosts import HostPattern, parse_host_pattern
from runtime.domain.rules.write_keys import compute_write_key
from runtime.domain.text import reused_answers, wording
from runtime.domain.text.formatting import clean_text, mask_secrets, truncate_text, truncate_to_line
from runtime.domain.text.quotations import remove_quotations
from runtime.state.memory import Decision

MAX_TRAILS = 10
TERMINAL_OPERATOR = "the operator, at a terminal"
QUESTION_SIZE_DIVISOR = 6
"""A question is repeated in its record, so it is limited to this fraction of the maximum comment size."""
ShortText = Annotated[str, Meta(min_length=1, max_length=4000)]
Floor = Annotated[
    tuple[ShortText, ...],
    Meta(
        max_length=8,
        description="The `floor` categories of your prompt that it touches. They need a person's approval.",
    ),
]


class Decide(Arguments, frozen=True):
    choice: Annotated[ShortText, Meta(description="What you would do, in a sentence.")]
    reversible: Annotated[bool, Meta(description="True if it is cheap to undo after a person has seen the result.")]
    confident: Annotated[bool, Meta(description="True if you expect that the team would choose the same.")]
    floor: Floor = ()


class Ask(Arguments, frozen=True):
    question: Annotated[ShortText, Meta(description="It must make sense to someone who has not read the item.")]
    options: Annotated[
        tuple[Annotated[str, Meta(min_length=1, max_length=300)], ...],
        Meta(max_length=12, description="The answers to choose from, without numbers."),
    ] = ()
    default: Annotated[
        ShortText | None, Meta(description="The answer that you recommend. It is shown, never applied.")
    ] = None
    floor: Floor = ()
    blocked: Annotated[str, Meta(max_length=1000, description="What cannot go on without the answer.")] = ""
    why_not: Annotated[str, Meta(description="Only after the status `similar`: why those decisions do not apply.")] = ""


class RequestHost(Arguments, frozen=True):
    host: Annotated[str, Meta(min_length=1, max_length=300, description="HOST for ports 80 and 443, or HOST:PORT.")]
    reason: Annotated[str, Meta(min_length=1, max_length=500, description="What you need from it, and why.")]


class Recall(Arguments, frozen=True):
    query: Annotated[ShortText, Meta(description="A question, or its key words.")]


class Remember(Arguments, frozen=True):
    answer: Annotated[str, Meta(max_length=4000, description="The decision in clearer or narrower words.")] = ""
    scope: Annotated[
        Literal["repo", "item", "preference", "retract"],
        Meta(description="repo: later items too. item: only this. preference: in every prompt. retract: not saved."),
    ] = "repo"


async def decide(run: Run, arguments: Decide) -> Result:
    """Tells you whether a choice is yours to make. The `behaviour` is proceed-silently (go ahead), proceed-with-trail
    (go ahead; the choice is posted for you as an assumption), or stop-and-ask (call `ask` before you act)."""
    job_context, settings = get_job_context(run), run.services.settings.ladder
    row = ladder.select_row(
        reversible=arguments.reversible,
        confident=arguments.confident,
        floor=arguments.floor,
        stage=run.agent.stage,
        settings=settings,
    )
    board, prefix, item_id, choice = run.board, run.agent.prefix, job_context.item_id, arguments.choice
    run.services.log_decision(row.behaviour, f"ladder row {row.number}: {choice}", run.key, prefix, quiet=True)
    run.floor = ladder.filter_floor_categories(arguments.floor, settings) or run.floor
    if row.behaviour == "proceed-with-trail" and choice not in (assumptions := job_context.job.attempt.assumptions):
        if len(assumptions) < MAX_TRAILS:  # the pull request lists them all
            key = compute_write_key(run.work_id, "trail", choice)
            board.notice(prefix, item_id, wording.format_assumption(choice), key, guard=run.guard())
        if not assumptions:
            board.update(prefix, item_id, Change(add_labels=(board.labels.assumption,)), guard=run.guard())
        job_context.send(AssumptionMade(choice))
    return {"behaviour": row.behaviour}


async def ask(run: Run, arguments: Ask) -> Result:
    """Asks a person one question that you cannot settle from the code or the thread. The `status` is answered (use
    the answer and go on), similar (read the earlier decisions, and ask again only if none applies), or parked (end
    your turn at once, without `finish`; you are resumed with the answer, and your work is kept)."""
    job_context, services, scope = (
        get_job_context(run),
        run.services,
        get_memory_scope(run.services, run.agent.prefix, run.key or None),
    )
    if not (floor := arguments.floor or run.floor):  # a stored answer must not approve a floor action
        if decision := await services.memory.find_exact(scope, arguments.question, arguments.options):
            services.log_decision("answered from memory", decision.name, run.key, job_context.prefix)
            _record_reuse(job_context, decision)
            return {"status": "answered", **_describe_decision(decision)}
        if not arguments.why_not and (similar := await services.memory.find_similar(scope, arguments.question)):
            advice = (
                "If one of these applies, use it and name it in your summary. If none does, ask again with `why_not`."
            )
            return {"status": "similar", "decisions": list(map(_describe_decision, similar)), "advice": advice}
    await record_confirmed_answer(job_context)
    text, *options = (
        clean_text(mask_secrets(part, services.settings.secrets)) for part in (arguments.question, *arguments.options)
    )
    question = Question(text=text, options=tuple(options), floor=tuple(truncate_to_line(name, 40) for name in floor))
    max_size = min(job_context.board.traits.max_body, 60_000) // QUESTION_SIZE_DIVISOR
    if len(ascii([text, options])) > max_size and len("".join([text, *options]).encode()) > max_size // 2:
        raise BoardmateError("The question and its options are too long. Ask more briefly.")
    run.floor = ()
    return await _submit_question(run, question, arguments.default or "", arguments.blocked)


def _record_reuse(job_context: JobContext, decision: Decision) -> None:
    """List `decision` in the claim comment, whose edit notifies nobody, unless a claim on the item lists it already."""
    parts = (decision.question, decision.answer, decision.who, decision.link, decision.name)
    line = reused_answers.format_reused_answer(
        *(mask_secrets(part, job_context.services.settings.secrets) for part in parts)
    )
    claims = (note for note in job_context.board.mirror.notes(job_context.item_id) if note.record and note.record.claim)
    if not any(line in reused_answers.parse_section(note.text) for note in claims):
        job_context.send(AnswerReused(line))


async def request_host(run: Run, arguments: RequestHost) -> Result:
    """Asks a person to allow, for this item, a host that the network refused. The `status` is allowed, denied, or
    parked (end your turn at once, without `finish`; you are resumed with the decision)."""
    job_context, secrets = get_job_context(run), run.services.settings.secrets
    try:
        requested = host_requests.parse_requested_host(arguments.host)
    except ValueError as error:
        raise BoardmateError(f"The host {arguments.host!r:.80} cannot be requested: {error}.") from None
    if not run.executor_binding.settings.is_network_restricted:
        return {"status": "allowed", "note": "The network is not restricted, so no host needs approval."}
    reason = run.traffic.refusals.find_permanent_reason(requested)
    if reason is None and host_requests.is_covered(requested, _list_allowed_hosts(run)):
        return {"status": "allowed", "note": f"{requested} is allowed already."}
    gateway_refusal = reason and f"{reason}. Work without it, or use `ask`"
    if refusal := host_requests.find_refusal_reason(requested) or gateway_refusal:
        raise BoardmateError(f"The host {requested} cannot be requested: {refusal}.")
    if mask_secrets(str(requested), map(str.lower, secrets)) != str(requested):
        raise BoardmateError("The host cannot be requested: its name contains a credential. Give the host alone.")
    await record_confirmed_answer(job_context)
    question = host_requests.build_question(requested, clean_text(mask_secrets(arguments.reason, secrets)))
    return await _submit_question(run, question, "", "")


def _list_allowed_hosts(run: Run) -> list[HostPattern]:
    """Return the executor's `allow_hosts`, the hosts that set-up used, and the approved ones."""
    network = run.workspace.process_context.network if run.workspace else None
    configured = (*run.executor_binding.settings.allow_hosts, *(network.setup_hosts if network else ()))
    return [*map(parse_host_pattern, configured), *run.list_approved_hosts()]


async def record_confirmed_answer(job_context: JobContext) -> None:
    """Store the job's answer if it is confirmed, before the next question replaces it."""
    if job_context.job.attempt.answer and job_context.job.attempt.answer.confirmed:
        await record_answer(job_context)


async def _submit_question(run: Run, question: Question, default: str, blocked: str) -> Result:
    """Ask at the terminal if a person is there, and otherwise park."""
    job_context = get_job_context(run)
    if not (reply := await ask_at_terminal(run, question, default)):
        return await end_run(run, Asked(question, default, blocked, run.prompt_builder.list_shown_ids()), "parked")
    answer, who = ladder.expand_option_number(reply, question.options), TERMINAL_OPERATOR
    trail = f"**Asked at the terminal:** {question.text}\n\n**Answer:** {answer}"
    job_context.board.notice(job_context.prefix, job_context.item_id, trail, guard=run.guard())
    if question.host is None:
        job_context.send(AnswerChanged(Answer(question=question, text=answer, who=who)))
        return {"status": "answered", "answer": answer}
    if is_approved := host_requests.is_approval(reply, question):
        approve_host(job_context, question.host, who)
    return {"status": "allowed" if is_approved else "denied", "answer": answer}


async def ask_at_terminal(run: Run, question: Question, default: str) -> str | None:
    """Return what the person typed, or None if there is no terminal or its input has ended."""
    if run.services.mode.terminal is None:
        return None
    run.is_at_terminal = True
    try:
        item = get_job_context(run).item
        heading = f"{item.identifier} - {item.title}"
        return await run.services.mode.terminal.ask(heading, question.text, question.options, default) or None
    finally:
        run.is_at_terminal = False
        run.record_activity()


async def recall(run: Run, arguments: Recall) -> Result:
    """Searches the answers that people gave to earlier questions, and returns the team's standing preferences. It
    notifies nobody."""
    memory, scope = run.services.memory, get_memory_scope(run.services, run.agent.prefix, run.key or None)
    found = await memory.search(scope, arguments.query)
    return {"decisions": list(map(_describe_decision, found)), "preferences": await memory.get_preferences(scope)}


async def remember(run: Run, arguments: Remember) -> Result:
    """Changes how the answer that a person just gave you is saved. Without this call, it is saved as written and
    answers the same question on later items. It cannot save anything else."""
    job_context = get_job_context(run)
    if (answer := job_context.job.attempt.answer) is None:
        raise BoardmateError("Only a person's answer can be remembered, and you have not just been given one.")
    text = mask_secrets(arguments.answer, run.services.settings.secrets) or remove_quotations(answer.text)
    if answer.question.floor and arguments.scope in ("repo", "preference"):
        raise BoardmateError("An approval of a floor action holds for this item only.")
    if arguments.scope == "preference":
        await store_preference(run.services, run.agent.prefix, run.key, answer.who, text)
    scope: Literal["repo", "item"] = "repo" if arguments.scope == "repo" else "item"
    is_retracted = arguments.scope == "retract"
    job_context.send(AnswerChanged(None if is_retracted else replace(answer, text=text, scope=scope, confirmed=True)))
    return {"status": "retracted" if is_retracted else "remembered", "scope": arguments.scope}


def get_job_context(run: Run) -> JobContext:
    assert run.job_context is not None  # only runs on a claimed item get these tools
    return run.job_context


def _describe_decision(decision: Decision) -> dict[str, Any]:
    answer = truncate_text(decision.answer, 4000, decision.name)
    return {"question": decision.question, "answer": answer, "who": decision.who, "link": decision.link}


RECALL = tool(recall)
WORK_TOOLS = (tool(decide), tool(ask), tool(request_host), tool(remember))
