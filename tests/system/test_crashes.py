"""Fleets that are killed, and fleets that compete. The full sizes run under the `soak` marker; `-s` shows figures."""

import random
import subprocess
import time
from collections import Counter

import psutil
import pytest

from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.gitea import Repo, run_gitea
from tests.support.postgres import run_postgres
from tests.support.scripted_agent import (
    call_finish,
    call_tool,
    ignore_cancellation,
    sleep_until_cancelled,
    spawn_daemon,
    write_file,
)
from tests.system.common import (
    SHORT_BACKOFF,
    get_branch_name,
    is_alive,
    list_duplicate_keys,
    list_log_events,
    list_records,
    list_summaries,
)

SOAK_MARKS = [pytest.mark.soak, pytest.mark.timeout(3600)]


def list_processes(directory):
    """Return the processes whose working directory is under `directory`: agents, their daemons and git."""
    return [
        process.info
        for process in psutil.process_iter(["pid", "cwd", "cmdline"])
        if f"{process.info['cwd']}/".startswith(f"{directory}/")
    ]


def list_unfinished_items(repo):
    """Return the numbers of the open items that are not in review."""
    idle_labels = {"agent/review", "Automation Tracking"}
    return [
        issue["number"]
        for issue in repo.list_issues()
        if not idle_labels & {label["name"] for label in issue["labels"]}
    ]


def wait_until_drained(repo, fleets):
    """Wait until no item is unfinished. Fail if a fleet exits, or if there is no progress for 150 s."""
    remaining, last_progress_time = list_unfinished_items(repo), time.monotonic()
    while remaining:
        assert [fleet.process.poll() for fleet in fleets] == [None] * len(fleets)
        assert time.monotonic() - last_progress_time < 150, {
            number: repo.list_comments(number) for number in remaining[:5]
        }
        time.sleep(0.3 + len(remaining) / 100)
        if (current := list_unfinished_items(repo)) != remaining:
            remaining, last_progress_time = current, time.monotonic()


@pytest.fixture
def unrelated_process():
    """A process with the same name as the agents' daemons."""
    with subprocess.Popen(["sleep", "3600"], start_new_session=True) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(("item_count", "kill_count"), [(6, 3), pytest.param(200, 100, marks=SOAK_MARKS)])
def test_random_kills_cause_no_lost_work_duplicate_write_or_orphan_process(
    fleets, repo, agent, proxy, unrelated_process, item_count, kill_count
):
    rng, numbers, start_time = random.Random(item_count), [], time.monotonic()
    repos = build_repos_table(repo, url=f"{proxy.url}/{repo.name}.git", ci_interval="30s")
    tracker, agents = build_tracker_table(repo, endpoint=proxy.url), {"IMP": {"concurrency": 4}}
    fleet = fleets(tracker, agent.build_executor_table(), agents, repos=repos, limits=SHORT_BACKOFF)

    writes = []
    proxy.rule = lambda request: None if request.method == "GET" else writes.append(request)

    def wait_for_writes(count):
        """Wait for `count` writes, so that the kill interrupts work on any machine. Time out if the fleet is idle."""
        target_count, deadline = len(writes) + count, time.monotonic() + 6
        while len(writes) < target_count and time.monotonic() < deadline:
            time.sleep(0.005)

    for kill_number in range(1, kill_count + 1):
        while len(numbers) < item_count * kill_number // kill_count:  # the same backlog for every kill
            numbers.append(repo.create_ready_issue())
            edit = [write_file("{item}.txt", "{item}\n")] if len(numbers) % 2 else []
            comment_step = call_tool("forgejo_comment", body="A remark.")
            agent.set_plan(
                numbers[-1], [spawn_daemon(), comment_step, *edit, ignore_cancellation(rng.random() / 2), call_finish()]
            )
        if kill_number % 10 == 0:
            fleet.start(wait=False)
            time.sleep(rng.uniform(0, 2))
        else:
            fleet.start()
            wait_for_writes(rng.randrange(20))
            time.sleep(rng.choice([0, 0.02, 0.5]) * rng.random())
        assert fleet.process.poll() is None, fleet.read_output()
        fleet.kill()

    fleet.start()
    wait_until_drained(repo, [fleet])
    fleet.stop()
    changed, run_count, duration = numbers[::2], len(agent.list_prompts()), time.monotonic() - start_time
    print(f"{item_count} items, {kill_count} kills: {run_count} runs, {len(writes)} writes, {duration:.0f} s")
    for number in numbers:
        actual = (len(repo.list_comments(number)), len(list_summaries(repo, number)), list_duplicate_keys(repo, number))
        assert actual == (2 if number in changed else 3, 1, []), repo.list_comments(number)
        assert repo.get_labels(number) == ({"agent/claimed", "agent/review"} if number in changed else set())
        assert agent.list_tool_results(number, "finish").count({"status": "finished"}) <= 1
        assert [record.claim.attempts for record in list_records(repo, number) if record.claim] == [0]
    assert sorted(pull["head"]["ref"] for pull in repo.list_pulls("all")) == sorted(map(get_branch_name, changed))
    assert all(repo.read_file(f"{number}.txt", get_branch_name(number)) == f"{number}\n" for number in changed)
    cycles = [issue["title"] for issue in repo.list_issues("all", "[IMP]")]
    assert (len(cycles), repo.list_issues(title="[")) == (len(set(cycles)), [])
    assert (list_processes(fleet.directory), unrelated_process.poll()) == ([], None)
    assert list_log_events(fleet, "error") == []


def test_start_kills_the_orphaned_agent_and_daemon_of_a_killed_fleet(fleets, repo, agent, unrelated_process):
    number = repo.create_ready_issue()
    agent.set_plan(number, [spawn_daemon(), ignore_cancellation()], [call_finish()])
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table()).start()
    (daemon,) = wait_until(lambda: agent.list_events(number, "child"))
    fleet.kill()
    assert is_alive(daemon["pid"]) and is_alive(daemon["child"])
    fleet.start()
    assert (is_alive(daemon["pid"]), is_alive(daemon["child"]), unrelated_process.poll()) == (False, False, None)
    wait_until(lambda: repo.is_closed(number))


@pytest.fixture
def repo_on_postgres():
    with run_postgres() as database, run_gitea(database) as gitea:
        yield Repo(gitea)


@pytest.mark.parametrize("item_count", [15, pytest.param(500, marks=SOAK_MARKS)])
@pytest.mark.soak
def test_three_competing_fleets_run_each_item_once(fleets, repo_on_postgres, agent, item_count):
    repo, accounts = repo_on_postgres, ["ant", "bee", "cat"]
    numbers, competitors = [repo.create_ready_issue() for _ in range(item_count)], []
    for account in accounts:
        repo.gitea.add_user(account)
        repo.call_api("PUT", f"collaborators/{account}", {"permission": "write"}, by="admin")
        tracker = build_tracker_table(repo, by=account, peers=[other for other in accounts if other != account])
        competitors.append(fleets(tracker, agent.build_executor_table(), {account.upper(): {"concurrency": 8}}))
    start_time = time.monotonic()
    for fleet in competitors:
        fleet.start(wait=False)
    wait_until_drained(repo, competitors)
    duration = time.monotonic() - start_time
    wait_until(lambda: all("on duty" in fleet.read_output() for fleet in competitors))
    for fleet in competitors:
        fleet.stop()

    runs_by_agent = Counter(prompt["agent"] for prompt in agent.list_prompts())
    lost_claim_count = sum(
        line.startswith("released") for fleet in competitors for line in list_log_events(fleet, "info")
    )
    print(f"{item_count} items in {duration:.0f} s: {dict(runs_by_agent)}, {lost_claim_count} claims lost")
    assert sorted(int(prompt["item"]) for prompt in agent.list_prompts()) == numbers
    for number in numbers:
        assert (len(repo.list_comments(number)), len(list_summaries(repo, number))) == (2, 1), repo.list_comments(
            number
        )
        assert repo.get_labels(number) == set()
    assert [line for fleet in competitors for line in list_log_events(fleet, "error")] == []


@pytest.mark.soak
def test_a_standby_takes_over_the_prefix_and_its_items_when_the_lease_expires(fleets, repo, agent):
    working, parked, lease = repo.create_ready_issue(), repo.create_ready_issue(), 10
    agent.set_plan(working, [sleep_until_cancelled()], [call_finish("Taken over.")])
    agent.set_plan(
        parked,
        [write_file("half.txt", "half\n"), call_tool("ask", question="Which colour?")],
        [call_finish("Painted.")],
    )
    tables = {"repos": build_repos_table(repo), "limits": {"lease": f"{lease}s"}}
    first = fleets(build_tracker_table(repo), agent.build_executor_table(), **tables).start()
    wait_until(lambda: agent.list_prompts(working) and get_branch_name(parked) in repo.list_branches())
    standby = fleets(build_tracker_table(repo), agent.build_executor_table(), **tables).start()
    wait_until(lambda: "on standby" in standby.read_output())
    assert len(repo.list_issues("all", "Status:")) == 1

    first.kill()
    (claim,) = [record.claim for record in list_records(repo, working) if record.claim]
    repo.add_comment(parked, "Green.")
    wait_until(lambda: repo.is_closed(working) and "agent/review" in repo.get_labels(parked))
    takeover_prompt, resume_prompt = agent.list_prompts(working)[1], agent.list_prompts(parked)[1]
    assert takeover_prompt["time"] > claim.at + lease
    assert all(prompt["cwd"].startswith(str(standby.directory)) for prompt in (takeover_prompt, resume_prompt))
    assert "Green." in resume_prompt["text"] and "Which colour?" in resume_prompt["text"]
    assert repo.read_file("half.txt", get_branch_name(parked)) == "half\n"
    assert [issue["title"] for issue in repo.list_issues(title="Status:")] == ["[IMP] Status: Agent (Cycle 2)"]

    first.start()
    wait_until(lambda: "on standby" in first.read_output())
    first.stop()
    assert [len(list_summaries(repo, number)) for number in (working, parked)] == [1, 1]
    assert (len(agent.list_prompts()), len(repo.list_comments(parked, "**Question:**"))) == (4, 1)
