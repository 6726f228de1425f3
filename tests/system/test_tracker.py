"""A fleet and its external services: outages, accounts, webhooks and nudges."""

import hashlib
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from runtime.web.webhooks import MAX_BODY_BYTES
from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.scripted_agent import call_finish, call_tool, wait_for_file, write_file
from tests.system.common import (
    SHORT_BACKOFF,
    get_branch_name,
    list_duplicate_keys,
    list_log_events,
    list_records,
    list_summaries,
)

SECRET = "a-webhook-secret"


def test_an_outage_causes_no_lost_or_duplicate_write(fleets, repo, agent, proxy, tmp_path):
    first, discussion = repo.create_ready_issue(), repo.create_issue("Just talk")
    agent.set_plan(
        first, [write_file("a.txt", "a\n"), wait_for_file(tmp_path / "go"), call_finish("Done in the dark.")]
    )
    agent.set_plan(discussion, [call_finish("Still here.")])
    repos = build_repos_table(repo, url=f"{proxy.url}/{repo.name}.git")
    fleet = fleets(
        build_tracker_table(repo, endpoint=proxy.url), agent.build_executor_table(), repos=repos, limits=SHORT_BACKOFF
    ).start()
    wait_until(lambda: agent.list_prompts(first))

    proxy.down = True
    wait_until(lambda: "cannot be read" in fleet.read_output())
    second = repo.create_ready_issue()
    repo.add_comment(discussion, "/imp are you there?")
    (tmp_path / "go").touch()
    wait_until(lambda: agent.list_events(first, "exit"))
    assert fleet.fetch_path("/healthz").status_code == 200
    proxy.down = False

    wait_until(
        lambda: (
            "agent/review" in repo.get_labels(first)
            and repo.is_closed(second)
            and repo.list_comments(discussion, "Still")
        )
    )
    fleet.stop()
    assert repo.read_file("a.txt", get_branch_name(first)) == "a\n"
    assert [len(agent.list_prompts(number)) for number in (first, second, discussion)] == [1, 1, 1]
    assert [len(repo.list_comments(number)) for number in (first, second, discussion)] == [1, 2, 2]
    assert {record.claim.attempts for record in list_records(repo, first) if record.claim} == {0}


@pytest.mark.parametrize("methods", ["POST", pytest.param("POST PATCH DELETE", marks=pytest.mark.soak)])
def test_each_write_is_applied_once_when_its_response_is_lost(fleets, repo, agent, proxy, methods):
    number, dropped_writes = repo.create_ready_issue(), set()

    def is_exempt(request):
        return "upload-pack" in request.path or (methods == "POST" and request.path.endswith("/labels"))

    def drop_first_response(request):
        write = (request.method, request.path, request.body)
        if request.method in methods and not is_exempt(request) and write not in dropped_writes:
            dropped_writes.add(write)
            return "drop_reply"

    ask = [call_tool("forgejo_comment", body="A remark."), call_tool("ask", question="Which colour?")]
    agent.set_plan(
        number, ask, [call_tool("forgejo_create_issue", title="A follow-up"), write_file("a.txt", "a\n"), call_finish()]
    )
    repos = build_repos_table(repo, url=f"{proxy.url}/{repo.name}.git")
    fleet = fleets(
        build_tracker_table(repo, endpoint=proxy.url), agent.build_executor_table(), repos=repos, limits=SHORT_BACKOFF
    )
    # From the first poll on. A tracker that fails during start-up is reported instead of waited for.
    proxy.rule = lambda request: drop_first_response(request) if proxy.count_requests(path="issues/comments?") else None
    fleet.start()
    wait_until(lambda: "agent/needs-input" in repo.get_labels(number))
    repo.add_comment(number, "Green.")
    wait_until(lambda: "agent/review" in repo.get_labels(number))
    fleet.stop()

    assert sum("/pulls" in path or "receive-pack" in path for _, path, _ in dropped_writes) >= 2
    assert (len(repo.list_comments(number)), list_duplicate_keys(repo, number), len(list_summaries(repo, number))) == (
        5,
        [],
        1,
    )
    assert (len(repo.list_pulls("all")), len(agent.list_prompts())) == (1, 2)
    assert [len(repo.list_issues("all", title)) for title in ("A follow-up", "Status:")] == [1, 1]
    assert {record.claim.attempts for record in list_records(repo, number) if record.claim} == {0}


def test_agents_act_under_their_own_accounts_and_use_the_organisations_labels(fleets, repo, agent):
    gitea, agents = repo.gitea, {}
    for label in ("agent/ready", "agent/review", "area/IMP", "area/DOC"):
        repo.create_label(label, org=True)
    for prefix in ("IMP", "DOC"):
        gitea.add_user(account := f"{prefix}-{repo.owner}")
        repo.call_api("PUT", f"collaborators/{account}", {"permission": "write"}, by="admin")
        agents[prefix] = {"api_key": gitea.tokens[account], "labels": [f"area/{prefix}"]}
    items = {
        "IMP": repo.create_ready_issue(labels=["area/IMP"]),
        "DOC": repo.create_issue(labels=["area/DOC"], assignees=[account]),
    }
    agent.set_plan("*", [write_file("{item}.txt", "a\n"), call_finish()])
    fleets(build_tracker_table(repo), agent.build_executor_table(), agents, repos=build_repos_table(repo)).start()

    wait_until(lambda: all("agent/review" in repo.get_labels(number) for number in items.values()))
    authors = {pull["head"]["ref"]: pull["user"]["login"] for pull in repo.list_pulls()}
    for prefix, number in items.items():
        commenters = {comment["user"]["login"] for comment in repo.call_api("GET", f"issues/{number}/comments")}
        assert {*commenters, authors[get_branch_name(number)]} == {f"{prefix}-{repo.owner}"}
    own_labels = {label["name"] for label in repo.call_api("GET", "labels?limit=50")}
    assert own_labels & {"agent/ready", "agent/review", "agent/claimed"} == {"agent/claimed"}


def test_only_a_signed_webhook_within_the_size_limit_wakes_the_poller(fleets, repo, agent, proxy):
    tracker = build_tracker_table(repo, endpoint=proxy.url, poll_interval="1h", webhook_secret=SECRET)
    fleet = fleets(tracker, agent.build_executor_table()).start()
    wait_until(lambda: "on duty" in fleet.read_output())
    url, missed = f"{fleet.url}/webhooks/main", repo.create_ready_issue()

    def post_webhook(body, secret=SECRET, chunked=False):
        headers = {"X-Gitea-Signature": hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()} if secret else {}
        content = iter([body]) if chunked else body
        return httpx.post(url, content=content, headers=headers, timeout=60, trust_env=False).status_code

    request_count, oversized_body = proxy.count_requests(), b" " * (MAX_BODY_BYTES + 1)
    assert [post_webhook(b"{}", "another-secret"), post_webhook(b"{}", "")] == [401, 401]
    assert [post_webhook(oversized_body), post_webhook(oversized_body, chunked=True)] == [413, 413]
    assert (proxy.count_requests(), repo.list_comments(missed)) == (request_count, [])

    config = {"url": url, "content_type": "json", "secret": SECRET}
    repo.call_api(
        "POST", "hooks", {"type": "gitea", "active": True, "events": ["issues"], "config": config}, by="admin"
    )
    number = repo.create_ready_issue()
    wait_until(lambda: repo.is_closed(number) and repo.is_closed(missed))
    assert [post_webhook(b"{}"), post_webhook(b"{}")] == [202, 202]
    fleet.stop()
    assert len(agent.list_prompts()) == 2


@pytest.fixture
def receiver():
    """A server that appends each JSON body to `bodies`, and responds to the first `failure_count` with HTTP 503."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(503 if len(server.bodies) <= server.failure_count else 200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.failure_count = [], 0
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_in_shared_mode_a_nudge_is_retried_across_a_restart_until_it_is_delivered(fleets, repo, agent, receiver):
    receiver.failure_count, number = 2, repo.create_ready_issue("Paint the fence")
    agent.set_plan(number, [call_tool("ask", question="Which colour?", options=["Red", "Green"])], [call_finish()])
    nudge = {"urls": [f"json://127.0.0.1:{receiver.server_port}/hook"]}
    fleet = fleets(build_tracker_table(repo, by="reviewer"), agent.build_executor_table(), nudge=nudge).start()
    wait_until(lambda: any("(try 2)" in line for line in list_log_events(fleet, "warning")))
    fleet.stop()
    fleet.start()
    wait_until(lambda: len(receiver.bodies) == 3)
    assert f"{number} - Paint the fence" in receiver.bodies[2]["title"]
    assert all(part in receiver.bodies[2]["message"] for part in ("Which colour?", repo.get_issue(number)["html_url"]))
    assert repo.get_assignees(number) == set()

    repo.add_comment(number, "2")
    wait_until(lambda: repo.is_closed(number))
    assert "Green" in agent.list_prompts(number)[1]["text"]
    assert len(receiver.bodies) == 3
