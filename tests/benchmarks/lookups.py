"""Each dashboard query, the metrics and each tool, on a board with a run in progress."""

from tests.benchmarks.fixtures import Scratch, measure_seconds
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.turns import Turn, wait_for_turn

ITEM = "BOARD-1"
QUERY_PATHS = (
    "/metrics",
    "/api/overview",
    "/api/items",
    "/api/items?search=4242",
    f"/api/item?item={ITEM}",
    "/api/runs",
    "/api/transcript?run={run}",
    "/api/tracking?prefix=IMP",
    "/api/announcements",
    "/api/change",
)
FINAL_TOOL_CALLS = {
    "ask": {"question": "Which currency?"},
    "request_feedback": {"reason": "It changes the schema."},
    "give_up": {"reason": "The page is gone."},
    "finish": {"summary": "Done."},
}


def benchmark_lookups(scale):
    size = 5000 * scale
    with Scratch("wait") as scratch:
        scratch.write_items(len(FINAL_TOOL_CALLS))
        scratch.write_items(size, first=10, labels=["area/web"])
        fleet = MeteredFleet(scratch, limits={"retry_backoff": "1h"}).launch_process().wait_until_ready()
        turns = {event.item: Turn(event) for event in scratch.wait_for_events("prompt", len(FINAL_TOOL_CALLS))}
        http = scratch.enter_context(fleet.open_api())
        run = http.get("runs").json()[0]["id"]

        def call_tool(name, turn=turns[ITEM], /, **arguments):
            seconds, result = measure_seconds(lambda: turn.call_tool(name, **arguments))
            costs.append(fleet.measure_cost(f"Tool `{name}`", size, seconds=seconds))
            return result

        fleet.reset_cost()
        for path in QUERY_PATHS:
            for _ in range(5):
                http.get(fleet.url + path.format(run=run)).raise_for_status()
            yield fleet.measure_cost(f"`{path.partition('=')[0]}`", size, repeat_count=5)
        costs = []
        call_tool("announcements")  # the first call of any tool builds the SDK's validators
        costs.clear()
        _call_other_tools(call_tool)
        for (name, arguments), turn in zip(FINAL_TOOL_CALLS.items(), turns.values(), strict=True):
            call_tool(name, turn, **arguments)
        http.post("answer", json={"item": next(iter(turns)), "text": "Euro."}).raise_for_status()
        answered = wait_for_turn(scratch, len(FINAL_TOOL_CALLS) + 1)
        fleet.reset_cost()
        call_tool("remember", answered, answer="Totals are in euro.")
        yield from costs


def _call_other_tools(call_tool):
    call_tool("decide", choice="Round half up.", reversible=True, confident=True)
    call_tool("recall", query="rounding of totals")
    call_tool("link", relation="blocks", other="BOARD-10")
    call_tool("announce", message="Totals are being reworked.")
    call_tool("close_announcement", item=call_tool("announcements")["announcements"][0]["item"])
    call_tool("status_note", note="Halfway.")
    call_tool("read_status")
    call_tool("local_read_issue")
    call_tool("local_query", where={"field": "title", "op": "contains", "value": "42"}, order_by="-updated_at")
    call_tool("local_update_comment", id=call_tool("local_comment", body="Found it.")["id"], body="Found the cause.")
    call_tool("local_list_comments")
    call_tool("local_update_status", item="BOARD-11", status="started")
    call_tool("local_create_issue", title="Round the tax too")
