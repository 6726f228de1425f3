"""The text of the daily digest, from the report of its period."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from runtime.control.fleet import Fleet
from runtime.control.report import fetch_report
from runtime.control.report_requests import GetReport
from runtime.control.report_views import Figures, ResultRow
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.results import ItemOutcome
from runtime.domain.text.formatting import format_count, truncate_to_line
from runtime.domain.text.periods import describe_missing_results, format_local_time, parse_time_zone

MAX_LISTED_ITEMS = 3
"""For each outcome. With the sizes below, the text stays within the 3,000 characters of a nudge."""
MAX_NAME_BYTES = 110
MAX_URL_LENGTH = 200
_HEADINGS: dict[ItemOutcome, str] = {
    "waiting": "Waiting on people",
    "merged": "Merged",
    "completed": "Completed",
    "abandoned": "Abandoned",
}


async def build_digest(fleet: Fleet, since: float, until: float, time_zone: str) -> Nudge | None:
    """Return the digest of the period, or None if no work ran or ended in it. The report masks its secrets."""
    await fleet.store.flush()
    request = GetReport(since=f"@{since:.6f}", until=f"@{until:.6f}", time_zone=time_zone, interval="week", sort="cost")
    report = await fetch_report(fleet, request)
    totals = report.totals
    if not (totals.merged or totals.completed or totals.abandoned or totals.run_count or totals.usd):
        return None
    zone = parse_time_zone(time_zone)
    summary = [f"Since {format_local_time(since, zone)} ({report.time_zone}).", *_describe_figures(totals)]
    if report.incomplete_before:
        summary.append(describe_missing_results(report.incomplete_before, zone))
    if report.item_count > 1 and report.items[0].usd:
        summary.append(f"Costliest: {_format_item(report.items[0])}")
    sections, counts = ["\n".join(summary)], {outcome: getattr(totals, outcome) for outcome in _HEADINGS}
    for outcome, count in counts.items():
        items = (await fetch_report(fleet, replace(request, outcome=outcome))).items if count else []
        # The report also lists replies, scheduled runs, and items that ended earlier and were charged since.
        if rows := [row for row in items if row.kind == "work" and (row.ended_at or until) >= since]:
            sections.append("\n".join(_format_section(outcome, rows[:MAX_LISTED_ITEMS], count)))
    counts["working"] = totals.working
    headline = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count)
    title = f"Boardmate digest: {headline or format_count(totals.run_count, 'run')}"
    return Nudge(key=f"digest {until:.0f}", title=title, body="\n\n".join(sections))


def _describe_figures(totals: Figures) -> Iterator[str]:
    spend = f"Spend: {_format_cost(totals.usd, totals.unpriced_run_count)} in {format_count(totals.run_count, 'run')}"
    if totals.usd_per_merge is not None:
        spend += f", {_format_cost(totals.usd_per_merge, totals.unpriced_run_count)} per merged pull request"
    yield f"{spend}."
    if totals.merge_rate is not None:
        yield f"Merge rate: {totals.merge_rate:.0%}."


def _format_section(outcome: ItemOutcome, rows: Sequence[ResultRow], count: int) -> Iterator[str]:
    yield f"{_HEADINGS[outcome]}:"
    for row in rows:
        yield f"- {_format_item(row)}"
        url = row.pull_url or row.url
        if outcome == "waiting" and url and len(url) <= MAX_URL_LENGTH:
            yield f"  {url}"
    if count > len(rows):
        yield f"- and {count - len(rows):,} more"


def _format_item(row: ResultRow) -> str:
    name = truncate_to_line(f"{row.item} {row.title}", MAX_NAME_BYTES)
    return f"{name}: {'cost unknown' if row.usd is None else _format_cost(row.usd, row.unpriced_run_count)}"


def _format_cost(usd: float | None, unpriced_run_count: int) -> str:
    return "unknown" if usd is None else f"{'at least ' if unpriced_run_count else ''}${usd:,.2f}"
