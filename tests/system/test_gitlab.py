"""One item's way from its offer to its merge, with a fleet process, real git over HTTP, and the fake GitLab."""

import os
import subprocess
from base64 import b64encode
from urllib.parse import urlencode

from tests.support.fakes import gitlab
from tests.support.fakes.gitlab.forge_state import get_forge
from tests.support.fakes.gitlab.repository import Commit, GitRepository
from tests.support.fakes.gitlab.state import REPO
from tests.support.fakes.server import Response
from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_finish, call_tool, write_file
from tests.system.common import list_log_events

JOB_LOG = b"section_start:1:step_script\r\x1b[0K\x1b[31mExpected two sheep\x1b[0m\nsection_end:2:step_script\r\x1b[0K"


def serve_git(request, root):
    if request.headers.get("authorization") != f"Basic {b64encode(b'oauth2:token-of-agent').decode()}":
        return Response(401)
    variables = {
        "PATH": os.environ["PATH"],
        "GIT_PROJECT_ROOT": str(root),
        "GIT_HTTP_EXPORT_ALL": "1",
        "REMOTE_USER": "agent",
        "REQUEST_METHOD": request.method,
        "PATH_INFO": request.path,
        "QUERY_STRING": urlencode(request.query),
        "CONTENT_TYPE": request.media_type,
        "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
    }
    output = subprocess.check_output(["git", "http-backend"], input=request.body, env=variables)
    headers, _, body = output.partition(b"\r\n\r\n")
    return Response(200, body, dict(line.split(": ", 1) for line in headers.decode().splitlines()))


def test_an_item_goes_from_ready_label_to_merge(fleets, agent, tmp_path):
    server, repository = gitlab.create_server(), GitRepository(tmp_path / f"{REPO}.git")
    service, instance, project = server.fake, server.fake.instance, server.fake.instance.project
    server.fake = lambda request: serve_git(request, tmp_path) if ".git/" in request.path else service(request)
    subprocess.run(["git", "init", "--quiet", "--bare", "--initial-branch=main", repository.path], check=True)
    repository.set_tip("main", repository.write_commit(Commit((), {"README.md": "Sheep\n"})))
    forge = get_forge(project)
    forge.repository, project.settings["only_allow_merge_if_all_discussions_are_resolved"] = repository, True
    issue = project.create_issue("reviewer", "Count the sheep", labels=["agent/ready"])
    rounds = [
        [write_file("sheep.txt", f"{number}\n"), call_finish(f"Round {number}.\n\n/merge")] for number in (1, 2, 3)
    ]
    agent.set_plan(issue.iid, *rounds)

    def wait_for_review(number):
        def is_in_review():
            texts = (
                text
                for each in project.merge_requests.values()
                for text in (each.description, *(note.body for note in each.notes))
            )
            return any(f"Round {number}." in text for text in texts) and "agent/review" in issue.label_names

        wait_until(is_in_review)
        return agent.list_prompts(issue.iid)[number - 1]["text"]

    with server:
        instance.site = server.url
        tracker = {"kind": "gitlab", "endpoint": server.url, "api_key": "token-of-agent", "repo": REPO}
        tracker |= {"reviewer": "reviewer", "poll_interval": "1s"}
        repo = {"url": f"{project.web_url}.git", "forge": "main", "ci_interval": "1s", "merge": "approved"}
        fleet = fleets(tracker, agent.build_executor_table(), repos={"app": repo}).start()
        wait_for_review(1)
        (merge_request,) = forge.merge_requests.values()
        wait_until(lambda: merge_request.reviewers == {"reviewer": "unreviewed"})

        with server.lock:
            merge_request.approve("reviewer")
            forge.start_pipeline(merge_request.head, merge_request.branch).set_job("unit", "failed", log=JOB_LOG)
        assert "\nExpected two sheep\n" in wait_for_review(2)
        wait_until(lambda: not merge_request.approvals)  # the new review request revokes the outdated approval

        with server.lock:
            thread = merge_request.start_thread(
                "reviewer", "One is hidden.", merge_request.build_position("sheep.txt", 1)
            )
            rounds[2].insert(1, call_tool("reply_to_thread", thread=thread, body="/close enough?", resolve=True))
            agent.set_plan(issue.iid, *rounds)
        prompt_text = wait_for_review(3)
        assert all(part in prompt_text for part in ("One is hidden.", thread, "@@ -0,0 +1 @@\n+2"))

        with server.lock:
            merge_request.approve("reviewer")
            forge.start_pipeline(merge_request.head, merge_request.branch, unit="success")
        wait_until(lambda: issue.state == "closed" and not issue.labels)
        fleet.stop()

    assert merge_request.issuable.state == "merged" and len(merge_request.discussions[thread]) == 2
    assert repository.read_commit(repository.get_tip("main")).files["sheep.txt"] == "3\n"
    assert repository.read_commit(merge_request.head).author == "agent@example.org"
    assert (len(agent.list_prompts()), instance.quick_actions, server.violations) == (3, [], [])
    assert list_log_events(fleet, "error") == list_log_events(fleet, "warning") == []
