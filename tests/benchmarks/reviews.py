"""A large pull request with many inline threads on a real Gitea, and long logs of checks on the fake GitHub."""

import random
import subprocess
import time
from base64 import b64encode
from itertools import batched

import anyio
import httpx

from runtime.testing.scripted import Script
from tests.adapters.scenarios.runner import start_fleet
from tests.benchmarks.fixtures import Scratch, generate_source, measure_seconds
from tests.benchmarks.meter import Cost, MeteredFleet
from tests.benchmarks.pages import measure_pages
from tests.benchmarks.probe import sample_stalls
from tests.benchmarks.remote import suppress_logs
from tests.benchmarks.turns import wait_for_turn
from tests.protocol.agent_scripts import edit_file
from tests.support.fakes import github
from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.gitea import Repo
from tests.support.proxy import Proxy

THREADS_PER_REVIEW = 5
REPLY_COUNT = 5
IDLE_SECONDS = 4


def _create_pull(repo, paths):
    rng = random.Random(len(paths))
    files = [
        {"operation": "create", "path": path, "content": b64encode(generate_source(rng, 100).encode()).decode()}
        for path in paths
    ]
    repo.call_api("POST", "contents", {"branch": "main", "new_branch": "topic", "files": files}, by="teammate")
    return repo.open_pull("topic", "Rework the invoices", by="teammate")


def _read_pull_directly(repo, number, directory):
    """What any program needs before it can work on the pull request: its code, its diff and its threads."""
    subprocess.run(["git", "clone", "-q", "-b", "topic", repo.clone_url, directory], check=True)
    subprocess.run(["git", "diff", "origin/main..."], cwd=directory, stdout=subprocess.DEVNULL, check=True)
    reviews = repo.call_api("GET", f"pulls/{number}/reviews?limit=50")
    return [
        each for review in reviews for each in repo.call_api("GET", f"pulls/{number}/reviews/{review['id']}/comments")
    ]


def benchmark_reviews(scale, gitea):
    size, repo = 10 * scale, Repo(gitea)
    paths = [f"src/package_{index % 12}/module_{index}.py" for index in range(size)]
    number = _create_pull(repo, paths)
    for batch in batched(paths, THREADS_PER_REVIEW, strict=True):
        repo.submit_review(number, "COMMENT", "", [(path, 42, f"Why does `{path}` round here?") for path in batch])
    with Proxy(gitea.port) as proxy, Scratch("wait") as scratch:
        tracker = build_tracker_table(repo, endpoint=proxy.url)
        fleet = MeteredFleet(scratch, tracker=tracker, repos=build_repos_table(repo)).launch_process()
        fleet.wait_until_ready()
        floor, comments = measure_seconds(_read_pull_directly, repo, number, scratch.directory / "clone")

        def measure_step(job, function, repeat_count=1, floor=None):
            fleet.reset_cost()
            proxy.requests.clear()
            cost = fleet.measure_call(job, size, function, repeat_count, floor)
            request_count = len(proxy.requests) - proxy.count_requests("GET", "since=")
            return cost._replace(note=f"{request_count / repeat_count:.0f} requests besides the feed's")

        def offer_pull():
            repo.add_labels(number, "agent/ready", by="teammate")
            wait_for_turn(scratch, 1)

        yield measure_step("Label to prompt, on a pull request of files with a thread each", offer_pull, floor=floor)
        turn, threads = wait_for_turn(scratch, 1), iter(comments)
        reply = {"event": "COMMENT", "comments": [{"path": paths[-1], "new_position": 42, "body": "For the tax."}]}
        yield measure_step(
            "Tool `reply_to_thread`",
            lambda: turn.call_tool("reply_to_thread", thread=next(threads)["id"], body="For the tax."),
            REPLY_COUNT,
            measure_seconds(repo.call_api, "POST", f"pulls/{number}/reviews", reply, "outsider")[0],
        )
        findings = [(path, 7, "This can be `None`.") for path in paths[: 3 * scale]]
        arguments = [dict(zip(("path", "line", "body"), finding, strict=True)) for finding in findings]
        yield measure_step(
            "Tool `submit_review`, with 3 / 30 comments",
            lambda: turn.call_tool("submit_review", verdict="comment", body="Some findings.", comments=arguments),
            floor=measure_seconds(repo.submit_review, number, "COMMENT", "", findings, "outsider")[0],
        )
        (turn.workspace / paths[0]).write_text("TOTAL = 0\n")
        turn.end_with_tool("finish", summary="Fixed.")
        wait_until(lambda: "agent/review" in repo.get_labels(number))
        cost = measure_step(f"It waits in review for {IDLE_SECONDS} s", lambda: time.sleep(IDLE_SECONDS))
        yield cost._replace(seconds=None)
        yield from measure_diff(fleet, size, str(number), scratch.directory / "clone")

        def request_changes():
            repo.submit_review(number, inline=[(paths[1], 9, "Use `Decimal`.")])
            wait_for_turn(scratch, 2)

        yield measure_step("A further review to its prompt", request_changes)


def measure_diff(fleet, size, item, clone):
    """Show the change of `item`, which is in review, through each interface. `clone` has it checked out."""
    floor, _ = measure_seconds(subprocess.check_output, ["git", "-C", clone, "diff", "origin/main..."])
    with fleet.open_api() as http:
        key = http.get("item", params={"item": item}).json()["item"]["key"]
        yield fleet.measure_call(
            "`/api/diff`", size, lambda: http.get("diff", params={"item": item}).raise_for_status(), floor=floor
        )
    yield fleet.measure_command(f"review {item}", size, "`boardmate review`")._replace(floor=floor)
    yield from measure_pages(fleet, size, [("item in review, with its diff", f"item?key={key}", "tr.added .code")])


def benchmark_check_logs(scale):
    """Five checks fail, which is as many logs as a prompt has."""
    size, rng = 2 * scale, random.Random(scale)
    lines = generate_source(rng, 1000).splitlines()
    block = "".join(f"2026-05-04T10:11:12.1234567Z \x1b[32m{line}\x1b[0m\n" for line in lines).encode()
    log = block * (size * 10**6 // len(block)) + b"##[error]AssertionError: 41 != 42\n"

    async def measure_cost(driver, directory):
        repo, script = driver.server.fake.repo, Script()
        script.on_push, script.get_head = lambda branch: repo.push_file(branch, "a.txt", "text\n"), repo.get_tip
        script.plan("*", edit_file)
        repos = {"app": {"url": "https://git.example.org/acme/app.git", "forge": "main", "ci_interval": "100ms"}}
        tracker, stalls = driver.tracker | {"poll_interval": "1s"}, []
        item = driver.offer_item("Round the tax")
        async with start_fleet(directory, tracker, script, repos=repos) as fleet:
            await fleet.wait_until(lambda: "agent/review" in repo.issues[int(item)].labels)
            with driver.server.lock:
                branch = next(issue.pull.branch for issue in repo.issues.values() if issue.pull)
                for index in range(5):
                    repo.add_check_run(branch, f"test ({index})", "failure", log=log)
                repo.add_workflow_run(branch, 1, 1, conclusion="failure")
            sample_stalls(stalls.append)
            cpu, start_time = time.thread_time(), time.monotonic()
            await fleet.wait_until(lambda: len(script.turns) > 1)
            cpu, seconds = time.thread_time() - cpu, time.monotonic() - start_time
            assert script.turns[1].text.count("41 != 42") == 5, script.turns[1].text
            job = "Five failed checks to the prompt, with logs of this many MB, on the github fake"
            return Cost(job, size, cpu, stall=max(stalls, default=0), seconds=seconds)

    suppress_logs()
    with Scratch() as scratch, github.open_driver() as driver, github.serve_log_store(driver.server.fake.repo) as store:
        cost = anyio.run(measure_cost, driver, scratch.directory, backend_options={"use_uvloop": True})
        with httpx.Client(base_url=store.url, trust_env=False) as http:
            floor = sum(measure_seconds(http.get, str(run_id))[0] for run_id in driver.server.fake.repo.logs)
    yield cost._replace(floor=floor)
