"""The tools that review a run's pull request, and answer in its inline threads."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from runtime.agent.pull_context import PullContext
from runtime.agent.run import Run
from runtime.agent.tools.common import Text, outcome, tool
from runtime.domain.errors import BoardmateError
from runtime.domain.model.comments import PendingComment
from runtime.domain.model.items import normalize_name
from runtime.domain.model.mirror import Note
from runtime.domain.model.preconditions import Guard, ItemOpen, Unanswered
from runtime.domain.model.pulls import InlineComment, PullReview
from runtime.domain.model.records import MAX_ANSWERS, Record
from runtime.domain.model.writes import ReplyToThread, ResolveThread, SubmitReview
from runtime.domain.ports.tools import Arguments, Result
from runtime.domain.rules import reviews
from runtime.domain.rules.write_keys import compute_write_key
from runtime.domain.text.formatting import truncate_to_line
from runtime.tracker.forge.review_writes import UNRESOLVED

_VERDICT_HEADINGS = {"approve": "**Verdict: approved.**\n\n", "request_changes": "**Verdict: changes requested.**\n\n"}
_WITHDRAWAL = "\n\nI withdraw my request for changes. If it still blocks merging, please dismiss it."
_ANSWERED = "Call finish last. Its summary is not posted as a comment if this has answered all that you were asked."


class LineComment(Arguments, frozen=True):
    path: Annotated[str, Meta(description="A changed file, relative to the repository's root.", max_length=4096)]
    line: Annotated[int, Meta(description="A line that the diff shows, by its number in the new version of the file.")]
    body: Annotated[str, Meta(description="Markdown.", min_length=1, max_length=10_000)]


class NewReview(Arguments, frozen=True):
    verdict: Annotated[
        Literal["approve", "request_changes", "comment"],
        Meta(description="`request_changes` if something must be fixed before merging; `comment` gives no verdict."),
    ]
    body: Annotated[Text, Meta(description="Markdown: your conclusion, and the findings that concern no single line.")]
    comments: Annotated[
        tuple[LineComment, ...], Meta(description=f"At most {reviews.MAX_INLINE_COMMENTS} findings on single lines.")
    ] = ()


class ThreadReply(Arguments, frozen=True):
    thread: Annotated[str | int, Meta(description="The thread's id, as your prompt gives it.")]
    body: Annotated[Text, Meta(description="Markdown.")]
    resolve: Annotated[bool, Meta(description="True if the thread needs nothing more from anyone.")] = False


async def submit_review(run: Run, arguments: NewReview) -> Result:
    """Posts your review of the pull request, at the commit that you were given. Call it once, with all your findings,
    and then call finish. Your approval never replaces a person's."""
    context, prefix = _get_writable_pull(run), run.agent.prefix
    comments = [InlineComment(each.path.removeprefix("./"), each.line, each.body) for each in arguments.comments]
    _check_positions(context, comments)
    forge, key = context.forge, _compute_review_key(run, context)
    answers = [each.id for each in _list_shown_comments(run, context)]
    result: Result = {"status": "unchanged", "note": "You have already submitted this review. Call finish."}
    if not _is_submitted(context, key):
        verdict, body = _select_verdict(run, context, arguments)
        record = _build_record(run, key, answers)
        signed = tuple(
            replace(each, body=forge.sign_text(prefix, each.body, Record(key=f"{key}-{index}")))
            for index, each in enumerate(comments)
        )
        body = forge.sign_text(prefix, body, record)
        operation = SubmitReview(PullReview(commit=context.commit, verdict=verdict, body=body, comments=signed))
        receipt = forge.queue(prefix, context.pull.id, operation, key, guard=_build_guard(run, record.answers))
        result = {"note": _ANSWERED, **await outcome(run, receipt), "commit": context.commit}
    context.has_reviewed = True
    context.answered_ids.update(answers)
    return result


async def reply_to_thread(run: Run, arguments: ThreadReply) -> Result:
    """Answers in an inline thread of the pull request, once for each new comment in it. With `resolve`, it also marks
    the thread as resolved. Do that only when its request is met or its question is answered."""
    context, prefix, thread = _get_writable_pull(run), run.agent.prefix, str(arguments.thread)
    threads = context.list_threads()
    if thread not in threads:
        known = truncate_to_line(", ".join(threads), 1000) or "none"
        raise BoardmateError(f"The pull request has no thread {thread!r:.60}. Its threads are: {known}.")
    key, note_ids = _compute_reply_key(run, context, threads[thread]), {note.id for note in threads[thread]}
    answers = [each.id for each in _list_shown_comments(run, context) if each.note in note_ids]
    result: Result = {"status": "unchanged", "note": "You have already answered the last comment of this thread."}
    if not _is_submitted(context, key):
        record = _build_record(run, key, answers)
        operation = ReplyToThread(thread, context.forge.sign_text(prefix, arguments.body, record))
        guard = _build_guard(run, record.answers)
        receipt = context.forge.queue(prefix, context.pull.id, operation, key, guard=guard, batch=key)
        result = {"note": _ANSWERED, **await outcome(run, receipt)}
    context.answered_ids.update(answers)
    return {**result, **await _resolve_thread(run, context, thread, key)} if arguments.resolve else result


async def _resolve_thread(run: Run, context: PullContext, thread: str, reply_key: str) -> Result:
    """A thread that cannot be resolved is no error, since its reply stands."""
    operation, key, guard = ResolveThread(thread), f"{reply_key}-resolve", _build_guard(run, ())
    receipt = context.forge.queue(run.agent.prefix, context.pull.id, operation, key, guard=guard, batch=reply_key)
    try:
        await outcome(run, receipt)
    except BoardmateError as error:
        return {"resolved": False, "reason": str(error)}
    if receipt.outcome and receipt.outcome.answer == UNRESOLVED:
        return {"resolved": False, "reason": "This forge lets only people resolve threads."}
    return {"resolved": True} if receipt.outcome else {}


def _list_shown_comments(run: Run, context: PullContext) -> list[PendingComment]:
    """Return the pending comments on the pull request that the run was shown."""
    shown_ids, pull_key = run.prompt_builder.list_shown_ids(), context.forge.mirror.key(context.pull.id)
    pending = run.services.comments.list_pending(run.key, run.agent.prefix)
    return [each for each in pending if each.id in shown_ids and each.on == pull_key]


def _compute_reply_key(run: Run, context: PullContext, thread: Sequence[Note]) -> str:
    """The key depends only on the last comment by someone else that the agent has read in `thread`."""
    unread_ids = {note.id for _, note in run.prompt_builder.list_unread_comments()}
    handle = normalize_name(run.agent.handle)
    others = [note for note in thread if normalize_name(note.handle) != handle and note.id not in unread_ids]
    last = others[-1] if others else thread[0]
    return compute_write_key("thread reply", context.pull.id, run.agent.handle, last.id, last.text)


def _get_writable_pull(run: Run) -> PullContext:
    """Return the run's pull request. Raise `BoardmateError` if it could not be read, or is held."""
    if (context := run.pull) is None:
        raise BoardmateError("The pull request could not be read. Put your answer in the summary of finish.")
    if run.services.boards.is_pull_held(context.forge.mirror.key(context.pull.id)):
        raise BoardmateError("The pull request is held, so nothing is posted until a person removes the hold.")
    context.shown_ids.update(run.prompt_builder.list_shown_ids())
    return context


def _check_positions(context: PullContext, comments: Sequence[InlineComment]) -> None:
    if len(comments) > reviews.MAX_INLINE_COMMENTS:
        raise BoardmateError(
            f"`comments` has {len(comments)} entries, and the limit is {reviews.MAX_INLINE_COMMENTS}. Nothing was "
            "posted. Keep the most important ones, and put the rest in `body`."
        )
    if comments and context.diff is None:
        raise BoardmateError("This workspace has no diff to check `comments` against. Put the findings in `body`.")
    diff = context.diff
    if diff and (errors := list(filter(None, (reviews.find_position_error(each, diff) for each in comments)))):
        remedy = "Move each such comment to a line of the diff or into `body`, and submit the review again."
        raise BoardmateError(f"Nothing was posted: {'; '.join(errors)}. {remedy}")


def _compute_review_key(run: Run, context: PullContext) -> str:
    """The key depends only on what asked for the review, so a repeated run or another instance computes the same."""
    causes = sorted(context.shown_ids)
    if run.item and run.job:
        # A hand-off may return the same commit, and the summary of each one starts another round.
        notes = [*run.board.mirror.notes(run.item.id), *context.forge.mirror.notes(context.pull.id)]
        summary_keys = {note.record.key for note in notes if note.record and note.record.delivered}
        causes += [context.commit, *sorted(summary_keys)]
    return compute_write_key("review", context.pull.id, run.agent.handle, *causes)


def _is_submitted(context: PullContext, key: str) -> bool:
    return bool(context.forge.writes.get_receipt(key) or context.forge.mirror.find_posted_note(context.pull.id, key))


def _select_verdict(
    run: Run, context: PullContext, arguments: NewReview
) -> tuple[Literal["approve", "request_changes", "comment"], str]:
    """Return the verdict for the forge and the review's text, which states a verdict that the forge does not show.

    Whatever `forge_verdicts` has, an approval is a comment if the account is also a person's, or if an outsider's code
    or text may have caused it.
    """
    identity, pull = context.forge.get_identity(run.agent.prefix), context.pull
    is_own = normalize_name(pull.author) == normalize_name(identity.account)
    is_approval, is_trusted = arguments.verdict == "approve", context.is_author_trusted and not pull.is_from_fork
    is_unsafe = is_approval and not (identity.two_account and is_trusted)
    if arguments.verdict in context.repo.forge_verdicts and pull.state == "open" and not (is_own or is_unsafe):
        return arguments.verdict, arguments.body
    body = _VERDICT_HEADINGS.get(arguments.verdict, "") + arguments.body
    if is_approval and reviews.has_requested_changes(context.list_reviews(), identity.account, identity.handle):
        body += _WITHDRAWAL
    return "comment", body


def _build_record(run: Run, key: str, comment_ids: Sequence[str]) -> Record:
    """A job's comments stay pending until its work is published, so only a reply run answers `comment_ids`."""
    if run.job:
        return Record(key=key)
    return Record(key=key, answers=tuple(comment_ids[-MAX_ANSWERS:]), usage=run.services.budgets.build_usage(run.key))


def _build_guard(run: Run, answers: tuple[str, ...]) -> Guard:
    """The outbox checks every review operation for a hold, whatever its guard."""
    if run.job_context:
        return run.job_context.build_guard(ItemOpen())
    return Guard(run.key, run.agent.prefix, (Unanswered(answers),))


TOOLS = (tool(submit_review, writes=True), tool(reply_to_thread, writes=True))
