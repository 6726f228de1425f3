import json
import shlex
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import msgspec
import pytest

from runtime.cli.setup.live_checks import wrap_with_retries
from runtime.domain.errors import RateLimited
from runtime.domain.ports.tracker import Feed, Recovery, Writer
from runtime.testing import conformance
from runtime.testing.clock import run_on_virtual_clock
from tests.support.fleets import FleetProcess, build_repos_table, build_tracker_table, wait_until
from tests.support.scripted_agent import ScriptedAgent, call_finish, wait_for_file, write_file


@pytest.fixture
def agent(tmp_path):
    return ScriptedAgent(tmp_path / "agent")


def run_doctor(machine, *arguments, **tables):
    """Return the findings by subject."""
    if tables:
        (machine.directory / "fleet.toml").write_bytes(msgspec.toml.encode({"server": {"port": 0}} | tables))
    result = machine.run_cli("doctor", "--json", *arguments)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1), result.stderr
    assert all(finding["fix"] for finding in report["findings"] if finding["status"] == "failed")
    return {finding["subject"]: finding for finding in report["findings"]}


def select_subjects(status, findings):
    return {subject for subject, finding in findings.items() if finding["status"] == status}


def test_init_doctor_and_run_produce_a_pull_request(machine, repo, agent):
    """`doctor` changes nothing at first, and later runs beside a fleet without harming its agent."""
    machine.install_program("opencode", f"exec {shlex.join(agent.command)}")
    machine.env |= {"FORGEJO_TOKEN": repo.gitea.tokens["bot"], "ANTHROPIC_API_KEY": "dummy"}
    machine.run_cli(
        "init", f"{repo.gitea.url}/{repo.name}", "--reviewer", "reviewer", "--no-sandbox"
    ).check_returncode()
    with open("fleet.toml", "a") as file:
        file.write("[server]\nport = 0\n")
    labels = repo.call_api("GET", "labels")
    findings = run_doctor(machine)
    assert select_subjects("ok", findings) >= {
        "tracker main",
        "labels main",
        "trust main",
        "repo app",
        "push app",
        "agent opencode",
    }
    assert select_subjects("ok", findings) >= {"metering opencode"} and not select_subjects("failed", findings)
    assert select_subjects("warning", findings) == {"sandbox opencode", "network opencode"}
    assert (findings["items main"]["status"], "no open item" in findings["items main"]["detail"]) == ("skipped", True)
    assert (len(agent.list_events(event="session")), agent.list_prompts()) == (1, [])
    assert (repo.call_api("GET", "labels"), [path.name for path in machine.directory.iterdir()]) == (
        labels,
        ["fleet.toml"],
    )

    agent.set_plan("*", [wait_for_file(machine.home / "go"), write_file("a.txt", "hi"), call_finish()])
    fleet = FleetProcess(machine.home / "unused", {}, {})
    fleet.directory, fleet.env = machine.directory, machine.env
    try:
        fleet.start()
        repo.create_ready_issue()
        wait_until(agent.list_prompts)
        findings = run_doctor(machine)
        assert "A fleet is running" in findings["state folder"]["detail"]
        assert findings["items main"]["status"] == "ok"
        (machine.home / "go").touch()
        wait_until(repo.list_pulls)
        assert len(agent.list_prompts()) == 1
        fleet.stop()
    finally:
        fleet.kill()


def test_a_token_that_cannot_push_fails_although_its_account_can(machine, fleets, repo, agent):
    token = repo.gitea.create_token("teammate", ["read:user", "write:issue", "read:repository", "read:organization"])
    findings = run_doctor(
        machine,
        trackers={"main": build_tracker_table(repo)},
        repos=build_repos_table(repo),
        executors={"shell": {"kind": "command", "command": ["/bin/sh"], "sandbox": "none"}},
        agents={"DEV": {}, "OPS": {"api_key": token}},
    )
    assert (findings["push app"]["status"], findings["push app as OPS"]["status"]) == ("ok", "failed")
    assert "agents.OPS.api_key" in findings["push app as OPS"]["fix"]
    number, agents = repo.create_ready_issue(), {"OPS": {"api_key": token}}
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table(), agents, repos=build_repos_table(repo))
    refused = fleet.run_command("--fleet", "fleet.toml", "--once")
    assert refused.returncode == 2 and "agents.OPS.api_key" in refused.stderr and "require_push" in refused.stderr
    assert token not in refused.stderr and not repo.list_comments(number)
    assert (repo.list_branches(), repo.list_pulls("all")) == ({"main"}, [])


def test_one_run_reports_every_failure(machine, repo, agent):
    (machine.directory / "bad.md").write_text("{{ itme }}")
    weak = repo.gitea.create_token("bot", ["read:user", "read:issue", "read:repository", "read:organization"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        findings = run_doctor(
            machine,
            server={"port": taken.getsockname()[1]},
            trackers={
                "main": build_tracker_table(repo, create_labels=False, reviewer=""),
                "weak": build_tracker_table(repo, api_key=weak),
            },
            repos=build_repos_table(repo, base="trunk"),
            executors={
                "boxed": agent.build_executor_table("bubblewrap"),
                "absent": {"kind": "acp", "command": ["no-such-agent"], "sandbox": "none", "env": ["MODEL_KEY"]},
                "tiers": agent.build_executor_table(models=["small", "huge"]),
            },
            agents={
                "A": {"tracker": "main", "executor": "boxed", "prompt": "bad.md"},
                "B": {"tracker": "main", "executor": "absent", "api_key": "not-a-real-token"},
                "C": {"tracker": "main", "executor": "tiers"},
            },
            nudge={"urls": ["json://127.0.0.1/unused", "pigeon://roof"]},
        )
    causes = {
        "server": "cannot listen",
        "token B": "agents.B.api_key is not accepted",
        "labels main": "agent/ready",
        "tracker weak": "lacks the scope write:issue",
        "repo app": "trunk",
        "sandbox boxed": "bwrap is not on PATH",
        "agent absent": "not an installed program",
        "agent tiers": "huge",
        "prompt A": "itme",
        "nudge 2": "address 2",
    }
    assert select_subjects("failed", findings) == causes.keys()
    for subject, cause in causes.items():
        assert cause in findings[subject]["detail"]
    assert findings["sandbox boxed"]["fix"].startswith("Install bubblewrap")
    assert "MODEL_KEY" in findings["keys absent"]["detail"]
    assert weak not in json.dumps(findings)


def test_without_a_token_the_rest_is_still_checked(machine, agent):
    tracker = {"kind": "forgejo", "endpoint": "http://127.0.0.1:1", "repo": "a/b", "api_key": "$MY_TOKEN"}
    findings = run_doctor(
        machine, trackers={"main": tracker}, executors={"one": agent.build_executor_table()}, agents={"A": {}}
    )
    assert "MY_TOKEN" in findings["fleet file"]["fix"]
    assert (findings["tracker main"]["status"], findings["agent one"]["status"]) == ("skipped", "ok")


def test_an_unreadable_item_or_an_unreachable_tracker_fails(machine, agent):
    (machine.directory / "board").mkdir()
    (machine.directory / "board/BOARD-1.md").write_text("---\nlabels: [unclosed\n---\n# Title\n")
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        offline = {"kind": "forgejo", "endpoint": endpoint, "repo": "a/b", "api_key": "dummy-token"}
        trackers = {"main": {"kind": "local"}, "offline": offline}
        findings = run_doctor(
            machine,
            trackers=trackers,
            executors={"one": agent.build_executor_table()},
            agents={"A": {"tracker": "main"}},
        )
    assert select_subjects("failed", findings) == {"items main", "tracker offline"}
    assert "BOARD-1.md" in findings["items main"]["detail"]


def test_with_no_fleet_file_it_points_to_init(machine):
    result = machine.run_cli("doctor")
    assert (result.returncode, "Fix: Write one with `boardmate init`." in result.stdout) == (1, True)


def test_a_test_nudge_is_sent_when_asked_for(machine, agent):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.path == "/good" else 403)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"json://127.0.0.1:{server.server_port}/{path}" for path in ("good", "bad")]
        tables = {
            "trackers": {"main": {"kind": "local"}},
            "executors": {"one": agent.build_executor_table()},
            "agents": {"A": {}},
        }
        findings = run_doctor(machine, "--nudge", nudge={"urls": urls}, **tables)
        server.shutdown()
    assert (select_subjects("failed", findings), len(received)) == ({"nudge 2"}, 2)


def test_live_lists_its_writes_and_requires_confirmation(machine):
    machine.invoke_cli("init", "--agent", "claude")
    refused = machine.run_cli("doctor", "--live")
    assert (refused.returncode, "about 30 items" in refused.stderr, "--yes" in refused.stderr) == (1, True, True)
    assert not (machine.directory / "board").exists()
    findings = run_doctor(machine, "--live", "--yes")
    assert (findings.keys(), select_subjects("failed", findings)) == (conformance.CHECKS.keys(), set())
    assert 25 <= len(list((machine.directory / "board").glob("*.md"))) <= 35


def test_live_client_retries_after_a_rate_limit_and_keeps_its_protocols():
    class Limited:
        async def changes(self, cursor):
            if anyio.current_time() < self.until:
                raise RateLimited("Slow down.", 40)
            return cursor

    async def main():
        client, messages = Limited(), []
        client.until = anyio.current_time() + 60
        wrapped = wrap_with_retries(client, messages.append)
        assert [isinstance(wrapped, capability) for capability in (Feed, Writer, Recovery)] == [True, False, False]
        assert (await wrapped.changes("here"), len(messages)) == ("here", 2)

    run_on_virtual_clock(main)
