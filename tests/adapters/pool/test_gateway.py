"""A runner's gateway, with the budgets and the refused hosts on the coordinator."""

import json

from tests.support import components
from tests.support.fleets import wait_until
from tests.support.gateway import MockServer, send_model_reply
from tests.support.sandbox import require_bubblewrap

KEY = "dummy-0123456789-not-a-real-key"
BODY = json.dumps({"model": "claude-sonnet-4-5", "stream": True, "max_tokens": 10, "messages": []})
CALL_MODEL = f"curl -sf -d '{BODY}' $ANTHROPIC_BASE_URL/v1/messages"


def test_a_budget_limits_a_runner_across_a_coordinator_restart(temporal, pooled_fleets, runners, repo):
    require_bubblewrap()
    components.find_program("curl")
    script = (
        f"{CALL_MODEL}; touch called; until test -e restarted; do sleep 0.05; done; "
        f"curl -s https://unlisted.example/; while {CALL_MODEL}; do :; done"
    )
    with MockServer(send_model_reply) as model:
        executor = {"kind": "command", "command": ["sh", "-c", script], "env": ["ANTHROPIC_API_KEY"]}
        fleet = pooled_fleets(
            temporal, executor | {"set_env": {"ANTHROPIC_BASE_URL": model.url}}, limits={"item_usd": 1}
        )
        runner = runners(fleet, "a", env={"ANTHROPIC_API_KEY": KEY}).start(wait=False)
        number = repo.create_ready_issue()
        fleet.start()
        marker = wait_until(lambda: next(runner.directory.rglob("called"), None))
        fleet.stop()
        marker.with_name("restarted").touch()
        fleet.start()
        wait_until(lambda: "needs feedback" in repo.get_labels(number))
    assert [request.headers["x-api-key"] for request in model.requests] == [KEY] * 4
    assert "unlisted.example:443" in fleet.run_command("why", str(number)).stdout
    assert wait_until(lambda: repo.list_comments(number, r"$1.26"))
