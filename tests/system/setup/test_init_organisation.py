"""`init --org`, and the file that it writes with `doctor` and `work` on a real Gitea."""

import shlex

import pytest

from runtime.domain.errors import SettingsError
from runtime.settings.load import load_settings
from tests.support.gitea import Repo
from tests.support.scripted_agent import ScriptedAgent, call_finish, write_file
from tests.system.setup.test_doctor import run_doctor, select_subjects
from tests.system.setup.test_init import read_fleet_file

INIT = ("init", "--org", "--agent", "opencode")


def create_clone(machine, url):
    machine.run_git("init")
    machine.run_git("remote", "add", "origin", url)


@pytest.mark.parametrize(
    ("arguments", "kind", "endpoint", "coordination"),
    [
        ("", "github", None, "acme/app"),
        ("ACME --coordination-repo ops", "github", None, "acme/ops"),
        ("other/meta", "github", None, "other/meta"),
        ("https://codeberg.org/team/ --coordination-repo team/ops", "forgejo", "https://codeberg.org", "team/ops"),
        ("git@code.example.org:team/ops.git --forge GitHub", "github", "https://code.example.org", "team/ops"),
        (
            "git@example.org:team/ops --endpoint http://example.org:3000/",
            "forgejo",
            "http://example.org:3000",
            "team/ops",
        ),
    ],
)
def test_clone_or_arguments_give_the_owner(machine, arguments, kind, endpoint, coordination):
    create_clone(machine, "git@github.com:acme/app.git")
    machine.invoke_cli(*INIT, *arguments.split())
    tables = read_fleet_file(machine)
    tracker = tables["trackers"]["main"]
    assert (tracker["kind"], tracker.get("endpoint"), tracker["coordination_repo"]) == (kind, endpoint, coordination)
    assert tracker["repo"] == f"{coordination.partition('/')[0]}/*"
    assert tables["repos"] == {"all": {"forge": "main"}}
    assert sum("=" in line for line in (machine.directory / "fleet.toml").read_text().splitlines()) <= 11


def test_commands_of_the_clone_apply_only_to_its_repository(machine):
    create_clone(machine, "https://github.com/acme/app")
    (machine.directory / "go.mod").write_text("module app\n")
    machine.run_git("add", "go.mod")
    machine.run_git("-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "-m", "Start")
    output = machine.invoke_cli(*INIT, "--tracker", "linear", "--set", "team=ENG", "--reviewer", "ann").output
    assert "export LINEAR_API_KEY=" in output and "export GITHUB_TOKEN=" in output
    settings = load_settings("fleet.toml", {"LINEAR_API_KEY": "dummy", "GITHUB_TOKEN": "dummy"})
    trackers = {name: (tracker.kind, tracker.reviewer) for name, tracker in settings.trackers.items()}
    assert trackers == {"main": ("linear", "ann"), "code": ("github", "")}
    assert (settings.agents["DEV"].tracker, settings.agents["DEV"].repo) == ("main", "all")
    repos = {name: (repo.forge, repo.setup) for name, repo in settings.repos.items()}
    assert repos == {"all": ("code", ""), "app": ("code", "go mod download")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--org", "run it in a clone"),
        ("--org acme", "run it in a clone"),
        ("--org a/b/c --endpoint https://codeberg.org", "run it in a clone"),
        ("--org https://github.com/acme", "name one with --coordination-repo"),
        ("--org https://bitbucket.org/acme/app", "bitbucket.org is not a known forge"),
        ("--org https://github.com/acme/app --forge jira", "The kind jira serves no organisation"),
        ("--org https://github.com/acme/app --coordination-repo a/b/c", "coordination_repo must be an owner and a"),
        ("https://github.com/acme/app --coordination-repo ops", "--coordination-repo needs --org"),
    ],
)
def test_bad_arguments_write_nothing(machine, arguments, message):
    with pytest.raises(SettingsError, match=message):
        machine.invoke_cli("init", "--agent", "opencode", *arguments.split())
    assert not list(machine.directory.iterdir())


def test_init_says_when_no_agent_is_installed(machine):
    with pytest.raises(SettingsError, match="No coding agent was found on PATH"):
        machine.invoke_cli("init", "--org", "https://github.com/acme/app")


def test_init_doctor_and_work_serve_an_organisation(machine, repo, tmp_path):
    gitea, agent = repo.gitea, ScriptedAgent(tmp_path / "agent")
    site = Repo(gitea, private=True, owner=repo.owner, name="site")
    Repo(gitea, owner=repo.owner, name="vendor", writers=())
    site.commit_file("marker", "site")
    agent.set_plan("*", [write_file("a.txt", "hi"), call_finish()])
    machine.install_program("opencode", f"exec {shlex.join(agent.command)}")
    (machine.bin / "sh").symlink_to("/bin/sh")
    machine.env |= {"FORGEJO_TOKEN": gitea.tokens["bot"], "ANTHROPIC_API_KEY": "dummy"}
    machine.invoke_cli(*INIT, repo.clone_url, "--reviewer", "reviewer", "--no-sandbox")
    with open("fleet.toml", "a") as file:
        file.write("[server]\nport = 0\n")
        for name in ("site", "sight"):
            file.write(f'[repos.{name}]\nurl = "{gitea.url}/{repo.owner}/{name}"\nforge = "main"\n')
            file.write('verify = "test -f marker"\n')
    site.create_ready_issue()
    memory_path = load_settings("fleet.toml", machine.env).memory.path
    memory_path.mkdir(parents=True, exist_ok=True)
    (memory_path / "preferences.md").write_text("- Be brief.\n")

    findings = run_doctor(machine)
    assert select_subjects("failed", findings) == {"repos.sight.url"}
    assert select_subjects("ok", findings) >= {"repo all", "repo site", "verify site", "items main"}
    assert "It serves 2 repositories, and skips 1." in findings["repositories main"]["detail"]
    assert "cannot write" in findings[f"repo {repo.owner}/vendor"]["detail"]
    assert findings["privacy main"]["status"] == findings["preferences main"]["status"] == "warning"

    result = machine.run_cli("work", f"{repo.owner}/Site#1")
    assert (result.returncode, result.stdout.startswith("site#1 is review")) == (0, True), result.stdout + result.stderr
    assert (len(site.list_pulls()), repo.list_pulls()) == (1, [])
