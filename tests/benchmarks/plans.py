"""A plan on a local board, from its proposal to the end of its last step."""

import random

from tests.benchmarks.fixtures import Scratch, measure_baseline
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.pages import measure_pages
from tests.benchmarks.turns import wait_for_turn

ITEM = "BOARD-1"


def _build_steps(count):
    """Each step depends on up to three earlier ones."""
    rng = random.Random(count)
    return [
        {
            "id": f"step-{index}",
            "title": f"Move table {index} to the new schema",
            "body": f"Copy the rows of `table_{index}`, then compare {rng.randrange(1000)} totals with the old ones.",
            "blocked_by": [f"step-{other}" for other in rng.sample(range(index), min(index, rng.randrange(4)))],
        }
        for index in range(count)
    ]


def benchmark_plans(scale):
    size = 5 * scale
    with Scratch("wait") as scratch:
        scratch.write_items(1)
        fleet = MeteredFleet(scratch, limits={"item_created_items": size}).launch_process().wait_until_ready()
        parent = wait_for_turn(scratch, 1)
        parent.call_tool("announcements")  # the first call of any tool builds the SDK's validators
        arguments = {"summary": "One table at a time.", "steps": _build_steps(size)}
        yield fleet.measure_call(
            "Tool `propose_plan`, with steps", size, lambda: parent.end_with_tool("propose_plan", **arguments)
        )
        scratch.wait_for_text([1], "agent/needs-input")
        yield from measure_pages(fleet, size, [("item with that plan", f"item?key=main/{ITEM}", "h1 .id")])

        def approve_plan():
            with fleet.open_api() as http:
                http.post("answer", json={"item": ITEM, "text": "1"}).raise_for_status()
            wait_for_turn(scratch, 2)

        def finish_steps():
            for number in range(2, size + 2):
                wait_for_turn(scratch, number).end_with_tool("finish", summary="Moved.")
            scratch.wait_for_text([1], "status: Done")

        yield fleet.measure_call("Its approval to the first step's prompt", size, approve_plan)
        yield fleet.measure_command(f"why {ITEM}", size, "`boardmate why` on the plan")
        yield fleet.measure_call("All of its steps", size, finish_steps, floor=measure_baseline(size, 1))
