"""How a running fleet treats a memory file that it refuses."""

from runtime.control import requests
from runtime.control.handlers import handle_request
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done


@virtual
async def test_refused_preferences_are_in_the_overview_and_in_no_prompt(harness):
    fleet = (await harness.start()).fleet
    fleet.memory.path.mkdir(parents=True, exist_ok=True)
    (path := fleet.memory.path / "preferences.md").write_bytes("- Time out after 5 µs.\n".encode("cp1252"))
    await harness.until(are_done(harness, harness.offer()))
    (problem,) = (await handle_request(fleet, requests.GetOverview())).needs.problems
    assert (problem.subject, problem.message.startswith(f"{path} is not used")) == ("memory", True)
    assert "Time out after" not in harness.script.turns[0].text

    path.write_text("- Time out after 5 µs.\n")
    assert (await handle_request(fleet, requests.GetOverview())).needs.problems == []
    await harness.until(are_done(harness, harness.offer()))
    assert "Time out after 5 µs." in harness.script.turns[-1].text
