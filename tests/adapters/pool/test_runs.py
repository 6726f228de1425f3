"""A real coordinator, runners, Temporal and Gitea on loopback. Each test starts several programs, so each is slow."""

import json
from pathlib import Path

import anyio
import pytest

from adapters.executors.temporal import scheduler
from adapters.executors.temporal.options import Options
from tests.adapters.pool.cluster import Temporal, build_pool_tables, is_alive
from tests.support import components
from tests.support.attachments import build_image, upload_asset
from tests.support.fleets import wait_until
from tests.support.scripted_agent import (
    call_finish,
    call_tool,
    report_usage,
    run_shell,
    send_text,
    sleep_until_cancelled,
    wait_for_file,
    write_file,
)
from tests.system.common import list_posts

MODEL_KEY = "model-key-0123456789"


def wait_for_review(repo, number):
    wait_until(lambda: "agent/review" in repo.get_labels(number))


def read_transcripts(fleet):
    return "".join(path.read_text() for path in (fleet.directory / ".boardmate/transcripts").iterdir())


def test_a_remote_run_behaves_like_a_local_one(temporal, pooled_fleets, runners, repo, agent, tmp_path):
    executor = agent.build_executor_table(env=["MODEL_KEY"], models=["small", "large"])
    limits = {"retry_backoff": "100ms", "item_usd": 5}
    setup = f"pwd >> {tmp_path}/setups; touch installed; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    repos = {"setup": setup, "verify": "test ! -e broken -a -e installed"}
    fleet = pooled_fleets(temporal, executor, repos=repos, limits=limits)
    hosts = [runners(fleet, name, 4, {"MODEL_KEY": MODEL_KEY}).start(wait=False) for name in "ab"]
    asking, steered, verified, over_budget, held, replied = (repo.create_issue(f"Item {n}") for n in range(6))
    agent.set_plan(
        asking, [write_file("draft.txt", "draft"), call_tool("ask", question="Which colour?")], [call_finish()]
    )
    leak = [
        send_text(f"The key is {MODEL_KEY[:9]}"),
        sleep_until_cancelled(0.5),
        send_text(f"{MODEL_KEY[9:]}, live.\n"),
        sleep_until_cancelled(),
    ]
    large = run_shell("head -c 900000 /dev/urandom > large.bin")
    agent.set_plan(steered, leak, [large, call_tool("forgejo_comment", body=f"Noted {MODEL_KEY}."), call_finish()])
    agent.set_plan(verified, [write_file("broken", ""), call_finish()], [run_shell("mv broken mended"), call_finish()])
    agent.set_plan(over_budget, [report_usage(6), sleep_until_cancelled()])
    agent.set_plan(held, [write_file("half.txt", "half"), sleep_until_cancelled()])
    agent.set_plan(replied, [call_finish("Here is my reply.")])
    for number in (asking, steered, verified, over_budget, held):
        repo.add_labels(number, "agent/ready")
    fleet.start()
    repo.add_comment(replied, "/imp what do you think?")
    wait_until(lambda: "IMP waits for the set-up of app" in fleet.read_output())
    waits = json.loads(fleet.run_command("status", "--json").stdout)["setup_cache"]["waits"]
    waiting = next(wait["item"] for wait in waits if wait["activity"].startswith("waits"))
    assert "IMP waits for the set-up of app" in " ".join(fleet.run_command("why", waiting).stdout.split())
    wait_until(lambda: (tmp_path / "setups").exists() and (tmp_path / "setups").read_text().count("\n") >= 2)
    (tmp_path / "go").touch()

    wait_until(lambda: "The key is" in read_transcripts(fleet) and ", live." in read_transcripts(fleet))
    upload_asset(repo, f"issues/comments/{repo.add_comment(steered, 'A picture')}", "tabs.png", build_image())
    repo.add_comment(steered, "/imp use tabs")
    wait_until(lambda: agent.list_prompts(held))
    repo.add_labels(held, "needs feedback")
    wait_until(lambda: f"boardmate/main-{asking}" in repo.list_branches())
    repo.add_comment(asking, "Blue.")

    for number in (asking, steered, verified):
        wait_for_review(repo, number)
    first, second = agent.list_prompts(asking)
    assert (first["cwd"], first["session"]) == (second["cwd"], second["session"]) and "Blue." in second["text"]
    first, second = agent.list_prompts(steered)
    assert first["pid"] == second["pid"] and "use tabs" in second["text"]
    (picture,) = Path(second["cwd"]).parent.glob("attachments/*-tabs.png")
    assert str(picture) in second["text"] and picture.read_bytes() == build_image()
    assert (first["images"], second["images"]) == ([], ["image/png"])
    assert len(list_posts(repo, steered, "Noted")) == 1 and not list_posts(repo, steered, MODEL_KEY)
    assert MODEL_KEY[9:] not in read_transcripts(fleet)
    first, second = agent.list_prompts(verified)
    assert (first["model"], second["model"]) == ("small", "large") and "verify exited with 1" in second["text"]
    assert len(repo.list_pulls()) == 3
    wait_until(
        lambda: "needs feedback" in repo.get_labels(over_budget) and f"boardmate/main-{held}" in repo.list_branches()
    )
    assert not any(is_alive(agent.list_prompts(number)[0]["pid"]) for number in (over_budget, held))
    wait_until(lambda: repo.list_comments(replied, "Here is my reply."))
    assert all(any(host.has_prompt(prompt) for host in hosts) for prompt in agent.list_prompts())
    roots = [Path(line).parents[1] for line in (tmp_path / "setups").read_text().splitlines()]
    assert len(roots) == len(set(roots)) == 2, "set-up ran once on each runner"
    assert all('boardmate_setup_cache_requests_total{outcome="miss"} 1.0' in host.fetch_metrics() for host in hosts)

    # A person pushes to the branch and asking for more, and the merge removes the workspace.
    branch = f"boardmate/main-{verified}"
    agent.set_plan(verified, [run_shell("cp theirs.txt ours.txt"), call_finish("Copied.")])
    repo.commit_file("theirs.txt", "by hand", branch)
    repo.add_comment(verified, "/imp copy it")
    wait_until(lambda: repo.list_comments(verified, "Copied."))
    assert repo.read_file("ours.txt", branch) == "by hand"
    repo.merge_pull(next(pull["number"] for pull in repo.list_pulls() if pull["head"]["ref"] == branch))
    wait_until(lambda: repo.is_closed(verified) and not Path(first["cwd"]).exists())


@pytest.mark.soak
def test_a_drained_runner_publishes_its_run_and_parked_work_continues_on_another_runner(
    temporal, pooled_fleets, runners, repo, agent, tmp_path
):
    fleet = pooled_fleets(temporal)
    old_runner = runners(fleet, "old_runner").start(wait=False)
    parked, running = repo.create_ready_issue("Parked"), repo.create_ready_issue("Running")
    ask = call_tool("ask", question="Which colour?")
    agent.set_plan(
        parked, [write_file("draft.txt", "draft"), ask], [run_shell("cp draft.txt final.txt"), call_finish()]
    )
    agent.set_plan(running, [write_file("a.txt", "a"), wait_for_file(tmp_path / "gate"), call_finish()])
    fleet.start()
    wait_until(lambda: f"boardmate/main-{parked}" in repo.list_branches() and agent.list_prompts(running))
    wait_until(lambda: "boardmate_runner_runs 1.0" in old_runner.fetch_metrics())

    old_runner.process.terminate()
    new_runner = runners(fleet, "new_runner").start()
    assert "boardmate_runner_draining 1.0" in old_runner.wait_for_output("Draining").fetch_metrics()
    repo.add_comment(parked, "Blue.")
    wait_for_review(repo, parked)
    (tmp_path / "gate").touch()
    wait_for_review(repo, running)
    assert old_runner.process.wait(90) == 0

    assert [old_runner.has_prompt(prompt) for prompt in agent.list_prompts(running)] == [True]
    moved = agent.list_prompts(parked)[-1]
    assert new_runner.has_prompt(moved) and all(text in moved["text"] for text in ("Parked", "Which colour?", "Blue."))
    assert repo.read_file("final.txt", f"boardmate/main-{parked}") == "draft"


@pytest.mark.soak
def test_while_temporal_is_down_work_waits_and_the_operator_is_notified(
    pooled_fleets, runners, repo, agent, tmp_path, request
):
    temporal = Temporal(tmp_path / "temporal", durable=True)
    request.addfinalizer(temporal.kill)
    fleet = pooled_fleets(temporal.start(), limits={"item_attempts": 1})
    runners(fleet, "only").start(wait=False)
    early = repo.create_ready_issue("Early")
    agent.set_plan("*", [write_file("a.txt", "a"), wait_for_file(tmp_path / "gate"), call_finish()])
    fleet.start()
    wait_until(lambda: agent.list_prompts(early))

    temporal.kill()
    late = repo.create_ready_issue("Late")
    wait_until(lambda: repo.list_issues(title="The pool pool takes no runs"))
    assert f"Temporal at {temporal.address} cannot be used" in fleet.read_output()
    (tmp_path / "gate").touch()
    wait_until(lambda: agent.list_tool_results(early))
    assert not agent.list_prompts(late)

    temporal.start()
    for number in (early, late):
        wait_for_review(repo, number)
    assert len(agent.list_prompts()) == len(repo.list_pulls()) == 2
    wait_until(lambda: not repo.list_issues(title="The pool pool takes no runs"))


def test_a_command_runs_in_the_sandbox_with_no_more_settings_than_one_machine_needs(
    temporal, fleets, runners, tmp_path
):
    components.find_program("bwrap")
    state = tmp_path / "state"
    script = f"grep -q 'boardmate tool' && boardmate tool local_comment --body Hello && test ! -e {state}/pool-token"
    tables = build_pool_tables(
        temporal, {"kind": "command", "command": ["sh", "-c", f"{script} && echo Hidden."]}, "sandbox"
    )
    fleet = fleets({"kind": "local"}, None, {"IMP": {"executor": "pool"}}, state_dir=str(state), **tables)
    item = fleet.directory / "board/BOARD-1.md"
    item.parent.mkdir()
    item.write_text("---\nlabels: [agent/ready]\n---\n# A task\n")
    runner = runners(fleet, "only").start(wait=False)
    fleet.start()
    wait_until(lambda: "status: Done" in item.read_text())
    assert "Hello" in item.read_text() and "Hidden." in item.read_text() and (state / "pool-token").exists()

    fleet.tables["executors"]["pool"]["task_queue"] = "another"
    fleet.write_fleet_file()
    wait_until(lambda: "is a pool, so adding or changing it needs a restart" in fleet.read_output())
    runner.process.terminate()
    runner.wait_for_output("Draining").process.terminate()
    assert runner.process.wait(90) == 0


@pytest.mark.anyio
async def test_the_operator_is_notified_when_no_runner_takes_work(temporal, monkeypatch):
    monkeypatch.setattr(scheduler, "NO_RUNNER_TIMEOUT", 0)
    reports, options = [], Options(runs="agent", address=temporal.address, task_queue="unserved")
    workflow_scheduler, assignment = (
        scheduler.WorkflowScheduler("pool", options, "one", reports.append),
        scheduler.Assignment("main/1", "1", "unserved"),
    )

    async def wait_for_report(condition):
        while not (reports and condition(reports[-1])):
            await anyio.sleep(0.05)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(workflow_scheduler.run_workflows, lambda: False)
        tasks.start_soon(lambda: workflow_scheduler.wait_for_runner(assignment, None, may_exist=False))
        await wait_for_report(bool)
        assert "No runner takes work from the task queue unserved" in reports[-1]
        assignment.connected.set()
        await wait_for_report(lambda report: not report)
        tasks.cancel_scope.cancel()


def test_a_runner_with_another_token_logs_the_cause_and_gets_no_run(temporal, pooled_fleets, runners, repo, agent):
    fleet = pooled_fleets(temporal)
    runner = runners(fleet, "only", env={"POOL_TOKEN": "another-token-0123456789"}).start(wait=False)
    repo.create_ready_issue()
    fleet.start()
    runner.wait_for_output("check that both ends have the same link.token")
    assert not agent.list_prompts() and "Traceback" not in fleet.read_output()
