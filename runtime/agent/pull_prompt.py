"""The parts of a prompt that describe a pull request: its diff, its reviews, and the thread of an inline comment."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from runtime.agent.prompts import Prompts
from runtime.agent.pull_context import PullContext
from runtime.domain.model.diffs import FileDiff, PullDiff
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Note
from runtime.domain.ports.forge import Reviewing
from runtime.domain.text.formatting import format_code_block, remove_invisible_characters, truncate_text

MAX_LISTED_FILES = 300
MAX_HUNK_LINES, MAX_HUNK_LINE_LENGTH = 20, 300
MAX_THREAD_COMMENTS = 6
"""The number of earlier comments that accompany an inline comment."""
REVIEW_SIZE, REVIEWS_COUNT, REVIEWS_SIZE = 4000, 60, 32_000
DESCRIPTION_SIZE = 10_000
MISSING_CODE = (
    "**This item is a pull request, and your workspace does not have its commits.** Say so if you are asked about its "
    "code, and do not judge code that you have not read.\n"
)
_VERDICTS = {"approved": "approves", "changes_requested": "requests changes to"}


class _ReviewText(NamedTuple):
    author: str
    where: str
    text: str
    hunk: str


def render_pull(prompts: Prompts, context: PullContext, job: Job | None, excluded_ids: Collection[str]) -> str:
    """Return the section on the pull request. The prompt shows the comments `excluded_ids` elsewhere."""
    pull, diff, source = context.pull, context.diff, context.source
    notes = [note for note in context.list_reviews() if (note.text or note.verdict) and note.id not in excluded_ids]
    reviews = _list_review_texts(notes)
    item = context.forge.mirror.item(pull.id) if job and not source and context.is_author_trusted else None
    base = context.repo.base or (pull.base if pull.state == "open" else "")
    return prompts.render_template(
        "pull",
        pull=pull,
        commit=context.commit,
        base_ref=base and f"origin/{base}",
        is_work=job is not None,
        is_offered=bool(job and job.delivery.is_offered_pull),
        is_untrusted=bool(source and not source.is_trusted),
        is_head_missing=context.is_head_missing,
        can_review=isinstance(context.forge.get_client(context.prefix), Reviewing),
        description=item and truncate_text(f"# {item.title}\n\n{item.body}", DESCRIPTION_SIZE, item.url),
        diff=diff,
        patch=remove_invisible_characters(diff.patch) if diff and diff.patch is not None else None,
        file_summary=_summarize_files(diff) if diff else "",
        reviews=reviews,
        omitted_count=len(notes) - len(reviews),
    )


def describe_position(note: Note) -> str:
    """Return the words that follow "wrote" for a review's verdict or an inline comment, and otherwise ""."""
    if anchor := note.anchor:
        path = json.dumps(remove_invisible_characters(anchor.path)[:500], ensure_ascii=False)
        return f", in the thread `{anchor.thread}` on {path}" + (f", line {anchor.line}" if anchor.line else "")
    if verdict := note.verdict:
        return f", in a review that {_VERDICTS[verdict.state]} the commit {verdict.commit[:12]}".rstrip()
    return ""


def describe_thread(context: PullContext | None, note: Note) -> str:
    """Return the hunk of the inline comment `note`, and the earlier comments of its thread. Otherwise return ""."""
    if note.anchor is None:
        return ""
    thread = context.list_threads().get(note.anchor.thread, []) if context else []
    earlier = [other for other in thread if (other.position, other.id) < (note.position, note.id) and other.text]
    hunk = _format_hunk(note) or next(filter(None, map(_format_hunk, thread)), "")
    parts = [f"That thread is on the last line of this hunk:\n{format_code_block(hunk)}"] if hunk else []
    if (omitted_count := len(earlier) - MAX_THREAD_COMMENTS) > 0:
        parts.append(f"{omitted_count} comments after the thread's first are left out.")
        del earlier[1 : omitted_count + 1]
    for other in earlier:
        text = format_code_block(truncate_text(other.text, REVIEW_SIZE // 2, other.url))
        parts.append(f"Earlier in that thread, {_format_author(other)} wrote:\n{text}")
    return "\n".join(parts)


def _list_review_texts(notes: Sequence[Note]) -> list[_ReviewText]:
    """Return the newest `notes` that fit, oldest first. Only the first comment of each thread has its hunk."""
    selected: list[Note] = []
    size = 0
    for note in reversed(notes[-REVIEWS_COUNT:]):
        selected.insert(0, note)
        if (size := size + min(len(note.text), REVIEW_SIZE) + len(_format_hunk(note))) > REVIEWS_SIZE:
            break
    first_ids = {note.anchor.thread: note.id for note in reversed(selected) if note.anchor}.values()
    return [
        _ReviewText(
            _format_author(note),
            describe_position(note),
            truncate_text(note.text, REVIEW_SIZE, note.url),
            _format_hunk(note) if note.id in first_ids else "",
        )
        for note in selected
    ]


def _format_author(note: Note) -> str:
    return f"/{note.handle}" if note.handle else note.author


def _format_hunk(note: Note) -> str:
    """A forge's hunk ends at the line that the comment is on, so its start is cut."""
    lines = note.anchor.hunk.splitlines()[-MAX_HUNK_LINES:] if note.anchor else ()
    return remove_invisible_characters("\n".join(line[:MAX_HUNK_LINE_LENGTH] for line in lines))


def _summarize_files(diff: PullDiff) -> str:
    lines = [_describe_file(file) for file in diff.files[:MAX_LISTED_FILES]]
    if omitted_count := diff.file_count - len(lines):
        lines.append(f"and {omitted_count} more: `git diff --stat` lists them")
    return remove_invisible_characters("\n".join(lines))


def _describe_file(file: FileDiff) -> str:
    counts = "binary" if file.added_count is None else f"+{file.added_count} -{file.deleted_count}"
    renamed = f", renamed from {file.old_path[:200]}" if file.old_path else ""
    return f"{file.path[:200]} ({counts}{renamed})"
