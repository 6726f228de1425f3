"""The mail that a repository's watcher gets from a real Gitea for the fleet's work, counted at an SMTP sink."""

import email
import email.policy
import socket
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from aiosmtpd.controller import Controller

from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.gitea import Repo, run_gitea
from tests.support.scripted_agent import call_tool, write_file
from tests.system.common import list_log_events

TEAM = Path(__file__).parents[2] / "config" / "team"
WATCHER, NON_WATCHER = "outsider", "bystander"


class MailSink:
    def __init__(self):
        self.messages = []
        self.mentioning_numbers = []
        """The issue of each mail to `NON_WATCHER`, who gets one only when mentioned."""

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        if f"{NON_WATCHER}@example.invalid" in envelope.rcpt_tos:
            self.mentioning_numbers.append(int(message["X-Gitea-Issue-ID"]))
        if f"{WATCHER}@example.invalid" in envelope.rcpt_tos:
            self.messages.append(message)
        return "250 OK"

    def list_mails(self, *numbers):
        """Return the sender and the start of the text of each mail about the issues and pull requests `numbers`."""
        return [
            (message["X-Gitea-Sender"], " ".join(message.get_body(("plain",)).get_content().split())[:80])
            for message in self.messages
            if int(message["X-Gitea-Issue-ID"]) in numbers
        ]


@pytest.fixture
def sink():
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    controller = Controller(MailSink(), hostname="127.0.0.1", port=port)
    controller.start()
    yield controller
    controller.stop()


@pytest.fixture
def watched_repo(sink):
    mailer = {"ENABLED": True, "PROTOCOL": "smtp", "SMTP_ADDR": "127.0.0.1", "SMTP_PORT": sink.port}
    settings = {
        "mailer": mailer | {"FROM": "gitea@example.invalid"},
        "service": {"ENABLE_NOTIFY_MAIL": True},
        "queue.mail": {"TYPE": "channel", "MAX_WORKERS": 1},  # so that mails arrive in order
    }
    with run_gitea(settings=settings) as gitea:
        repo = Repo(gitea)
        repo.call_api("PUT", "subscription", by=WATCHER)
        yield repo


@pytest.mark.soak
def test_a_watcher_gets_3_mails_for_a_clean_item_and_8_for_a_team_item(fleets, watched_repo, sink, agent):
    repo, agents = watched_repo, tomllib.loads((TEAM / "fleet.toml").read_text())["agents"]
    agents = {
        name: agents[name] | {"prompt": str(TEAM / agents[name]["prompt"])} for name in ("TRIAGE", "IMP", "REVIEW")
    }
    for table in agents.values():
        table.pop("listens", None)
    repo.commit_file("PULL_REQUEST_TEMPLATE.md", "## Why the change\n")
    repo.call_api("POST", "branches", {"new_branch_name": "release/1"})
    clean = repo.create_ready_issue("A clean item", ["step/implement"], ref="refs/heads/release/1")
    team = repo.create_ready_issue("A team item", ["step/triage"])
    finding = {"path": "total.txt", "line": 1, "body": "Zero is mishandled."}
    agent.set_plan(clean, [write_file("a.txt", "one\n"), call_tool("finish", summary="Added it.", title="Add a")])
    agent.set_plan(
        team,
        [call_tool("finish", summary="Done means that quantities count.", hand_to="step/implement")],
        [write_file("total.txt", "1\n"), call_tool("finish", summary="They count.", hand_to="step/review")],
        [
            call_tool("submit_review", verdict="request_changes", body="One finding.", comments=[finding]),
            call_tool("finish", summary="Sent back.", hand_to="step/implement"),
        ],
        [write_file("total.txt", "2\n"), call_tool("finish", summary="Zero works.", hand_to="step/review")],
        [call_tool("submit_review", verdict="approve", body="It is sound."), call_tool("finish", summary="Passed.")],
    )
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table(), agents, repos=build_repos_table(repo))
    fleet.start()
    wait_until(lambda: all("agent/review" in repo.get_labels(number) for number in (clean, team)))
    pulls = {pull["title"]: pull for pull in repo.list_pulls()}
    clean_pull, team_pull = pulls["Add a"], pulls["A team item"]
    for pull in pulls.values():
        assert not pull["draft"] and [user["login"] for user in pull["requested_reviewers"]] == ["reviewer"]
        repo.merge_pull(pull["number"])
    wait_until(
        lambda: all(
            repo.is_closed(number) and not repo.get_labels(number) - {"step/implement", "step/review"}
            for number in (clean, team)
        )
    )
    fleet.stop()
    last = repo.create_issue("The last mail")
    wait_until(lambda: sink.handler.list_mails(last))

    for numbers, expected_count in (((clean, clean_pull["number"]), 3), ((team, team_pull["number"]), 8)):
        mails = sink.handler.list_mails(*numbers)
        print(*mails, "", sep="\n")
        senders = [sender for sender, _ in mails]
        assert (senders.count("bot"), senders.count("reviewer")) == (expected_count, 2)  # the latter files and merges
    assert clean_pull["base"]["ref"] == "release/1" and repo.read_file("a.txt", "release/1") == "one\n"
    assert "## Why the change" in agent.list_prompts(clean)[0]["text"]
    prompts = [prompt["text"] for prompt in agent.list_prompts(team)]
    assert len(prompts) == 5 and "quantities count" in prompts[1] and "Zero is mishandled." in prompts[3]
    assert list_log_events(fleet, "error") == list_log_events(fleet, "warning") == []


def test_a_status_issue_refers_to_no_item_and_its_heartbeat_sends_no_mail(fleets, watched_repo, sink, agent):
    repo = watched_repo
    repo.gitea.add_user(NON_WATCHER)
    item = repo.create_ready_issue()
    item_url = repo.get_issue(item)["html_url"]
    note = f"@{NON_WATCHER}: #{item}, {item_url} and [this]({item_url}) wait."
    agent.set_plan(item, [call_tool("status_note", note=note), call_tool("ask", question="Which one?")])
    fleets(build_tracker_table(repo), agent.build_executor_table(), limits={"lease": "10s"}).start()
    wait_until(lambda: repo.get_assignees(item))
    updated_at, (status,) = repo.get_issue(item)["updated_at"], repo.list_issues(title="] Status:")
    line = f"- [`#{item}`]({item_url}/): parked"
    wait_until(lambda: line in repo.get_issue(status["number"])["body"])

    def list_references():
        return [event["type"] for event in repo.call_api("GET", f"issues/{item}/timeline") if "_ref" in event["type"]]

    assert list_references() == [] and repo.get_issue(item)["updated_at"] == updated_at
    assert repo.gitea.http.get(f"{urlsplit(item_url).path}/").status_code == 200
    last = repo.create_issue("The last mail", body=f"@{NON_WATCHER}: unlike the status issue, this refers to #{item}.")
    wait_until(lambda: sink.handler.list_mails(last) and last in sink.handler.mentioning_numbers)
    assert list_references() == ["issue_ref"]
    assert len(sink.handler.list_mails(status["number"])) == 2  # its creation and the note
    assert sink.handler.mentioning_numbers == [last]
