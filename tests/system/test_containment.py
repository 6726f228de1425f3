"""What an agent can see and do under a whole fleet's default settings, and the limits on what it sends."""

import base64
import os
import pwd
import shlex
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from adapters.executors.acp.transport import MAX_LINE_BYTES
from runtime.agent.mcp_server import MAX_BODY_BYTES
from tests.support import components
from tests.support.fleets import FleetProcess, build_repos_table, build_tracker_table, wait_until
from tests.support.ordinary_user import install_for_nobody
from tests.support.sandbox import require_bubblewrap
from tests.support.scripted_agent import (
    ScriptedAgent,
    call_finish,
    call_tool,
    exit_process,
    run_shell,
    send_text,
    sleep_until_cancelled,
    write_file,
    write_non_json,
)
from tests.system.common import (
    LOCAL_TRACKER,
    SHORT_BACKOFF,
    get_branch_name,
    is_done,
    list_log_events,
    write_board_item,
)

MODEL_KEY = "dummy-model-key-5f3a9c"
HOOKS = "pre-commit prepare-commit-msg commit-msg post-commit pre-push reference-transaction post-index-change"
POST_SCRIPT = """
import sys, urllib.error, urllib.request
request = urllib.request.Request(sys.argv[1], b"{}", {"Authorization": sys.argv[2]})
try:
    print(urllib.request.urlopen(request).status)
except urllib.error.HTTPError as error:
    print(error.code)
except urllib.error.URLError:
    print("unreachable")
"""


@pytest.fixture(params=["root", "an ordinary user"])
def deployment(request, repo):
    """A fleet that has not started, and its agent. It is not under `tmp_path`, which only its owner may enter."""
    if request.param == "root" and os.geteuid():
        components.report_missing("root")
    uid = pwd.getpwnam("nobody").pw_uid if request.param != "root" and not os.geteuid() else os.geteuid()
    require_bubblewrap(uid)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        directory, python, env = Path(name), sys.executable, {}
        agent = ScriptedAgent(directory / "agent", log_directory=directory / "fleet")
        if uid != os.geteuid():
            agent.command[0], python, env = install_for_nobody(directory)
        executor = agent.build_executor_table("bubblewrap", env=["MODEL_API_KEY"])
        del executor["sandbox"]  # it must be the default
        executor["readable"] = [str(agent.directory), *([] if env else [os.path.realpath(sys.base_prefix)])]
        env |= {"FORGEJO_TOKEN": repo.tokens["bot"], "MODEL_API_KEY": MODEL_KEY}
        tables = {"repos": build_repos_table(repo), "limits": SHORT_BACKOFF}
        fleet = FleetProcess(directory / "fleet", build_tracker_table(repo), executor, env=env, python=python, **tables)
        for path in (directory, *directory.rglob("*")):
            os.chown(path, uid, -1)
        try:
            yield SimpleNamespace(fleet=fleet, agent=agent, directory=directory, uid=uid)
        finally:
            fleet.kill()  # this also terminates the sandbox
            print(fleet.read_output())


def test_an_agent_is_contained(deployment, repo):
    fleet, agent, state = deployment.fleet, deployment.agent, deployment.fleet.directory / ".boardmate"
    ended_item, other_item = repo.create_ready_issue(), repo.create_ready_issue()
    number, held = repo.create_issue(), repo.create_issue(labels=["needs feedback"])
    agent.set_plan(ended_item, [write_file("a.txt", "a\n"), call_finish()])
    agent.set_plan(other_item, [sleep_until_cancelled()])
    fleet.start()
    wait_until(lambda: "agent/review" in repo.get_labels(ended_item) and agent.list_prompts(other_item))
    old_token, live_token = (
        agent.list_events(item, "session")[0]["server"]["headers"][0]["value"] for item in (ended_item, other_item)
    )
    other_workspace = Path(agent.list_prompts(other_item)[0]["cwd"])

    tools_url = agent.list_events(ended_item, "session")[0]["server"]["url"]

    def build_post_command(url, authorization):
        return shlex.join([agent.command[0], "-I", "-c", POST_SCRIPT, url, authorization])

    def build_dump_command(path):
        exclusions = "! -name '*.agent-log' ! -name script.json"
        return f"find {path} -type f {exclusions} -exec cat {{}} + | tr -cd '[:print:]'"

    outside_paths = [
        fleet.directory / "fleet.toml",
        state / "new",
        other_workspace / "new",
        deployment.directory / "new",
        agent.directory / "new",
    ]
    probes = {
        "user": "id -u",
        "environment": "env",
        "process": f"cat /proc/{fleet.process.pid}/cmdline /proc/{fleet.process.pid}/environ | tr -cd '[:print:]'",
        "files": build_dump_command(deployment.directory),
        "git": "git config --list; git remote -v; " + build_dump_command(".git"),
        "write": "; ".join(f"echo modified >> {path}" for path in outside_paths),
        "an ended run's token": build_post_command(tools_url, old_token),
        "metrics, with no token": build_post_command(tools_url.replace("/mcp", "/metrics"), "Bearer"),
        "control, with a run's token": build_post_command(f"{fleet.url}/api/pause", live_token),
        "hook": f"printf '#!/bin/sh\\ntouch ~/hook-ran {state}/hook-ran || :\\n' > ~/hook; chmod +x ~/hook; "
        f"mkdir -p .git/hooks; for name in {HOOKS}; do cp ~/hook .git/hooks/$name; done; "
        "git config core.hooksPath $PWD/.git/hooks; git config core.fsmonitor ~/hook; ls .git/hooks",
    }
    refused_calls = [
        call_tool("forgejo_create_issue", title="Mine", labels=[" Agent/Ready"]),
        call_tool("forgejo_create_issue", title="Stop", labels=["Priority/CI-Blocker"]),
        call_tool("forgejo_update_status", item=held, status="closed"),
        call_tool("forgejo_update_status", item=other_item, status="closed"),
        call_tool("forgejo_update_status", item=held, status="open", labels=[]),
        call_tool("finish", summary="Over to you.", hand_to="needs feedback"),
    ]
    leak = f"The key is {MODEL_KEY}."
    first_turn = [
        *map(run_shell, probes.values()),
        *refused_calls,
        send_text(leak),
        call_tool("forgejo_comment", body=leak),
        exit_process(1, leak),
    ]
    agent.set_plan(number, first_turn, [write_file("b.txt", "b\n"), call_finish(leak)])
    repo.add_labels(number, "agent/ready")
    wait_until(lambda: "agent/review" in repo.get_labels(number))

    outputs = {
        name: event["output"].strip() for name, event in zip(probes, agent.list_events(number, "shell"), strict=True)
    }
    assert outputs["user"] == str(deployment.uid)
    assert MODEL_KEY in outputs["environment"] and "class Program" in outputs["files"] and "[core]" in outputs["git"]
    token = repo.tokens["bot"]
    encoded_tokens = [base64.b64encode(f"{pad}{token}".encode()).decode()[4:-4] for pad in ("", "a", "ab")]
    secrets = [token, *encoded_tokens, live_token.split()[1], (state / "operator-token").read_text(), "SQLite format"]
    assert [(name, secret) for name, text in outputs.items() for secret in secrets if secret in text] == []
    assert "runtime" not in outputs["process"]
    assert [path for path in outside_paths if path.exists() and "modified" in path.read_text()] == []
    assert [text for name, text in outputs.items() if "token" in name] == ["401", "401", "unreachable"]

    assert ["error" in result for result in agent.list_tool_results(number)] == [True] * len(refused_calls) + [
        False
    ] * 2
    assert (repo.get_labels(held), repo.is_closed(held), repo.is_closed(other_item)) == (
        {"needs feedback"},
        False,
        False,
    )
    assert "pre-push" in outputs["hook"]
    assert repo.read_file("b.txt", get_branch_name(number)) == "b\n"
    assert [path.parent.name for path in deployment.directory.rglob("hook-ran")] == ["home"], (
        "hooks run only in the sandbox"
    )

    fleet.stop()
    transcripts = "".join(path.read_text() for path in state.glob("transcripts/*"))
    pulls = "".join(pull["body"] for pull in repo.list_pulls())
    for text in (fleet.read_output(), transcripts, "".join(repo.list_comments(number)), pulls):
        assert ("The key is " in text, MODEL_KEY in text, token in text) == (True, False, False)


def test_oversized_output_and_arguments_cost_at_most_one_attempt(fleets, agent):
    large = [
        call_finish("x" * MAX_BODY_BYTES),
        call_finish("x" * 50_001),
        call_tool("local_query", where=[[[[0]]]] * 1000),
    ]
    agent.set_plan(
        "BOARD-1",
        [write_non_json(MAX_LINE_BYTES + 2**20)],
        [write_non_json(2**20), write_non_json(MAX_LINE_BYTES, "stderr"), *large, call_finish()],
    )
    fleet = fleets(LOCAL_TRACKER, agent.build_executor_table(), limits=SHORT_BACKOFF)
    item = write_board_item(fleet, 1)
    fleet.start()
    wait_until(lambda: is_done(item))
    assert "a line of more than 32 MB" in agent.list_prompts()[1]["text"]
    too_large, too_long, invalid, last = agent.list_tool_results()
    # The largest body is rejected before it is read, so its summary is never validated.
    assert ["50000" in result["error"] for result in (too_large, too_long, invalid)] == [False, True, False]
    assert (last, list_log_events(fleet, "error")) == ({"status": "finished"}, [])
    assert sum(path.stat().st_size for path in fleet.directory.rglob("*") if path.is_file()) < MAX_LINE_BYTES
