import anyio
import pytest
from structlog.testing import capture_logs

from runtime.domain.errors import SettingsError, WorkspaceError
from runtime.domain.model.settings import Hooks
from runtime.domain.ports.workspace import CommitResult, RefreshResult, WorkspaceSpec

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("name", ["12", "../../up", "", "é\0/" * 300])
async def test_a_plain_directory_is_kept_until_it_is_empty(git_env, name):
    spec = WorkspaceSpec(name=name, launcher=git_env.launcher)
    assert await git_env.workspaces.find_existing(spec) is None
    workspace = await git_env.workspaces.open(spec)
    await workspace.add_files({"notes/a.md": "text"})
    assert await workspace.commit("Nothing") == CommitResult()
    assert not await workspace.remove()
    assert await git_env.list_unpublished() == ["Files: notes"]
    await git_env.run_as_agent(await git_env.workspaces.open(spec), "rm -r notes")
    assert await (await git_env.workspaces.find_existing(spec)).remove()
    assert list((git_env.directory / "fleet/state/workspaces").iterdir()) == []


async def test_git_does_not_find_a_repository_around_the_workspace(git_env):
    git_env.run_shell("git init -q", git_env.directory)
    plain = await git_env.workspaces.open(WorkspaceSpec(name="plain", launcher=git_env.launcher))
    assert "not a git repository" in await git_env.run_as_agent(plain, "git status || :")
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "rm -rf .git")
    with pytest.raises(WorkspaceError):
        await workspace.commit("Ours")
    assert not await workspace.remove()


@pytest.mark.parametrize("name", ["../out", "link/out", ".git/config", ".GIT/config", ""])
async def test_add_files_rejects_paths_outside_the_working_tree(git_env, name):
    workspace = await git_env.open_workspace()
    (workspace.process_context.workspace / "link").symlink_to(git_env.directory)
    with pytest.raises(WorkspaceError):
        await workspace.add_files({name: "text"})
    assert not list(git_env.directory.rglob("out"))


async def test_after_create_runs_once_and_reattaching_needs_no_remote(git_env):
    hooks = Hooks(after_create="echo ran >> log")
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(lambda: git_env.open_workspace(hooks=hooks))
    git_env.remote.rename(git_env.directory / "gone")
    git_env.restart_fleet()
    workspace = await git_env.open_workspace(hooks=hooks)
    assert await git_env.run_as_agent(workspace, "cat log") == "ran"
    assert workspace.base == "main"


async def test_an_interrupted_creation_restarts(git_env):
    with pytest.raises(WorkspaceError, match="after_create hook exited with 2:\nno compiler"):
        await git_env.open_workspace(hooks=Hooks(after_create="touch half; echo no compiler; exit 2"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(
            lambda: git_env.open_workspace(hooks=Hooks(after_create=f"touch half {git_env.directory}/up; sleep 170"))
        )
        while not (git_env.directory / "up").exists():
            await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    assert await git_env.workspaces.find_existing(git_env.build_spec()) is None
    assert (
        await git_env.run_as_agent(await git_env.open_workspace(hooks=Hooks(after_create="touch whole")), "echo *")
        == "a b whole"
    )


async def test_a_damaged_record_loses_no_work(git_env):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "echo two > a")
    (workspace.process_context.workspace.parent / "record.json").write_text("")
    await git_env.publish_work(await git_env.open_workspace())
    assert git_env.run_remote_git("show item:a") == "two"


async def test_work_for_another_repository_is_archived(git_env):
    plain = await git_env.workspaces.open(WorkspaceSpec(name="12", launcher=git_env.launcher))
    await plain.add_files({"notes": "kept"})
    assert await git_env.run_as_agent(await git_env.open_workspace(), "echo *") == "a b"
    assert await git_env.list_unpublished() == ["", "Files: notes"]


async def test_failures_of_hooks_and_verify(git_env):
    hooks = Hooks(before_run="echo early; exit 1", after_run="exit 1", before_remove="exit 1")
    workspace = await git_env.open_workspace(hooks=hooks, verify="sleep 170", verify_timeout=0.1)
    with pytest.raises(WorkspaceError, match="before_run hook exited with 1:\nearly"):
        await workspace.run_hook("before_run")
    with pytest.raises(WorkspaceError, match=r"verify did not finish in 0\.1 seconds"):
        await workspace.verify()
    with capture_logs() as logs:
        await workspace.run_hook("after_run")
        assert await workspace.remove()
    assert [entry["error"] for entry in logs] == [
        f"the {n} hook exited with 1." for n in ("after_run", "before_remove")
    ]


async def test_listing_and_removal_follow_the_push(git_env):
    workspace = await git_env.open_workspace()
    assert await git_env.list_unpublished() == [""]
    await git_env.run_as_agent(workspace, "echo two > a")
    await workspace.commit("Ours")
    assert await git_env.list_unpublished() == ["Commits that are not pushed"]
    await git_env.publish_work(workspace)
    assert await git_env.list_unpublished() == [""]
    assert await workspace.remove()


@pytest.mark.parametrize("merge", ["merge --no-ff --no-commit origin/item", "merge --squash origin/item", "status"])
async def test_a_deleted_branch_frees_the_workspace_only_if_it_was_merged(git_env, merge):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a; git commit -qam First; echo three > a")
    git_env.push_as_person(
        "main", f"git {merge}; git push origin :item; git commit --allow-empty -m Merge; echo later > a"
    )
    assert await workspace.remove() == (merge != "status")


async def test_a_new_workspace_starts_from_the_current_base_and_shares_its_objects(git_env):
    await git_env.open_workspace("first")
    git_env.push_as_person("main", "echo two > a")
    workspace = await git_env.open_workspace()
    assert await git_env.run_as_agent(workspace, "cat a; git count-objects") == "two\n0 objects, 0 kilobytes"


async def test_an_empty_remote(git_env):
    git_env.run_remote_git("update-ref -d refs/heads/main")
    workspace = await git_env.open_workspace(branch="boardmate/main-12")
    assert await workspace.refresh() == await workspace.refresh(merge_base=True) == RefreshResult()
    assert await git_env.publish_work(workspace) == CommitResult()
    assert (await git_env.publish_work(workspace, "echo first > a")).changed
    await git_env.publish_work(workspace, "echo second > a")
    assert git_env.run_remote_git("show boardmate/main-12:a") == "second"
    assert await workspace.remove()


async def test_a_shallow_remote(git_env):
    git_env.push_as_person("main", "echo two > a")
    git_env.run_shell(f"git clone -q --bare --depth 1 file://{git_env.remote} shallow.git", git_env.directory)
    await git_env.publish_work(
        await git_env.open_workspace(url=str(git_env.directory / "shallow.git")), "git log; echo three > a"
    )
    assert git_env.run_shell("git show item:a", git_env.directory / "shallow.git") == "three"


async def test_check_names_the_key(git_env):
    await git_env.workspaces.check(git_env.build_spec().repo, None)
    with pytest.raises(SettingsError, match=r"^repos\.app\.url cannot be read \(.*does not appear to be a git.*\)\.$"):
        await git_env.workspaces.check(git_env.build_spec(url=str(git_env.directory / "typo")).repo, None)
    with pytest.raises(SettingsError, match=r"no branch 'trunk'; set repos\.app\.base"):
        await git_env.workspaces.check(git_env.build_spec(base="trunk").repo, None)


async def test_an_old_git_stops_start_up(git_env, monkeypatch):
    git_env.run_shell(
        "mkdir bin; printf '#!/bin/sh\necho git version 2.34.1' > bin/git; chmod +x bin/git", git_env.directory
    )
    monkeypatch.setenv("PATH", str(git_env.directory / "bin"))
    with pytest.raises(SettingsError, match=r"needs git 2\.38 or newer, and this is 2\.34"):
        await git_env.workspaces.check(git_env.build_spec().repo, None)


async def test_read_markdown_files_returns_small_files_from_the_cache(git_env):
    git_env.push_as_person(
        "main",
        r"mkdir -p docs/old; cd docs; printf '\357\273\277one\r\n' > 'a b.md'; echo two > old/B.MD; : > empty.md;"
        "echo no > c.txt; seq 300000 > big.md; ln -s ../a link.md",
    )
    repo, expected = (
        git_env.build_spec().repo,
        {"a b.md": b"\xef\xbb\xbfone\r\n", "old/B.MD": b"two\n", "empty.md": b""},
    )
    assert await git_env.workspaces.read_markdown_files(repo, None, "docs") == expected
    assert await git_env.workspaces.read_markdown_files(repo, None, "absent") == {}
    git_env.push_as_person("main", "echo new > docs/new.md")
    await git_env.open_workspace()
    git_env.remote.rename(git_env.directory / "gone")
    assert await git_env.workspaces.read_markdown_files(repo, None, "docs") == expected | {"new.md": b"new\n"}
