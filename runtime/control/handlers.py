"""Maps each request type to its handler."""

from collections.abc import Awaitable, Callable
from typing import Any

from runtime.control import (
    actions,
    editing,
    idempotency,
    item_detail,
    item_lists,
    items,
    markdown,
    overview,
    report,
    requests,
    review_actions,
    review_detail,
    tracking,
    versions,
)
from runtime.control.fleet import Fleet
from runtime.control.report_requests import ExportReport, GetReport

STORE_QUERIES: dict[type[requests.Request], Callable[[Fleet, Any], object]] = {
    requests.GetOverview: overview.get_overview,
    requests.GetRuns: item_detail.list_runs,
    requests.GetItem: item_detail.get_item,
    requests.GetItems: item_lists.list_items,
    requests.GetTranscript: item_detail.get_transcript,
    requests.GetTracking: tracking.get_state,
    requests.GetAnnouncements: tracking.list_announcements,
    GetReport: report.get_report,
    ExportReport: report.get_csv,
}
"""Synchronous and read-only. They need no tracker, so they also run on the state directory of a stopped fleet."""

ASYNC_HANDLERS: dict[type[requests.Request], Callable[[Fleet, Any], Awaitable[object]]] = {
    requests.GetTracking: tracking.fetch_state,
    requests.GetOverview: overview.fetch_overview,
    requests.GetItems: item_lists.fetch_items,
    requests.GetChange: overview.wait_for_change,
    GetReport: report.fetch_report,
    ExportReport: report.fetch_csv,
    requests.RenderMarkdown: markdown.render_markdown,
    requests.GetDiff: review_detail.fetch_diff,
    requests.Accept: review_actions.accept_change,
    requests.RequestChanges: review_actions.request_changes,
    requests.Answer: actions.answer_question,
    requests.Comment: actions.add_comment,
    requests.Hold: actions.hold_item,
    requests.Release: actions.release_item,
    requests.Cancel: actions.cancel_item,
    requests.Retry: actions.retry_item,
    requests.Dismiss: actions.dismiss_writes,
    requests.Offer: actions.offer_item,
    requests.Pause: actions.set_paused,
    requests.Resume: actions.set_paused,
    requests.Add: editing.add_item,
    requests.Edit: editing.edit_item,
    requests.Unblock: editing.remove_blocker,
    requests.Move: editing.move_item,
    requests.Announce: tracking.create_announcement,
    requests.CloseAnnouncement: tracking.close_announcement,
    requests.CreateStatus: tracking.create_status,
    requests.UpdateStatus: tracking.update_status,
    requests.CloseStatus: tracking.close_status,
    requests.ReviewAnnouncements: tracking.review_announcements,
}
"""The actions, and the queries that wait. An entry here overrides one in `STORE_QUERIES`."""


async def _run_action(fleet: Fleet, action: requests.Action) -> object:
    """A handler that awaits anything before it queues its writes must call `check_versions` again."""
    if isinstance(action, requests.ItemAction) and action.is_versioned:
        versions.check_versions(fleet, items.find_item(fleet, action.item)[1], action)
    return await ASYNC_HANDLERS[type(action)](fleet, action)


async def handle_request(fleet: Fleet, request: requests.Request) -> object:
    """Return the view that answers `request`. Raise `BoardmateError` with a message for the operator."""
    if isinstance(request, requests.Action):
        return await idempotency.run_once(fleet, request, lambda: _run_action(fleet, request))
    if handler := ASYNC_HANDLERS.get(type(request)):
        return await handler(fleet, request)
    return STORE_QUERIES[type(request)](fleet, request)
