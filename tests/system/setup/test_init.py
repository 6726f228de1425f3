import tomllib

import pytest

from runtime.cli.setup.executor_presets import load_presets
from runtime.domain.errors import SettingsError
from runtime.settings.load import load_settings
from tests.support.components import find_program

GITHUB = {"kind": "github", "repo": "acme/app", "api_key": "$GITHUB_TOKEN"}


def build_forgejo_table(site):
    return {"kind": "forgejo", "endpoint": site, "repo": "acme/app", "api_key": "$FORGEJO_TOKEN"}


def read_fleet_file(machine):
    return tomllib.loads((machine.directory / "fleet.toml").read_text())


@pytest.mark.parametrize(
    ("url", "tracker", "site"),
    [
        ("git@github.com:acme/app.git", GITHUB, "https://github.com"),
        ("https://github.com/acme/app/", GITHUB, "https://github.com"),
        ("https://x:s3cr3t@github.com/acme/app.git", GITHUB, "https://github.com"),
        ("https://github.example.org/acme/app", GITHUB | {"endpoint": "https://github.example.org"}, None),
        ("ssh://git@git.example.org:2222/acme/app.git", build_forgejo_table("https://git.example.org"), None),
        (
            "http://s3cr3t@git.example.org:3000/forge/acme/app.git",
            build_forgejo_table("http://git.example.org:3000/forge"),
            None,
        ),
    ],
)
def test_the_remote_gives_the_tracker_and_the_repository(machine, url, tracker, site):
    machine.install_program("opencode")
    machine.run_git("init")
    machine.run_git("remote", "add", "upstream", url)
    output = machine.invoke_cli("init").output
    assert read_fleet_file(machine)["trackers"] == {"main": tracker}
    assert read_fleet_file(machine)["repos"]["app"] == {
        "url": f"{site or tracker['endpoint']}/acme/app.git",
        "forge": "main",
    }
    assert f"export {tracker['api_key'][1:]}=" in output
    assert ("if this is wrong" in output) == (tracker["kind"] == "forgejo")
    assert "s3cr3t" not in output


@pytest.mark.parametrize(
    ("url", "expected_site"),
    [
        ("git@github.com-work:acme/app.git", "https://github.com"),
        ("ssh://git@Work:443/acme/app.git", "https://github.com"),
        ("gh:acme/app", "https://github.com"),
        ("git@git.example.org:acme/app", "https://git.example.org"),
        ("https://git.example.org:3000/acme/app", "https://git.example.org:3000"),
    ],
)
@pytest.mark.parametrize("is_argument", [False, True])
def test_an_alias_is_resolved_to_its_real_host(machine, url, expected_site, is_argument):
    hosts = {"github.com-work": "github.com", "Work": "ssh.github.com", "git.example.org": "192.0.2.1"}
    (machine.home / "ssh_config").write_text("".join(f"Host {name}\nHostName {host}\n" for name, host in hosts.items()))
    machine.run_git("init")
    machine.run_git("config", "core.sshCommand", f"{find_program('ssh')} -F {machine.home}/ssh_config")
    machine.run_git("config", "url.git@github.com-work:.insteadOf", "gh:")
    machine.run_git("config", "url.ssh://git@192.0.2.1:2222/.insteadOf", "https://git.example.org:3000/")
    if not is_argument:
        machine.run_git("remote", "add", "origin", url)
    machine.invoke_cli("init", *[url] * is_argument, "--agent", "codex")
    fleet_file = read_fleet_file(machine)
    assert fleet_file["repos"]["app"]["url"] == f"{expected_site}/acme/app.git"
    assert fleet_file["trackers"]["main"].get("endpoint", "https://github.com") == expected_site


@pytest.mark.parametrize("name", load_presets())
def test_each_installed_agent_is_found_and_gives_a_short_valid_file(machine, name):
    machine.install_program(load_presets()[name].table["command"][0], f"touch {machine.directory}/started")
    assert "boardmate doctor" in machine.invoke_cli("init", "https://codeberg.org/acme/app").output
    assert read_fleet_file(machine)["executors"] == {name: load_presets()[name].table}
    assert list(load_settings("fleet.toml", {"FORGEJO_TOKEN": "dummy"}).agents) == ["DEV"]
    assert len([line for line in (machine.directory / "fleet.toml").read_text().splitlines() if "=" in line]) <= 12
    assert [path.name for path in machine.directory.iterdir()] == ["fleet.toml"]


def test_of_several_agents_the_one_with_a_key_is_chosen(machine):
    machine.install_program("claude-agent-acp")
    machine.install_program("gemini")
    machine.env["GEMINI_API_KEY"] = "dummy"
    assert "Agent: gemini. Also installed: claude" in machine.invoke_cli("init").output
    assert read_fleet_file(machine).keys() == {"trackers", "executors", "agents"}


def test_a_repository_with_no_known_forge_gets_a_local_board(machine):
    machine.run_git("init")
    machine.invoke_cli("init", "--agent", "codex")
    assert (read_fleet_file(machine)["trackers"], read_fleet_file(machine)["repos"]) == (
        {"main": {"kind": "local"}},
        {"app": {"url": "."}},
    )
    machine.invoke_cli("init", "git@bitbucket.org:acme/app.git", "--agent", "codex", "--fleet", "other.toml")
    other = load_settings("other.toml", {})
    assert (other.trackers["main"].kind, other.repos["app"].url) == ("local", "git@bitbucket.org:acme/app.git")


def test_options_override_detection(machine):
    verify = 'echo "é\\ \x7f"\n[agents.X]'
    machine.invoke_cli(
        *("init", "git@git.example.org:acme/app", "--tracker", "Linear", "--set", "team=ENG"),
        *("--set", "trusted=[ann, 'bo']", "--token-env", "MY_TOKEN", "--reviewer", "me", "--no-sandbox"),
        *("--command", "my-agent --name 'a b'", "--verify", verify, "--prefix", "IMP"),
    )
    settings = load_settings("fleet.toml", {"MY_TOKEN": "dummy"})
    tracker, executor, repo = settings.trackers["main"], settings.executors["agent"], settings.repos["app"]
    assert (tracker.kind, tracker.api_key, tracker.reviewer, tracker.trusted) == (
        "linear",
        "dummy",
        "me",
        ("ann", "bo"),
    )
    assert (executor.options.command, executor.sandbox) == (("my-agent", "--name", "a b"), "none")
    assert (repo.verify, repo.forge, list(settings.agents)) == (verify, "", ["IMP"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "npm install -g opencode-ai"),
        (["--agent", "clod"], "claude"),
        (["acme/app"], "neither a directory nor an address"),
        (["--remote", "origin"], "no git remote 'origin'"),
        (["--tracker", "trello"], "not among the installed trackers"),
        (["--tracker", "forgejo", "--agent", "claude"], "--set KEY=VALUE"),
        (["--set", "api_key=hunter2hunter2"], "does not belong in the file"),
        (["--token-env", "ghp_hunter2hunter2"], "not the token"),
        (["--agent", "claude", "--prefix", "a b"], "not a usable name"),
        (["--agent", "claude", "--fleet", "no/fleet.toml"], "cannot be written"),
    ],
)
def test_invalid_option_is_reported_and_nothing_is_written(machine, arguments, message):
    with pytest.raises(SettingsError, match=message) as caught:
        machine.invoke_cli("init", *arguments)
    assert "hunter2" not in str(caught.value)
    assert not list(machine.directory.iterdir())


def test_existing_file_is_not_overwritten(machine):
    (machine.directory / "fleet.toml").write_text("mine")
    result = machine.run_cli("init", "--agent", "claude")
    assert (result.returncode, "exists already" in result.stderr) == (2, True)
    assert (machine.directory / "fleet.toml").read_text() == "mine"
