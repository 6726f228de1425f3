"""The installed package, run from a directory whose modules have the same names as its top-level packages."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support import components, netns
from tests.support.fleets import build_repos_table, build_tracker_table, wait_until
from tests.support.sandbox import require_bubblewrap
from tests.support.scripted_model import ScriptedModel, ShellStep, TextStep, ToolCallStep, WriteFileStep

ROOT = Path(__file__).parents[3]
LOCAL_TRACKER = {"kind": "local", "poll_interval": "200ms"}
COMMAND_EXECUTOR = {
    "kind": "command",
    "command": ["sh", "-c", "cat >/dev/null; echo Swept the yard"],
    "sandbox": "none",
}


def create_shadowed_fleet(fleets, environment, tracker=LOCAL_TRACKER, executor=COMMAND_EXECUTOR, **tables):
    """Return a fleet whose directory has modules named `actors`, `adapters` and `config` that exit on import."""
    fleet = fleets(tracker, executor, python=environment.python, **tables)
    for name in ("actors.py", "adapters/__init__.py", "config.py"):
        (fleet.directory / name).parent.mkdir(exist_ok=True)
        (fleet.directory / name).write_text(f"raise SystemExit('{name} of the user was imported')\n")
    (fleet.directory / "board").mkdir()
    return fleet


def write_board_item(fleet, number, label):
    (path := fleet.directory / f"board/BOARD-{number}.md").write_text(f"---\nlabels: [{label}]\n---\n# A chore\n")
    return path


def assert_completes_item(fleets, environment):
    module_paths = environment.run_python("-c", "import runtime, actors, adapters; print(runtime, actors, adapters)")
    assert module_paths.count(str(environment.packages)) == 3
    fleet = create_shadowed_fleet(fleets, environment)
    item = write_board_item(fleet, 1, "agent/ready")
    fleet.start()
    wait_until(lambda: "status: Done" in item.read_text())
    assert "Swept the yard" in item.read_text()
    fleet.stop()


def test_the_wheel_contains_the_three_typed_packages_with_their_data(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name.partition("/")[0] for name in names} == {"runtime", "actors", "adapters"}
    assert {"runtime/py.typed", "actors/py.typed", "adapters/py.typed", "runtime/testing/harness.py"} <= names
    data = [path for kind in ("sql", "md", "html", "js", "css") for path in (ROOT / "runtime").rglob(f"*.{kind}")]
    assert {str(path.relative_to(ROOT)) for path in data} <= names


def test_from_the_wheel_with_broken_plugins_that_the_fleet_does_not_use(plugin_environment, fleets):
    assert_completes_item(fleets, plugin_environment)
    assert "Usage: boardmate" in plugin_environment.run_python(plugin_environment.directory / "bin/boardmate", "--help")


def test_from_a_git_url(environment, fleets):
    if not (ROOT / ".git").exists():
        components.report_missing("a git checkout")
    assert_completes_item(fleets, environment().install_packages(f"git+{ROOT.as_uri()}"))


@netns.private
@pytest.mark.soak
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_opencode_takes_an_issue_to_a_pull_request(request, environment, fleets, repo, source):
    require_bubblewrap()
    if source == "git" and not (ROOT / ".git").exists():
        components.report_missing("a git checkout")
    installed = environment().install_packages(
        request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    )
    number = repo.create_ready_issue("Greet the world")
    with ScriptedModel() as model:
        model.add_steps(ShellStep('echo "pid 1 is $(cat /proc/1/comm)"'), WriteFileStep("hello.txt", "Saluton\n"))
        model.add_steps(ToolCallStep("finish", {"summary": "I greeted."}), TextStep("Bye"))
        fleet = create_shadowed_fleet(
            fleets,
            installed,
            build_tracker_table(repo),
            model.build_executor_table("opencode"),
            repos=build_repos_table(repo),
        )
        fleet.start()
        wait_until(lambda: "agent/review" in repo.get_labels(number), 200)
        fleet.stop()
    assert "pid 1 is bwrap" in model.last_request_text
    assert [repo.read_file("hello.txt", pull["head"]["ref"]) for pull in repo.list_pulls()] == ["Saluton\n"]


@pytest.mark.soak
def test_with_only_the_declared_dependencies(environment, wheel, fleets):
    """This test downloads the dependencies."""
    assert_completes_item(fleets, environment(share_libraries=False).install_packages(wheel))


def test_the_example_plugin_runs_crashes_and_is_restarted(plugin_environment, fleets):
    def count_restarts():
        match = re.search(r'actor_restarts_total{kind="stale-sweeper"} (\d+)', fleet.fetch_path("/metrics").text)
        return int(match[1])

    sweeper = {"kind": "stale-sweeper", "after": "1ms", "every": "100ms", "text_file": "reminder.md"}
    fleet = create_shadowed_fleet(fleets, plugin_environment, actors=[sweeper])
    (reminder := fleet.directory / "reminder.md").write_text("Anyone there?")
    first = write_board_item(fleet, 1, "agent/needs-input")
    fleet.start()
    wait_until(lambda: "Anyone there?" in first.read_text())
    assert count_restarts() == 0

    reminder.rename(renamed := fleet.directory / "aside.md")
    wait_until(count_restarts)
    assert re.search(r"stale-sweeper main crashed: FileNotFoundError", fleet.read_output())
    ready_item = write_board_item(fleet, 100, "agent/ready")
    wait_until(lambda: "status: Done" in ready_item.read_text())

    renamed.rename(reminder)
    second = write_board_item(fleet, 200, "agent/needs-input")
    wait_until(lambda: "Anyone there?" in second.read_text())
    assert first.read_text().count("Anyone there?") == 1
    fleet.stop()


def test_the_examples_own_test_passes_on_the_installed_helper(plugin_environment, tmp_path):
    shutil.copy(ROOT / "examples/stale-sweeper/test_stale_sweeper.py", tmp_path)
    assert "1 passed" in plugin_environment.run_python("-m", "pytest", "-q", cwd=tmp_path)


@pytest.mark.parametrize(
    ("key", "tables"),
    [
        ("actors", {"actors": [{"kind": "broken"}]}),
        ("trackers.main.kind", {"tracker": {"kind": "broken"}}),
        ("executors.agent.kind", {"executor": {"kind": "broken"}}),
        ("trackers.main.tools", {"tracker": LOCAL_TRACKER | {"tools": ["broken"]}}),
    ],
)
def test_a_plugin_that_the_fleet_uses_and_that_fails_to_import_is_named(plugin_environment, fleets, key, tables):
    result = create_shadowed_fleet(fleets, plugin_environment, **tables).run_command("--fleet", "fleet.toml")
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert all(part in line for part in ("fleet.toml", key, "broken-plugin", "a_library_that_is_missing")), line
