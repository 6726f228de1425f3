"""A fleet that serves many repositories of one organisation on a real Gitea."""

import json
import time
from urllib.parse import parse_qsl, urlsplit

from tests.benchmarks.fixtures import Scratch
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.turns import wait_for_turn
from tests.support.fleets import build_tracker_table
from tests.support.gitea import Repo
from tests.support.proxy import Proxy

ISSUES_PER_REPOSITORY = 2
FIRST_COPY_ID = 1_000_000


class RepositoryCopies:
    """A proxy rule that adds `count` copies of the repository `app`, and of one of its issues, to Gitea's replies."""

    def __init__(self, app, count):
        repository, issue = app.call_api("GET", "", by="bot"), app.get_issue(app.create_issue())
        self._prefix, self._repositories, self._issues = f"/repos/{app.owner}/copy-", [repository], []
        for key in range(FIRST_COPY_ID, FIRST_COPY_ID + count):
            names = {"id": key, "name": f"copy-{key}", "full_name": f"{app.owner}/copy-{key}"}
            self._repositories.append(repository | names)
            for number in range(1, ISSUES_PER_REPOSITORY + 1):
                fields = {"id": FIRST_COPY_ID + len(self._issues), "number": number}
                self._issues.append(issue | fields | {"repository": issue["repository"] | names})
        self._issues.reverse()

    def __call__(self, request):
        url = urlsplit(request.path)
        path, query = url.path.removeprefix("/api/v1"), dict(parse_qsl(url.query))
        limit = int(query.get("limit", 50))
        page = slice((int(query.get("page", 1)) - 1) * limit, int(query.get("page", 1)) * limit)
        if path == "/repos/search":
            return json.dumps({"data": self._repositories[page]}).encode()
        if path == "/repos/issues/search" and query["state"] == "open":
            return json.dumps(self._issues[page]).encode()
        return b"[]" if path.startswith(self._prefix) else None


def benchmark_organisations(scale, gitea):
    size, app = 100 * scale, Repo(gitea)
    with Proxy(gitea.port) as proxy, Scratch("wait") as scratch:
        proxy.rule = RepositoryCopies(app, size - 1)
        time.sleep(5)  # or the first sync would read the comments of every copy, whose issues have just changed
        options = {"repo": f"{app.owner}/*", "coordination_repo": app.name, "poll_interval": "500ms"}
        tracker = build_tracker_table(app, endpoint=proxy.url) | options
        fleet = MeteredFleet(scratch, tracker=tracker, repos={"all": {"forge": "main"}}).launch_process()
        scratch.wait_until(lambda: "on duty" in fleet.read_output())
        note = f"{len(proxy.requests)} requests, {proxy.count_requests('GET', '/repos/search')} of them for the listing"
        yield fleet.measure_cost("First start, repositories", size, seconds=time.time() - fleet.start_time, note=note)
        time.sleep(6)  # the feed rereads the last few seconds, which include the status issue
        fleet.measure_cost("", 0)
        proxy.requests.clear()
        time.sleep(4)
        polls = [index for index, request in enumerate(proxy.requests) if "/repos/issues/search" in request.path]
        note = f"{(polls[-1] - polls[0]) / (len(polls) - 1):.1f} requests"
        yield fleet.measure_cost("An idle poll of them", size, len(polls), note=note)
        assert "skips these repositories" not in fleet.wait_until_ready().read_output()

        def offer_item():
            app.create_ready_issue()
            wait_for_turn(scratch, 1)

        yield fleet.measure_call("New item in one of them to its prompt", size, offer_item)
        with fleet.open_api() as http:
            yield fleet.measure_call("`/api/overview`", size, lambda: http.get("overview").raise_for_status(), 3)
        yield fleet.measure_command("status", size)
