"""From the label on a Gitea issue to the first model call of the real opencode, with default settings.

It runs in a private network namespace, with an empty home directory, a dummy key and a scripted model.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from runtime.execution.gateway import offline_defaults
from tests.benchmarks.report import Row, format_duration
from tests.benchmarks.runtimes import ROOT
from tests.support import components, netns
from tests.support.fleets import FleetProcess, build_repos_table, build_tracker_table, wait_until
from tests.support.gitea import Repo, run_gitea
from tests.support.proxy import Proxy
from tests.support.scripted_model import ScriptedModel, TextStep, ToolCallStep

POLL_INTERVAL = 5
"""The default."""
SHARES = ("noticing", "claim", "workspace", "process start", "agent")
# The last step before the agent's own program writes the time.
WRAPPER = ("/bin/bash", "-c", 'echo $EPOCHREALTIME > "$HOME/started" && exec "$@"', "wrapper")


class TimedModel(ScriptedModel):
    """`called_at` is the time of the first request since it was last set to None."""

    called_at = None

    def take_step(self, body):
        self.called_at = self.called_at or time.time()
        return super().take_step(body)


def _measure_without_runtime(model, executor, repo):
    """Return the seconds from the agent's start to its first model call. Like a run, it gets a new home directory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        subprocess.run(["git", "clone", "-q", repo.clone_url, workspace := f"{home}/work"], check=True)
        for name, text in offline_defaults.list_default_files(["opencode"], ()).items():
            Path(home, name).parent.mkdir(parents=True, exist_ok=True)
            Path(home, name).write_text(text)
        env = {"HOME": home, "PATH": os.defpath, **executor["set_env"]}
        env |= offline_defaults.list_default_variables(["opencode"], env, (), has_ripgrep=False)
        model.called_at, start_time, pipe = None, time.time(), subprocess.PIPE
        with subprocess.Popen(executor["command"], cwd=workspace, env=env, stdin=pipe, stdout=pipe) as agent:

            def send_request(method, **params):
                request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
                agent.stdin.write(f"{json.dumps(request)}\n".encode())
                agent.stdin.flush()
                return next(each for each in map(json.loads, agent.stdout) if each.get("id") == method)["result"]

            try:
                send_request("initialize", protocolVersion=1)
                session = send_request("session/new", cwd=workspace, mcpServers=[])["sessionId"]
                send_request("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "Round the tax."}])
            finally:
                agent.kill()
        return model.called_at - start_time


def _measure_item(fleet, model, repo, proxy, delay):
    """Label an issue `delay` seconds after a poll. Return the seconds of each of `SHARES`."""
    number, model.called_at = repo.create_issue("Round the tax"), None
    model.add_steps(ToolCallStep("finish", {"summary": "It is rounded already."}), TextStep("Bye"))
    proxy.requests.clear()
    (*_, poll) = wait_until(lambda: [each for each in proxy.requests if "issues/comments?" in each.path])
    time.sleep(max(0, poll.at + delay - time.time()))
    repo.add_labels(number, "agent/ready")
    labelled_at = time.time()
    called_at = wait_until(lambda: model.called_at)
    started_at = max(float(path.read_text()) for path in fleet.directory.glob(".boardmate/workspaces/*/home/started"))
    wait_until(lambda: not model.steps and "agent/claimed" not in repo.get_labels(number))
    token = (fleet.directory / ".boardmate/operator-token").read_text().strip()
    timeline = fleet.fetch_path(f"/api/item?item={number}", headers={"Authorization": f"Bearer {token}"}).json()
    times = {event["what"]: event["at"] for event in reversed(timeline["timeline"])}
    moments = (labelled_at, times["claim"], times["working"], times["work run began"], started_at, called_at)
    return [end - start for start, end in pairwise(moments)]


def measure_shares(round_count):
    """Return the mean seconds of `SHARES` and of the `baseline`. The labels are spread over a poll interval."""
    with ExitStack() as stack:
        gitea, model = stack.enter_context(run_gitea()), stack.enter_context(TimedModel())
        repo, proxy = Repo(gitea), stack.enter_context(Proxy(gitea.port))
        executor, tracker = model.build_executor_table("opencode"), build_tracker_table(repo, endpoint=proxy.url)
        repos, directory = build_repos_table(repo), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        del tracker["poll_interval"], repos["app"]["ci_interval"]
        wrapped = executor | {"command": [*WRAPPER, *executor["command"]], "readable": [executor["command"][0]]}
        fleet = FleetProcess(directory, tracker, wrapped, repos=repos).start()
        stack.callback(fleet.stop)
        rounds = []
        for index in range(round_count):
            baseline = _measure_without_runtime(model, executor, repo)
            delay = POLL_INTERVAL * (index + 0.5) / round_count
            rounds.append([*_measure_item(fleet, model, repo, proxy, delay), baseline])
    return dict(zip((*SHARES, "baseline"), map(statistics.mean, zip(*rounds, strict=True)), strict=True))


def benchmark_real_agent(round_count=4):
    label = f"Label on a Gitea issue to opencode's first model call, in the sandbox, mean of {round_count}"
    if not os.environ.get(variable := components.get_variable_name("opencode")):
        yield Row(label, f"not measured: {variable} is not set", "", "", "", None)
        return
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if name.startswith("BOARDMATE_TEST_")}
        env |= {"PATH": os.environ["PATH"], "HOME": home, netns.OUTER_NAMESPACE_VARIABLE: netns.get_current_namespace()}
        command = [*netns.build_unshare_command(), sys.executable, "-m", __name__, str(round_count)]
        seconds = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    baseline, agent = seconds.pop("baseline"), seconds.pop("agent")
    own, parts = sum(seconds.values()), ", ".join(f"{name} {format_duration(each)}" for name, each in seconds.items())
    yield Row(label, format_duration(own + agent), "", "", "", None)
    yield Row("Boardmate's share of that", f"{format_duration(own)}: {parts}", "", "", "", None)
    yield Row("The agent's share", format_duration(agent), f"{format_duration(baseline)} with no runtime", "", "", None)


if __name__ == "__main__":
    print(json.dumps(measure_shares(int(sys.argv[1]))))
