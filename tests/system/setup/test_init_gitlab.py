"""`init` in a clone of a GitLab project, whose path may have subgroups and a sub-path."""

import pytest

from tests.system.setup.test_init import read_fleet_file
from tests.system.setup.test_init_organisation import create_clone

PUBLIC, OWN, PORT = "https://gitlab.com", "https://example.org", "https://gitlab.example.org:8443"


def run_init(machine, remote, arguments):
    create_clone(machine, remote)
    machine.invoke_cli("init", "--agent", "opencode", *arguments.split())
    tables = read_fleet_file(machine)
    assert tables["trackers"]["main"]["kind"] == "gitlab"
    return {"endpoint": PUBLIC} | tables["trackers"]["main"], tables["repos"]


@pytest.mark.parametrize(
    ("remote", "arguments", "site", "path"),
    [
        ("git@gitlab.com:acme/team/app.git", "", PUBLIC, "acme/team/app"),
        ("ssh://git@altssh.gitlab.com:443/gitlab/team/app", "", PUBLIC, "gitlab/team/app"),
        (f"{PORT}/a/b/c/d.git", "", PORT, "a/b/c/d"),
        (f"{OWN}/gitlab/a/b/c.git", "", f"{OWN}/gitlab", "a/b/c"),
        (f"{OWN}/a/b/c.git", "--tracker gitlab", OWN, "a/b/c"),
        (f"{OWN}/code/a/b/c.git", f"--tracker gitlab --endpoint {OWN}/code/", f"{OWN}/code", "a/b/c"),
        ("git@example.org:a/b/c.git", f"--endpoint {OWN}/gitlab", f"{OWN}/gitlab", "a/b/c"),
    ],
)
def test_the_remote_gives_the_project(machine, remote, arguments, site, path):
    tracker, repos = run_init(machine, remote, arguments)
    assert (tracker["endpoint"], tracker["repo"], repos["app"]["url"]) == (site, path, f"{site}/{path}.git")


@pytest.mark.parametrize(
    ("arguments", "group", "coordination"),
    [
        ("", "acme/team", "acme/team/app"),
        ("ACME", "acme", "acme/team/app"),
        ("acme/web/* --coordination-repo ops", "acme/web", "acme/web/ops"),
        ("other/sub/meta", "other/sub", "other/sub/meta"),
    ],
)
def test_the_clone_or_the_arguments_give_the_group(machine, arguments, group, coordination):
    tracker, _ = run_init(machine, f"{OWN}/gitlab/acme/team/app.git", f"--org {arguments}")
    assert (tracker["endpoint"], tracker["repo"]) == (f"{OWN}/gitlab", f"{group}/*")
    assert tracker["coordination_repo"] == coordination
