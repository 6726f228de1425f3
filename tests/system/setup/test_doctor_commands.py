"""`doctor` runs `setup` and `verify`, and reports on the network and on metering."""

import shutil

import pytest

from runtime.cli.setup.findings import Report
from runtime.cli.setup.network_checks import check_metering, check_network
from runtime.cli.setup.repo_checks import suggest_fix
from runtime.domain.model.settings import ExecutorSettings
from tests.support.sandbox import require_bubblewrap
from tests.system.setup.test_doctor import run_doctor
from tests.system.setup.test_toolchains import commit_files


def test_each_repository_gets_its_result_and_fix(machine):
    require_bubblewrap()
    for program in ("bwrap", "sh", "seq", "cp", "sync"):
        (machine.bin / program).symlink_to(shutil.which(program))
    commit_files(machine, {"go.mod": ""})
    (machine.directory / "untracked").touch()
    repos = {
        "good": {"setup": ": > installed", "verify": "test -f installed && test -f go.mod && test ! -f untracked"},
        "misspelt": {"setup": ":", "setup_inputs": ["go.mod", "go.summ"]},
        "built": {"setup": "true || make all"},
        "missing": {"setup": "no-such-installer", "verify": "true"},
        "red": {"verify": "seq 5000; echo the-last-line; exit 1"},
        "database": {"verify": "echo connect ECONNREFUSED 127.0.0.1:5432; exit 1"},
    }
    findings = run_doctor(
        machine,
        trackers={"main": {"kind": "local"}},
        repos={name: {"url": ".", **table} for name, table in repos.items()},
        executors={"one": {"kind": "command", "command": ["sh"]}},
        agents={name.upper(): {"repo": name} for name in repos},
    )
    statuses = {
        subject: finding["status"] for subject, finding in findings.items() if subject.startswith(("setup", "verify"))
    }
    assert statuses == {
        "setup good": "ok",
        "verify good": "ok",
        "setup misspelt": "warning",
        "setup built": "ok",
        "setup missing": "failed",
        "verify missing": "skipped",
        "setup red": "warning",
        "verify red": "failed",
        "setup database": "warning",
        "verify database": "failed",
    }
    assert '"127.0.0.1:PORT" to executors.one.allow_hosts' in findings["verify database"]["fix"]
    assert "allow_hosts" not in findings["verify red"]["fix"]
    assert findings["setup good"]["detail"].endswith("or until one of these changes: go.mod.")
    assert findings["setup built"]["detail"].endswith("builds the repository's sources: `make all`.")
    assert "matches go.summ," in findings["setup misspelt"]["detail"]
    assert "no-such-installer" in findings["setup missing"]["detail"]
    assert findings["setup missing"]["fix"].startswith("Install the missing program")
    assert findings["setup red"]["fix"] == "Set repos.red.setup to: go mod download"
    assert findings["workspaces one"]["detail"].startswith("A prepared workspace starts")
    assert "the-last-line" in findings["verify red"]["detail"]
    assert not (machine.directory / ".boardmate").exists() and not (machine.directory / "installed").exists()


@pytest.mark.parametrize(
    ("command", "summary", "refused", "expected"),
    [
        ("verify", "verify exited with 1:", ["cdn.example.org:443"], "download that in repos.app.setup"),
        ("setup", "setup exited with 1:", ["localhost:4873"], "HOST:PORT to executors.one.allow_hosts"),
        ("setup", "setup did not finish in 5 seconds.", [], "Raise repos.app.setup_timeout"),
        ("verify", "the before_run hook did not finish in 5 seconds.", [], "Raise repos.app.hooks.timeout"),
        ("setup", "the after_create hook exited with 1.", [], "Correct repos.app.hooks."),
    ],
)
def test_fix_names_the_setting(command, summary, refused, expected):
    assert expected in suggest_fix(command, summary, refused, "repos.app", "executors.one")


@pytest.mark.parametrize(
    ("environment", "status", "expected"),
    [
        ({"ANTHROPIC_API_KEY": "dummy-key"}, "ok", "Model calls to api.anthropic.com are metered"),
        ({"CLAUDE_CODE_OAUTH_TOKEN": "dummy-key"}, "warning", "is not metered: its cost is what the agent reports"),
        ({"OTHER_KEY": "dummy-key"}, "warning", "add its host to executors.one.allow_hosts"),
    ],
)
def test_metering_follows_the_credentials(environment, status, expected):
    report = Report(lambda _: None)
    check_metering(ExecutorSettings(kind="acp", name="one"), environment, report)
    (finding,) = report.findings
    assert finding.status == status and expected in finding.detail + finding.fix and "dummy-key" not in finding.detail


def test_open_network_is_a_warning_that_names_its_setting():
    report = Report(lambda _: None)
    for settings in ({}, {"network": "open"}, {"sandbox": "none"}):
        check_network(ExecutorSettings(kind="acp", name="one", **settings), report)
    assert [(finding.status, finding.fix.partition(",")[0]) for finding in report.findings] == [
        ("ok", ""),
        ("warning", "Remove executors.one.network"),
        ("warning", "Remove executors.one.sandbox"),
    ]
