"""A runner applies the coordinator's limits, and keeps logins in its own state directory."""

from tests.support.fleets import wait_until
from tests.support.scripted_agent import run_shell, sleep_until_cancelled

FORK = "for n in $(seq 30); do sleep 300 > /dev/null 2>&1 & done"


def test_a_runner_enforces_limits_and_keeps_a_renewed_login(temporal, pooled_fleets, runners, repo, agent, tmp_path):
    executor = agent.build_executor_table(sandbox=["env"], login_files=[".toy/login"])
    fleet = pooled_fleets(temporal, executor, limits={"retry_backoff": "100ms", "run_processes": 20})
    runner = runners(fleet, "a")
    (login := runner.directory / ".toy/login").parent.mkdir()
    login.write_text("original")
    number, login_copy = repo.create_issue("Item"), tmp_path / "login_copy"
    repo.add_labels(number, "agent/ready")
    agent.set_plan(
        number,
        [run_shell(f"echo renewed > ~/.toy/login; {FORK}"), sleep_until_cancelled()],
        [run_shell(f"cp ~/.toy/login {login_copy}.new; mv {login_copy}.new {login_copy}"), sleep_until_cancelled()],
    )
    runner.start(wait=False)
    fleet.start()
    wait_until(login_copy.exists)
    assert (login_copy.read_text(), login.read_text()) == ("renewed\n", "original")
    prompt = agent.list_prompts(number)[1]["text"]
    assert "failed (workspace)" in prompt and "limits.run_processes is 20" in prompt
