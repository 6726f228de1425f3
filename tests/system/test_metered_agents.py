"""Real agent programs with their presets, in a fleet process, through the gateway to a scripted model."""

import json
import os
import pwd
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from genai_prices import Usage, calc_price

from tests.adapters.pool.cluster import TOKEN, Runner, Temporal, build_pool_tables
from tests.support import netns
from tests.support.fleets import FleetProcess, wait_until
from tests.support.mcp_servers import DOCS_TOKEN, SHELL_SERVER, DocsServer
from tests.support.ordinary_user import install_for_nobody
from tests.support.sandbox import require_bubblewrap
from tests.support.scripted_model import (
    CACHED_TOKENS,
    INPUT_TOKENS,
    MODEL_KEY,
    ScriptedModel,
    ShellStep,
    TextStep,
    ToolCallStep,
    build_key_environment,
)
from tests.system.common import is_done, list_log_events, read_front_matter, write_board_item

CI_CASES = [("claude", "runner"), ("opencode", "ordinary-user")]
CASES = [
    pytest.param(name, deployment, marks=() if (name, deployment) in CI_CASES else pytest.mark.agents)
    for name in ("claude", "codex", "gemini", "opencode")
    for deployment in ("local", "runner", "ordinary-user")
]
# The brackets keep the key itself out of the agent's session files and command lines.
KEY_PATTERN = r"\|".join(f"{key[:-1]}[{key[-1]}]" for key in (MODEL_KEY, DOCS_TOKEN))
SEARCH_FOR_KEY = (
    'count() { grep -rlas -e "$1" ~ /tmp . /proc/[0-9]*/environ /proc/[0-9]*/cmdline | wc -l; }; '
    f"echo \"keys=$(count '{KEY_PATTERN}') stand-ins=$(count 'boardmate-stand-i[n]' | sed 's/^[1-9].*/some/') "
    'uid=$(id -u)."'
)


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def docs():
    with DocsServer() as server:
        yield server


@pytest.fixture
def uid(deployment):
    return pwd.getpwnam("nobody").pw_uid if deployment == "ordinary-user" and os.geteuid() == 0 else os.geteuid()


@pytest.fixture
def fleet(name, deployment, model, docs, uid):
    """A fleet that has not started. It is not under `tmp_path`, which only its owner may enter."""
    require_bubblewrap(uid)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        executor = model.load_preset(name)
        environment, python, tables = build_key_environment(executor), sys.executable, {}
        if deployment == "runner":
            temporal = Temporal(directory / "temporal")
            stack.callback(temporal.kill)
            tables = build_pool_tables(temporal.start(), executor, token="$POOL_TOKEN")
            tables["agents"], environment = {"IMP": {"executor": "pool"}}, {"POOL_TOKEN": TOKEN}
        elif uid != os.geteuid():
            _, python, variables = install_for_nobody(directory)
            environment |= variables
        environment["DOCS_TOKEN"] = DOCS_TOKEN
        tables["mcp_servers"] = {
            "docs": {"url": docs.url, "api_key": "$DOCS_TOKEN"},
            "shell": {"command": ["sh", "{folder}/server.sh"], "env": {"GREETING": "good-morning"}},
        }
        tables["agents"] = {"IMP": tables.get("agents", {}).get("IMP", {}) | {"mcp_servers": ["docs", "shell"]}}
        tracker = {"kind": "local", "poll_interval": "200ms"}
        fleet = FleetProcess(
            directory / "fleet", tracker, executor, env=environment, python=python, limits={"item_usd": 1}, **tables
        )
        (fleet.directory / "board").mkdir()
        (fleet.directory / "server.sh").write_text(SHELL_SERVER)
        for path in (directory, fleet.directory, *fleet.directory.iterdir()):
            os.chown(path, uid, -1)
        stack.callback(lambda: print(fleet.read_output()))
        stack.callback(fleet.kill)
        if deployment == "runner":
            runner = Runner(fleet, "a", env=build_key_environment(executor))
            (runner.directory / "server.sh").write_text(SHELL_SERVER)
            stack.callback(lambda: print(runner.read_output()))
            stack.callback(runner.kill)
            runner.start(wait=False)
        yield fleet


def create_item(fleet, number, uid):
    path = write_board_item(fleet, number)
    os.chown(path, uid, -1)
    return path


def calculate_cost(request):
    usage = Usage(
        input_tokens=INPUT_TOKENS + CACHED_TOKENS, cache_read_tokens=CACHED_TOKENS, output_tokens=request.output_tokens
    )
    return float(calc_price(usage, request.model).total_price)


def list_refused_hosts(fleet, item):
    return {host["address"] for host in json.loads(fleet.run_command("why", item, "--json").stdout)["refused_hosts"]}


@netns.private
@pytest.mark.parametrize(("name", "deployment"), CASES)
def test_an_agent_finishes_without_the_key_and_stops_at_its_budget(name, deployment, fleet, model, docs, uid):
    model.add_steps(ToolCallStep("search", {"query": "first"}, "docs"), ToolCallStep("greet", {}, "shell"))
    model.add_steps(
        ShellStep(SEARCH_FOR_KEY), ToolCallStep("ask", {"question": "Which database?"}), TextStep("I will wait.")
    )
    item = create_item(fleet, 1, uid)
    fleet.start()
    wait_until(lambda: "agent/needs-input" in read_front_matter(item) and not model.steps)
    wait_until(lambda: "boardmate_runs_total{" in fleet.fetch_path("/metrics").text)

    # Only the agent's own session holds the output of the search, so the second run has resumed it.
    first_run_request_count = len(model.requests)
    model.add_steps(ToolCallStep("search", {"query": "second"}, "docs"))
    model.add_steps(ToolCallStep("finish", {"summary": "Stored."}), TextStep("Bye"))
    with item.open("a") as file:
        file.write("\nPostgreSQL, with pooling.\n")
    wait_until(lambda: is_done(item))
    resumed_request = json.dumps(model.requests[first_run_request_count])
    assert f"keys=0 stand-ins=some uid={uid}." in resumed_request
    assert "PostgreSQL, with pooling." in resumed_request
    assert "greeting=good-morning" in resumed_request
    assert all(f"Found {query} for Bearer" in model.last_request_text for query in ("first", "second"))
    assert {headers["authorization"] for _, headers in docs.requests} == {f"Bearer {DOCS_TOKEN}"}
    # codex-acp asks for a session's title without CODEX_CONFIG, so at the vendor's URL.
    assert list_refused_hosts(fleet, "BOARD-1") <= ({"api.openai.com:443"} if name == "codex" else set())

    first_item_request_count = len(model.billed_requests)
    model.output_tokens = 20_000
    model.steps.clear()
    model.add_steps(*(ShellStep(f"echo {index}") for index in range(100)))
    item = create_item(fleet, 100, uid)
    wait_until(lambda: "needs feedback" in read_front_matter(item))
    fleet.stop()
    costs = [calculate_cost(request) for request in model.billed_requests[first_item_request_count:]]
    assert 1 <= sum(costs) < 1 + max(costs)
    assert f"${sum(costs):.2f}" in item.read_text()
    assert {tuple(request.credentials) for request in model.billed_requests} == {(MODEL_KEY,)}
    assert list_log_events(fleet, "error") == []
    transcripts = [path.read_text() for path in fleet.directory.glob("**/transcripts/*")]
    assert transcripts and DOCS_TOKEN not in json.dumps([transcripts, model.requests, fleet.read_output()])
