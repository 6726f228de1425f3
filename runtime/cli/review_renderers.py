"""Renders a change in review, and its diff, for a terminal."""

import shlex

from rich.console import RenderableType
from rich.text import Text

from runtime.cli.terminal import Row, create_console, render_line, render_section
from runtime.control.review_views import Diff, ItemNeeds, ReviewSummary
from runtime.control.views import ItemDetail, ItemRow
from runtime.domain.model.patches import FilePatch, Patch
from runtime.domain.text.formatting import format_count

_CI_STATES = {"passed": "checks passed", "failed": "checks failed", "pending": "checks pending", "none": "no checks"}
_MERGEABILITIES = {
    "clean": "no conflicts",
    "conflicted": "has conflicts",
    "behind": "behind its base",
    "draft": "a draft",
    "merged": "merged already",
    "deleted": "branch deleted",
}
_CHECK_COLOURS = {"success": "green", "failure": "red"}
_LINE_COLOURS = {"+": "green", "-": "red", "\\": "dim"}


def _format_summary(review: ReviewSummary) -> str:
    parts = [
        f"commit {review.head[:12]}" if review.head else "",
        _CI_STATES.get(review.ci, ""),
        _MERGEABILITIES.get(review.mergeability, ""),
        "accepted" if review.is_accepted else "",
        f"the forge refused to merge it: {review.refusal}" if review.refusal else "",
    ]
    return ", ".join(filter(None, parts))


def render_review_state(item: ItemRow, needs: ItemNeeds | None, argument: str) -> list[Text]:
    """Return the lines under an item in review, for `boardmate status`. `argument` names it in a command."""
    state = _format_summary(needs.review) if needs and needs.review else ""
    return [
        render_line(item.pull_url),
        render_line(state, max_bytes=1000),
        render_line(f"boardmate review {argument}", "dim"),
    ]


def render_heading(detail: ItemDetail) -> list[RenderableType]:
    item, review = detail.item, detail.review
    title = Text.assemble(render_line(item.name, "bold"), " ", render_line(item.title))
    if review is None:
        description = detail.needs.protected.description if detail.needs.protected else ""
        return [title, render_line(f"On hold: {description}", max_bytes=1000)]
    branches = f"{review.branch} into {review.summary.base}" if review.summary.base else review.branch
    checks: list[Row] = [
        [
            Text(check.state, _CHECK_COLOURS.get(check.state, "yellow")),
            check.name + ("" if check.is_required else " (not required)"),
            render_line(f"{check.summary} {check.url}", "dim", 800),
        ]
        for check in review.checks
    ]
    lines = (f"{branches}: {_format_summary(review.summary)}", item.pull_url)
    return [title, *(render_line(line, max_bytes=2000) for line in lines if line), *render_section("Checks", checks)]


def _format_name(file: FilePatch) -> str:
    return f"{file.old_path} → {file.path}" if file.old_path else file.path


def _list_remarks(file: FilePatch) -> list[str]:
    remarks = [
        "binary" if file.is_binary else "",
        f"mode {file.old_mode} → {file.new_mode}" if file.old_mode and file.new_mode else "",
        "has invisible characters" if file.has_invisible_characters else "",
        "not shown in full" if file.is_truncated else "",
    ]
    return list(filter(None, remarks))


def render_file_list(diff: Diff) -> list[RenderableType]:
    patch = diff.patch
    rows = [
        [
            file.status,
            Text(f"+{file.added_count}", "green"),
            Text(f"-{file.deleted_count}", "red"),
            Text.assemble(_format_name(file), *((f"  ({remark})", "yellow") for remark in _list_remarks(file))),
        ]
        for file in patch.files
    ]
    title = f"{format_count(patch.file_count, 'file')}, +{patch.added_count:,} -{patch.deleted_count:,}"
    parts = render_section(title, rows) or [Text(), Text(title, "bold")]
    if len(patch.files) < patch.file_count or any(file.is_truncated for file in patch.files):
        parts.append(Text(f"Not everything is shown. {diff.limits}", "yellow"))
    return parts


def print_patch(patch: Patch) -> None:
    """No line is wrapped or trimmed. The patch has markers in place of control characters."""
    console = create_console()
    for file in (file for file in patch.files if file.hunks):
        text = Text.assemble("\n", (_format_name(file), "bold"))
        for hunk in file.hunks:
            text.append(f"\n{hunk.header}", "cyan")
            for line in hunk.lines:
                text.append(f"\n{line}", _LINE_COLOURS.get(line[0]))
        if file.is_truncated:
            text.append("\n(not shown in full)", "yellow")
        console.print(text, soft_wrap=True)


def list_next_steps(detail: ItemDetail) -> list[str]:
    name, review = shlex.quote(detail.item.key), detail.review
    if review is None:
        return [f"To approve these changes and push them: boardmate release {name} --hold {detail.item.hold_version}"]
    arguments = f"{name} {review.summary.head[:12]}"
    if review.summary.is_accepted:
        acceptance = [f"Accepted. {review.accept_effect}"]
    elif review.accept_error:
        acceptance = [f"It cannot be accepted, as {review.accept_error}."]
    else:
        acceptance = [f"If you accept: {review.accept_effect}", f"boardmate accept {arguments}"]
    return [*acceptance, f"boardmate request-changes {arguments} TEXT"]
