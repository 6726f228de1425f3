"""The steps from `finish` to the push read each fact once, and still see what has changed between them."""

import shutil
from collections import Counter

import anyio
import pytest

from runtime.domain.errors import PublishRefused, WorkspaceError
from runtime.execution.git.command import Git
from runtime.execution.git.remote import DirectRemote
from tests.system.workspace.conftest import SECRET

pytestmark = pytest.mark.anyio


@pytest.fixture
def counts(git_env, monkeypatch):
    """The number of git commands by name, and of the launcher's processes as `sandbox`."""
    counter, try_run, spawn = Counter(), Git.try_run, git_env.launcher.spawn

    def count_command(git, name, *arguments, **options):
        counter[name] += 1
        return try_run(git, name, *arguments, **options)

    def count_process(command, context):
        counter["sandbox"] += 1
        return spawn(command, context)

    monkeypatch.setattr(Git, "try_run", count_command)
    monkeypatch.setattr(git_env.launcher, "spawn", count_process)
    return counter


@pytest.mark.parametrize(
    ("verify", "expected"),
    [
        ("", {"sandbox": 2, "status": 2, "ls-remote": 2, "index-pack": 2, "ls-files": 0, "grep": 0}),
        ("touch report.xml", {"sandbox": 5, "status": 3, "ls-remote": 3, "index-pack": 2, "ls-files": 0, "grep": 0}),
    ],
)
async def test_the_number_of_reads_from_finish_to_the_push(git_env, counts, verify, expected):
    workspace = await git_env.open_workspace(verify=verify)
    await git_env.run_as_agent(workspace, "echo two > a")
    counts.clear()
    await workspace.check()
    await workspace.commit("Ours")
    if verify:
        await workspace.verify()
        await workspace.commit("Ours")
    assert await (await git_env.workspaces.find_existing(git_env.build_spec(verify=verify))).push(lambda: True)
    assert {name: counts[name] for name in expected} == expected
    assert git_env.run_remote_git("diff --name-only main item") == "a"
    for operation in (workspace.refresh, workspace.remove):
        counts.clear()
        assert await operation()
        assert (counts["sandbox"], counts["status"], counts["ls-remote"]) == (1, 1, 1)


async def test_what_is_written_between_the_steps_is_published(git_env):
    workspace = await git_env.open_workspace(verify="true")
    await git_env.run_as_agent(workspace, "echo two > a")
    await workspace.check()
    await git_env.run_as_agent(workspace, "echo 1 > after_check")
    await workspace.commit("Ours")
    await workspace.add_files({"after_commit": "1"})
    await workspace.verify()
    await git_env.publish_work(workspace, "echo 1 > after_verify")
    expected = ["a", "after_check", "after_commit", "after_verify"]
    assert git_env.run_remote_git("diff --name-only main item").split() == expected


@pytest.mark.parametrize("is_fetched", [False, True])
async def test_what_is_written_during_a_fetch_is_not_overwritten(git_env, monkeypatch, is_fetched):
    workspace, list_refs = await git_env.open_workspace(), DirectRemote.list_refs
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("item", "echo theirs > b")
    if is_fetched:  # a push that has nothing to send fetches the person's commit, and does not merge it
        assert await workspace.push(lambda: True)
    path, has_listed, try_run = workspace.process_context.workspace / "b", anyio.Event(), Git.try_run

    async def signal_status(git, name, *arguments, **options):
        result = await try_run(git, name, *arguments, **options)
        if name == "status":
            has_listed.set()
        return result

    async def write_and_list(*arguments):
        await has_listed.wait()
        path.write_text("ours\n")
        return await list_refs(*arguments)

    monkeypatch.setattr(Git, "try_run", signal_status)
    monkeypatch.setattr(DirectRemote, "list_refs", write_and_list)
    with pytest.raises(PublishRefused, match="conflicts in b"):
        await workspace.check()
    assert "ours" in path.read_text()


@pytest.mark.parametrize(
    ("script", "message", "refusal"),
    [
        (f"echo {SECRET} > a", "Ours", "credential .* is in a"),
        (":", f"Use {SECRET}", "is in the message of commit"),
        ("git stash -q; git stash apply -q", "Ours", "Stashed changes"),
    ],
)
async def test_an_accepted_check_does_not_cover_what_follows_it(git_env, script, message, refusal):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "echo two > a")
    await workspace.check()
    await git_env.run_as_agent(workspace, script)
    with pytest.raises(PublishRefused, match=refusal):
        await workspace.commit(message)
        await workspace.push(lambda: True)
    assert SECRET not in git_env.read_remote_objects()


async def test_a_commit_that_is_removed_from_the_base_after_the_check_is_not_pushed(git_env):
    git_env.push_as_person("main", "echo rows > customers.sql")
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "echo two > a")
    await workspace.check()
    git_env.run_as_person("git push -f origin main^:main")
    await git_env.publish_work(workspace)
    assert git_env.run_remote_git("log --format=%s item").split() == ["Ours", "Start"]


@pytest.mark.parametrize("change", ["base", "restart", "size"])
async def test_the_push_reads_the_clone_if_it_has_no_prepared_pack(git_env, counts, change):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, f"head -c {2 << 20 if change == 'size' else 9} /dev/urandom > a")
    head = (await workspace.commit("Ours")).head
    if change == "base":
        git_env.push_as_person("main", "echo theirs > b")
    elif change == "restart":
        git_env.restart_fleet()
        workspace = await git_env.open_workspace()
    counts.clear()
    assert await workspace.push(lambda: True)
    assert (counts["pack-objects"], git_env.run_remote_git("rev-parse item")) == (1, head)


async def test_a_hook_in_the_configured_directory_runs(git_env):
    workspace = await git_env.open_workspace()
    hook = "mkdir .husky; printf '#!/bin/sh\\nexit 1' > .husky/pre-commit; chmod +x .husky/pre-commit"
    with pytest.raises(WorkspaceError, match="hooks, exited with 1"):
        await git_env.publish_work(workspace, f"{hook}; git config core.hooksPath .husky")


async def test_a_commit_is_the_same_with_and_without_a_hook(git_env):
    workspace, commits = await git_env.open_workspace(), []
    for script in ("echo two > a", "echo three > a; ln -s /bin/true .git/hooks/pre-commit"):
        await git_env.run_as_agent(workspace, script)
        await workspace.commit("# Café 'x' \t\r\n \n\n\n  Body %s \nEnd")
        assert await workspace.push(lambda: True)
        commits.append(
            await git_env.run_as_agent(workspace, "git log -g -1 --format='%an %ae %cn %gs %B'; git status -s")
        )
    assert commits[0] == commits[1]


async def test_an_unfinished_revert_is_concluded(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a; git commit -qam Mine; git revert -n HEAD; echo two > b")
    assert not (workspace.process_context.workspace / ".git/REVERT_HEAD").exists()


@pytest.mark.parametrize("sandbox", ["bubblewrap"])
async def test_work_is_published_after_the_cache_was_deleted(git_env):
    workspace = await git_env.open_workspace()
    shutil.rmtree(git_env.directory / "fleet/state/workspaces/.repos")
    await git_env.publish_work(workspace, "echo two > a")
    assert git_env.run_remote_git("show item:a") == "two"


async def test_the_bases_attributes_for_git_lfs_apply(git_env):
    git_env.push_as_person("main", "echo '*.bin filter=lfs' > .gitattributes")
    workspace = await git_env.open_workspace()
    script = "git update-index --add --cacheinfo 100644,$(echo weights | git hash-object -w --stdin),model.bin"
    with pytest.raises(PublishRefused, match=r"plain blob: model\.bin"):
        await git_env.publish_work(workspace, f"{script}; git commit -qm Model")
