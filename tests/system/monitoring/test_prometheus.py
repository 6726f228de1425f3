"""A real Prometheus scrapes a real fleet, and promtool checks the metrics and the alert rules."""

import json
import re
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support import components
from tests.support.fleets import wait_until
from tests.support.past_results import add_past_results, store_results

ROOT = Path(__file__).parents[3]
CONFIG_DIRECTORY = ROOT / "deploy/prometheus"
AGENT_SCRIPT = """
cat >/dev/null
case $BOARDMATE_ITEM in
  BOARD-1) echo Done ;;
  BOARD-2) boardmate tool ask --question 'Which one?' ;;
  *) exit 1 ;;
esac
"""
STAT_FIELDS = {
    "Merged": "merged",
    "Completed": "completed",
    "Abandoned": "abandoned",
    "Merge rate": "merge_rate",
    "Cost per merge": "usd_per_merge",
    "Spend": "usd",
    "Mean time to pull request": "mean_seconds_to_pull",
    "Mean wait on people": "mean_waiting_seconds",
    "Mean review rounds": "mean_review_rounds",
    "Runs of unknown cost": "unpriced_run_count",
}


def run_promtool(*arguments, **options):
    result = subprocess.run(
        [components.find_program("promtool"), *arguments], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


def load_alert_rules():
    return yaml.safe_load((CONFIG_DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]


def load_panel_queries(title_prefix="", panel_type=None):
    panels = json.loads((ROOT / "deploy/grafana/boardmate.json").read_text())["panels"]
    panels = [each for each in panels if each["title"].startswith(title_prefix) and panel_type in (None, each["type"])]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [
        query.replace("$instance", ".*").replace("$__rate_interval", "1m").replace("$period", "7d") for query in queries
    ]


def check_result_panels(fleet, run_query):
    """Wait until each panel of results has the figure that the report has."""
    token = (fleet.directory / ".boardmate/operator-token").read_text().strip()
    report = fleet.fetch_path("/api/report?since=7d", headers={"Authorization": f"Bearer {token}"}).json()
    assert report["totals"]["merged"] and report["totals"]["unpriced_run_count"]
    expected = {(title, "stat"): [report["totals"][field]] for title, field in STAT_FIELDS.items()}
    for group, table in {"agent": "agents", "model": "models", "repository": "repositories"}.items():
        costs = [row["usd_per_merge"] for row in report[table] if row["merged"]]
        expected[f"Cost per merge by {group}", "bargauge"] = sorted(costs)
    for (title, panel_type), values in expected.items():
        (query,) = load_panel_queries(f"{title}, last", panel_type)
        approximate = pytest.approx(values, abs=30 if title == "Mean wait on people" else 0)  # it grows with time
        wait_until(lambda query=query, approximate=approximate: sorted(run_query(query)) == approximate)


@contextmanager
def run_prometheus(directory, target):
    """Run Prometheus with the shipped settings, except for `target` and the intervals. Yield a query function."""
    config = yaml.safe_load((CONFIG_DIRECTORY / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
    config["rule_files"] = [str(CONFIG_DIRECTORY / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [components.find_program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={address}", "--log.level=error"]
    with (
        subprocess.Popen(command, cwd=directory, env={}) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):

        def is_ready():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/-/ready").is_success

        def run_query(query):
            reply = client.get("/api/v1/query", params={"query": query})
            assert reply.is_success, f"{query}: {reply.text}"
            return [float(row["value"][1]) for row in reply.json()["data"]["result"]]

        try:
            wait_until(is_ready)
            yield run_query
        finally:
            process.kill()


def test_promtool_accepts_the_settings_and_passes_a_test_of_every_alert():
    run_promtool("check", "config", CONFIG_DIRECTORY / "prometheus.yml")
    run_promtool("test", "rules", CONFIG_DIRECTORY / "alerts.test.yml")
    cases = [
        case
        for test in yaml.safe_load((CONFIG_DIRECTORY / "alerts.test.yml").read_text())["tests"]
        for case in test["alert_rule_test"]
    ]
    tested = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tested == {(rule["alert"], fires) for rule in load_alert_rules() for fires in (True, False)}


def test_prometheus_scrapes_a_fleet_and_answers_the_shipped_queries(fleets, tmp_path):
    executor = {"kind": "command", "command": ["sh", "-c", AGENT_SCRIPT], "sandbox": "none"}
    fleet = fleets(
        {"kind": "local"}, executor, {"IMP": {"tracker": "main"}}, limits={"item_attempts": 1, "daily_runs": 4}
    )
    fleet.tables["trackers"]["other"] = {"kind": "memory"}  # a local board makes no requests
    fleet.tables["server"]["metrics_name_private"] = True  # the stored results name repositories of no tracker
    fleet.write_fleet_file()
    (board := fleet.directory / "board").mkdir()
    for number in (1, 2, 3):
        (board / f"BOARD-{number}.md").write_text("---\nlabels: [agent/ready]\n---\n# A private title\n")
    store_results(fleet.directory / ".boardmate", lambda ledger, now: add_past_results(ledger, now, day_count=2))
    fleet.start()
    with run_prometheus(tmp_path, fleet.url.removeprefix("http://")) as run_query:
        for query, value in {
            'up{job="boardmate"}': 1,
            'sum(boardmate_runs_total{agent="IMP",outcome=~"finished|asked|failed"})': 3,
            'boardmate_items{tracker="main",state="parked"}': 1,
            'boardmate_items{tracker="main",state="held"}': 1,
            "sum(boardmate_items)": 2,
            "boardmate_time_to_claim_seconds_count": 3,
            "boardmate_status_cycles_total": 1,
            'boardmate_daily_spent{budget="runs"}': 3,
            "sum(boardmate_outbox_depth)": 0,
        }.items():
            wait_until(lambda query=query, value=value: run_query(query) == [value])
        assert not run_query("ALERTS{alertstate='firing'}")
        check_result_panels(fleet, run_query)

        with (board / "BOARD-2.md").open("a") as file:
            file.write("\nThe first.\n")
        wait_until(lambda: run_query('boardmate_waiting_on_people_seconds_count{phase="parked"}') == [1])
        wait_until(
            lambda: run_query('ALERTS{alertname="BoardmateBudgetNearlySpent",budget="runs",alertstate="firing"}')
        )

        for query in load_panel_queries():
            if not re.search("quota|model_calls", query):  # these trackers have no quota, and this agent no model
                wait_until(lambda query=query: run_query(query))
        text = fleet.fetch_path("/metrics").text

    run_promtool("check", "metrics", input=text)
    assert "BOARD-" not in text and "private" not in text
    served = set(re.findall(r"# TYPE (\w+)", text))
    assert all(name.startswith("boardmate_") for name in served)
    for query in [*load_panel_queries(), *(rule["expr"] for rule in load_alert_rules())]:
        assert {name.removesuffix("_bucket") for name in re.findall(r"boardmate_\w+", query)} <= served, query
    documented = {f"boardmate_{name}" for name in re.findall(r"`(\w+)`", (ROOT / "docs/metrics.md").read_text())}
    assert {name for name in served if not name.startswith("boardmate_process_")} <= documented
