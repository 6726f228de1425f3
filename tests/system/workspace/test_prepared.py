"""Workspaces that start from the prepared result of `setup`, with real git."""

import shutil
from dataclasses import replace

import anyio
import pytest

from runtime.domain.errors import SharedSetupFailed, WorkspaceError
from runtime.domain.model.settings import Hooks
from runtime.execution.workspace import Workspaces, preparation
from runtime.execution.workspace.setup_cache import spares
from tests.support.sandbox import DirectLauncher, open_launcher

pytestmark = pytest.mark.anyio


def build_setup(git_env, script=":"):
    """Return a `setup` that counts its runs, and installs `uv.lock` to the ignored directory `deps`."""
    git_env.push_as_person("main", "echo deps > .gitignore; echo 1 > uv.lock")
    return f"echo >> {git_env.directory}/runs; mkdir deps; cat uv.* > deps/version; {script}"


async def wait_until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


def count_runs(git_env):
    return len((git_env.directory / "runs").read_text())


def list_entries(git_env):
    return git_env.workspaces.setup_cache.store.list_entries()


def list_directories(git_env):
    return sorted(path.name for path in git_env.workspaces.setup_cache.store.root.glob(".*"))


async def test_setup_runs_again_only_if_an_input_changes_on_the_base_branch(git_env, monkeypatch):
    settings = {"setup": build_setup(git_env, "echo set-up >> b"), "hooks": Hooks(after_create="cat a >> hook")}
    script = "git branch --show-current; cat a deps/version hook; git status --short"

    async def inspect_new_workspace(name):
        workspace = await git_env.open_workspace(name, f"item-{name}", **settings)
        assert await workspace.list_unpublished() == []
        return " ".join((await git_env.run_as_agent(workspace, script)).split()), count_runs(git_env)

    first = await git_env.open_workspace("1", "item-1", **settings)
    await git_env.publish_work(first, "echo 9 | tee deps/version > uv.lock")
    assert git_env.run_remote_git("diff --name-only main item-1") == "uv.lock"
    git_env.restart_fleet()
    git_env.push_as_person("main", "echo two > a")
    assert await inspect_new_workspace("2") == ("item-2 two 1 two M b ?? hook", 1) and git_env.notices == ()

    await first.remove()
    monkeypatch.setattr(preparation, "MAX_DRIFT", 0)
    resumed = await git_env.open_workspace("1", "item-1", **settings)
    assert await git_env.run_as_agent(resumed, "cat a uv.lock deps/version hook") == "one\n9\n1\ntwo"
    assert "another version of uv.lock" in git_env.notices[0] and count_runs(git_env) == 1
    (current,) = (entry for entry in list_entries(git_env) if not entry.is_discarded)
    assert (current.commit, current.hit_count) == (git_env.run_remote_git("rev-parse main"), 2)

    git_env.push_as_person("main", "echo 2 > uv.lock")
    assert await inspect_new_workspace("3") == ("item-3 two 2 two M b ?? hook", 2)
    second = await git_env.open_workspace("2", "item-2", **settings)
    assert "another version of uv.lock" in (await second.refresh(merge_base=True)).notices[0]

    git_env.push_as_person("main", "echo two > b")
    assert await inspect_new_workspace("4") == ("item-4 two 2 two M b ?? hook", 3), "set-up had changed b"


async def test_a_setup_that_builds_the_sources_runs_for_each_commit_unless_its_inputs_are_listed(git_env):
    git_env.push_as_person("main", "echo 'cp a deps/built; make --version || :' > install.sh")
    setup = build_setup(git_env, "sh install.sh")

    async def read_build(name, **settings):
        workspace = await git_env.open_workspace(name, f"item-{name}", setup=setup, **settings)
        return await git_env.run_as_agent(workspace, "cat deps/built"), count_runs(git_env)

    assert await read_build("1") == await read_build("2") == ("one", 1)
    git_env.push_as_person("main", "echo two > a")
    assert await read_build("3") == ("two", 2) and len(list_entries(git_env)) == 1
    first = await git_env.open_workspace("1", "item-1", setup=setup)
    assert "may be for another version of a." in (await first.refresh(merge_base=True)).notices[0]
    git_env.push_as_person("main", "echo three > a")
    assert await read_build("4", setup_inputs=("uv.lock",)) == ("two", 2)


@pytest.mark.parametrize("sandbox", ["bubblewrap"])
async def test_the_agent_is_told_if_the_path_of_its_workspace_has_changed(git_env):
    spec = git_env.build_spec(setup="pwd > path")

    async def list_notices(**changes):
        return (await (await git_env.workspaces.open(replace(spec, **changes))).refresh()).notices

    assert await list_notices() == ()
    (notice,) = await list_notices(launcher=DirectLauncher())
    assert "install them again" in notice
    assert await list_notices() == ()
    moved = (git_env.directory / "fleet/state/workspaces").rename(git_env.directory / "fleet/state/moved")
    git_env.workspaces = Workspaces(moved)
    assert f"is now at {moved}/" in (await list_notices())[0]


async def test_a_warm_start_runs_two_git_commands_and_no_pass_over_the_files(git_env, monkeypatch):
    setup, commands, spawn = build_setup(git_env), [], git_env.launcher.spawn
    await git_env.open_workspace("1", setup=setup)
    monkeypatch.setattr(
        git_env.launcher, "spawn", lambda command, *rest: commands.append(command) or spawn(command, *rest)
    )
    await git_env.open_workspace("2", setup=setup)
    assert len(commands) == 2 and "update-ref" in commands[0] and "symbolic-ref" in commands[1]


async def test_waiters_share_one_setup_and_survive_its_failure_and_cancellation(git_env):
    directory, stages, outcomes, scopes = git_env.directory, {}, {}, {}
    setup = build_setup(git_env, f"until [ -e {directory}/go ]; do sleep 0.02; done; sh {directory}/go")

    async def open_workspace(name):
        async def report_setup(stage):
            stages[name] = stage

        with anyio.CancelScope() as scopes[name]:
            try:
                await git_env.workspaces.open(replace(git_env.build_spec(name, setup=setup), report_setup=report_setup))
                outcomes[name] = "opened"
            except (WorkspaceError, SharedSetupFailed) as error:
                outcomes[name] = type(error), str(error).partition("setup exited")[2]

    async with anyio.create_task_group() as tasks:
        for name in "abcd":
            tasks.start_soon(open_workspace, name)
            await wait_until(lambda: name in stages and (directory / "runs").exists())  # noqa: B023
        assert stages == {"a": "running", "b": "waiting", "c": "waiting", "d": "waiting"}
        scopes["a"].cancel()
        await wait_until(lambda: count_runs(git_env) == 2)
        (directory / "exit").write_text("exit 3")
        (directory / "exit").rename(directory / "go")
    shared_failure = SharedSetupFailed, " with 3."
    assert outcomes == {"b": (WorkspaceError, " with 3."), "c": shared_failure, "d": shared_failure}
    assert count_runs(git_env) == 2 and list_directories(git_env) == [".repos"]

    (directory / "go").write_text("")
    async with anyio.create_task_group() as tasks:
        for name in "bcd":
            tasks.start_soon(open_workspace, name)
    assert set(outcomes.values()) == {"opened"} and count_runs(git_env) == 3
    assert git_env.workspaces.setup_cache.outcome_counts == {"hit": 2, "miss": 1, "failed": 1}


async def test_a_setup_that_keeps_failing_is_an_attempt_for_three_workspaces_only(git_env):
    setup = build_setup(git_env, "exit 3")

    async def get_error_type(name):
        with pytest.raises((WorkspaceError, SharedSetupFailed), match="setup exited with 3") as raised:
            await git_env.workspaces.open(git_env.build_spec(name, setup=setup))
        return raised.type

    assert [await get_error_type(name) for name in "abcdda"] == [
        *[WorkspaceError] * 3,
        *[SharedSetupFailed] * 2,
        WorkspaceError,
    ]
    assert count_runs(git_env) == 5


async def test_results_that_are_incomplete_damaged_expired_or_over_the_limit_are_deleted(git_env):
    setup, store = build_setup(git_env), git_env.workspaces.setup_cache.store
    for leftover in (store.root / ".setup-killed/work", store.get_path("sealed-without-entry")):
        leftover.mkdir(parents=True)
    git_env.restart_fleet()
    await git_env.open_workspace("1", setup=setup)
    (entry,) = list_entries(git_env)
    assert list_directories(git_env) == [".prepared", ".repos"]
    assert list(store.get_path("").iterdir()) == [store.get_path(entry.id)]

    shutil.rmtree(store.get_path(entry.id) / "files/work")
    with pytest.raises(WorkspaceError):
        await git_env.open_workspace("2", setup=setup)
    await git_env.open_workspace("2", setup=setup)
    assert count_runs(git_env) == 2 and len(list_entries(git_env)) == 1

    git_env.workspaces.setup_cache.get_max_size = lambda: 1
    workspace = await git_env.open_workspace("3", setup=setup, setup_max_age=0.001)
    assert count_runs(git_env) == 3 and await git_env.run_as_agent(workspace, "cat deps/version") == "1"
    await workspace.remove()
    assert list_entries(git_env) == [] and list_directories(git_env) == [".prepared", ".repos"]


async def test_a_spare_copy_becomes_the_next_workspace_and_is_deleted_with_its_result(git_env, monkeypatch):
    monkeypatch.setattr(spares, "MIN_SPARE_SIZE", 0)
    setup, cache = build_setup(git_env, "pwd > deps/path"), git_env.workspaces.setup_cache

    async def wait_for_spare():
        await wait_until(lambda: any(spare.is_complete for spare in cache.spares._spares.values()))
        (file,) = cache.store.root.glob(".setup-*/work/a")
        return file.stat().st_ino

    async with cache.spares.enable_copying():
        await git_env.open_workspace("1", setup=setup)
        inode = await wait_for_spare()
        workspace = await git_env.open_workspace("2", setup=setup)
        work = workspace.process_context.workspace
        assert (work / "a").stat().st_ino == inode and (work / "deps/path").read_text() == f"{work}\n"
        assert await wait_for_spare() != inode
        cache.store.discard_result(list_entries(git_env)[0].id)
        await workspace.remove()
        assert list_directories(git_env) == [".prepared", ".repos"]
        await git_env.open_workspace("3", setup=setup)
    assert list_directories(git_env) == [".prepared", ".repos"]


@pytest.mark.parametrize("sandbox", ["bubblewrap"])
async def test_a_result_has_the_home_directory_without_the_operators_files_or_the_item(git_env):
    (git_env.directory / "me/.m2").mkdir()
    (credentials := git_env.directory / "me/.m2/settings.xml").write_text("dummy-password-1")
    setup = "test -s ~/.m2/settings.xml && echo $BOARDMATE_ITEM-$(date +%N) > ~/.m2/jar && echo >> ~/.m2/settings.xml"

    async def run_in_workspace(launcher, name):
        spec = replace(git_env.build_spec(name, setup=setup), launcher=launcher, variables={"BOARDMATE_ITEM": name})
        context = (await git_env.workspaces.open(spec)).process_context
        return (await launcher.run(["sh", "-c", "cat ~/.m2/*; echo changed > ~/.m2/jar"], context, 60)).output.split()

    async with open_launcher(git_env.directory / "fleet", home_files=(".m2",)) as launcher:
        jar, password = await run_in_workspace(launcher, "1")
        assert jar.startswith("-") and password == "dummy-password-1"
        assert not list(git_env.workspaces.setup_cache.store.get_path("").rglob("settings.xml"))
        credentials.write_text("dummy-password-2")
        assert await run_in_workspace(launcher, "2") == [jar, "dummy-password-2"]
        digest = launcher.compute_setup_digest()
    for settings, is_shared in (({"set_env": {"REGISTRY": "other"}}, False), ({"models": ("large",)}, True)):
        async with open_launcher(git_env.directory / "fleet", home_files=(".m2",), **settings) as launcher:
            assert (launcher.compute_setup_digest() == digest) is is_shared
