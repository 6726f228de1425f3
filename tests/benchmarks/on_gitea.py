"""The rows that are measured on a real Gitea, through a proxy that counts and times requests."""

import statistics
import time
from itertools import pairwise

from tests.benchmarks.fixtures import WAIT_TIMEOUT, Scratch, measure_baseline
from tests.benchmarks.on_files import measure_restart
from tests.benchmarks.report import Row, format_duration
from tests.benchmarks.runtimes import Boardmate
from tests.support.fleets import build_tracker_table, wait_until
from tests.support.gitea import Repo
from tests.support.proxy import Proxy


def _build_tracker_table(repo, proxy=None, **overrides):
    table = build_tracker_table(repo, endpoint=proxy and proxy.url)
    del table["poll_interval"]
    return table | overrides


def benchmark_polls(gitea, interval=0.5):
    def count_requests_per_poll(agents, backlog):
        repo = Repo(gitea)
        for number in range(backlog):
            repo.create_issue(f"Backlog {number}")
        with Proxy(gitea.port) as proxy, Scratch() as scratch:
            tracker = _build_tracker_table(repo, proxy, poll_interval=f"{interval * 1000:.0f}ms")
            Boardmate(
                scratch, tracker=tracker, agents={f"A{number}": {} for number in range(agents)}
            ).launch_process().wait_until_ready()
            time.sleep(8)  # the feed rereads the last few seconds, which include the status issues
            proxy.requests.clear()
            time.sleep(8 * interval)
            requests = list(proxy.requests)
        starts = [n for n, (a, b) in enumerate(pairwise(requests), 1) if b.at - a.at >= interval]
        return max(end - start for start, end in pairwise(starts))

    small, large = count_requests_per_poll(1, 1), count_requests_per_poll(50, 150)
    boardmate, baseline = f"{large} with 50 agents and 200 issues", f"{small} with one of each"
    yield Row(
        "Requests per idle poll, Gitea", boardmate, baseline, "", "2, for any board and fleet", max(small, large) <= 2
    )


def benchmark_requests(gitea, count=100):
    repo = Repo(gitea)
    for number in range(count):
        repo.create_ready_issue(f"Task {number}")
    with Proxy(gitea.port) as proxy, Scratch() as scratch:
        fleet = Boardmate(scratch, 16, _build_tracker_table(repo, proxy)).launch_process()
        scratch.wait_for_events("prompt", count)
        wait_until(lambda: not repo.list_issues("open", "Task"), WAIT_TIMEOUT)
        fleet.wait_until_ready()
        per_item, reads = proxy.count_requests() / count, proxy.count_requests("GET") / count
    label = f"Requests per item, Gitea, {count} items; writes, polls and start-up included"
    yield Row(label, f"{per_item:.1f}, of which {reads:.1f} are reads", "", "", "10 or fewer", per_item <= 10)


def benchmark_recovery(gitea, run_count=8):
    repo = Repo(gitea)
    for number in range(run_count):
        repo.create_ready_issue(f"Task {number}")
    with Scratch("hang") as scratch:
        boardmate, met = measure_restart(scratch, Boardmate(scratch, tracker=_build_tracker_table(repo)), run_count)
    label = f"Restart after kill -9 to {run_count} runs resumed, Gitea"
    yield Row(label, boardmate, format_duration(measure_baseline(run_count)), "", "under 3 s, no duplicate", met)


def benchmark_webhook(gitea, run_count=4, round_count=10):
    """Gitea sends the webhooks. The poll interval is 1 h, so only a webhook can deliver the comment."""
    repo, secret, delays, reads = Repo(gitea), "for-the-benchmark", [], []
    numbers = [repo.create_ready_issue(f"Task {number}") for number in range(run_count)]
    with Scratch("wait") as scratch:
        fleet = Boardmate(
            scratch, tracker=_build_tracker_table(repo, poll_interval="1h", webhook_secret=secret)
        ).launch_process()
        scratch.wait_for_events("prompt", run_count)
        webhook_proxy = scratch.enter_context(Proxy(int(fleet.wait_until_ready().url.rpartition(":")[2])))
        config = {"url": f"{webhook_proxy.url}/webhooks/main", "content_type": "json", "secret": secret}
        hook = {"type": "gitea", "active": True, "events": ["issue_comment"], "config": config}
        repo.call_api("POST", "hooks", hook, by="admin")
        for count, number in enumerate(numbers * round_count, 1):
            since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            repo.add_comment(number, text := f"/imp Change of plan {count}.")
            interrupted = scratch.wait_for_events("interrupted", count)[-1].at
            received = wait_until(
                lambda text=text: [request.at for request in webhook_proxy.requests if text.encode() in request.body]
            )
            delays.append(interrupted - received[0])
            scratch.wait_for_events("prompt", run_count + count)
            start_time = time.perf_counter()
            for feed in ("issues", "issues/comments"):
                repo.call_api("GET", f"{feed}?since={since}")
            reads.append(time.perf_counter() - start_time)
    boardmate, baseline = (statistics.quantiles(times, n=20, method="inclusive")[-1] for times in (delays, reads))
    yield Row(
        f"Webhook received to running agent interrupted, Gitea, p95 of {len(delays)}",
        format_duration(boardmate),
        f"{format_duration(baseline)} to read the change",
        "",
        "under 250 ms",
        boardmate < 0.25,
    )
