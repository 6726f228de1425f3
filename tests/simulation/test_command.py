"""`boardmate simulate`, and the forecast behind it."""

import json
import shlex
from collections import Counter

import pytest
from typer.testing import CliRunner

from runtime import plugins
from runtime.cli import app
from runtime.domain.model.items import Change
from runtime.testing.simulation.forecast import compute_forecast, list_update_steps

FLEET = """
[trackers.main]
kind = "linear"
api_key = "$A_TOKEN_THAT_IS_NOT_SET"
team = "ENG"
reviewer = "ada"
poll_interval = "{poll}"
[trackers.code]
kind = "github"
repo = "acme/app"
poll_interval = "1m"
[repos.app]
url = "https://github.com/acme/app.git"
forge = "code"
[executors.agent]
kind = "acp"
command = ["no-such-agent"]
[agents.IMP]
tracker = "main"
labels = ["backend"]
[agents.NIGHT]
tracker = "main"
schedule = "0 * * * *"
"""


def run(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False)


def fleet(directory, poll):
    (directory / "fleet.toml").write_text(FLEET.format(poll=poll))
    return directory / "fleet.toml"


def test_it_forecasts_each_tracker_without_credentials_and_writes_nothing(tmp_path):
    done = run("--fleet", fleet(tmp_path, "30s"), "--days", 0.25, "--seeds", 2, "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["failures"], report["seeds"], report["counts"]["items"]) == (0, [], 2, 10)
    linear, github = report["forecasts"]["main"], report["forecasts"]["code"]
    assert 110 < linear["requests"]["mean"] < 200  # 120 polls an hour, and the work
    assert (linear["requests"]["limit"], github["writes"]["limit"]) == (2500, 500)
    assert 0 < github["writes"]["peak"] < linear["writes"]["peak"]
    assert [path.name for path in tmp_path.iterdir()] == ["fleet.toml"]


def test_a_fleet_that_polls_past_the_limit_is_told_so(tmp_path):
    done = run("--fleet", fleet(tmp_path, "1s"), "--days", 0.05, "--no-faults")
    assert done.exit_code == 1
    assert "OVER" in done.stdout
    assert "Raise trackers.main.poll_interval" in done.stdout


def test_a_failure_prints_the_command_that_replays_it(monkeypatch):
    monkeypatch.setattr("runtime.agent.run.Run.spent", lambda *arguments: None)
    monkeypatch.setattr("runtime.testing.simulation.agents._ON_AN_ITEM", ("overspend",))
    done = run("--random-fleets", "--seeds", 3)
    assert done.exit_code == 1
    failure = done.stdout.split("FAILED\n")[1].splitlines()
    again = run(*shlex.split(next(line for line in failure if "Replay" in line))[3:])
    assert f"BROKEN    {failure[0].strip()}" in again.stderr


def test_processes_share_the_seeds_and_give_the_same_report():
    alone, shared = (json.loads(run("--random-fleets", "--seeds", 2, "--jobs", n, "--json").stdout) for n in (1, 2))
    assert alone["counts"] == shared["counts"] != {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--days", "0"], "--days"),
        (["--days", "nan"], "--days"),
        (["--days", "300", "--items-per-day", "1000"], "up to 100,000"),
        (["--trace", "--seeds", "2"], "one seed"),
        (["--random-fleets", "--no-faults"], "draws its own"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    done = run(*arguments)
    assert done.exit_code == 2
    assert message in done.stderr


def test_verbs_cost_what_the_provider_says():
    done = list_update_steps(Change(state_type="completed", remove_labels=("claimed", "review")))
    hours = [Counter(["update", "comment", "read", *done]), {"changes (unchanged)": 360}]
    github, forgejo = (
        compute_forecast(hours, plugins.load_kind("trackers", kind).quota) for kind in ("github", "forgejo")
    )
    assert (github.requests.peak, github.requests.mean, github.writes.peak) == (6, 3, 4)
    assert (forgejo.requests.peak, forgejo.requests.limit) == (720, None)
