import pytest

from runtime.domain.errors import PublishRefused, WorkspaceError

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("sandbox", [None, "bubblewrap"])
@pytest.mark.parametrize(
    "script",
    [
        "echo two > a; echo two > b",
        "echo two > a; git commit -qam Mine; echo two > b",
        "git checkout -qb feature; echo two > a; git commit -qam Mine; echo two > b",
        "git checkout -q --detach; echo two > a; git commit -qam Mine; echo two > b",
        "echo two > a; git commit -qam Mine; git checkout -q main; echo two > b",
        "echo two > a; echo two > b; touch .git/index.lock .git/HEAD.lock .git/refs/heads/item.lock",
    ],
)
async def test_all_work_reaches_the_items_branch_and_no_other(git_env, script):
    main = git_env.run_remote_git("rev-parse main")
    committed = await git_env.publish_work(await git_env.open_workspace(), script)
    assert committed.changed
    assert git_env.run_remote_git("show item:a item:b") == "two\ntwo"
    assert git_env.run_remote_git("show-ref").split() == [committed.head, "refs/heads/item", main, "refs/heads/main"]


async def test_work_that_cancels_out_is_no_change(git_env):
    workspace = await git_env.open_workspace()
    git_env.push_as_person("main", "echo two > b")
    assert not (await git_env.publish_work(workspace)).changed
    assert git_env.run_remote_git("branch --list item") == ""
    await git_env.run_as_agent(workspace, "echo two > a; git commit -qam Mine; echo one > a")
    assert not (await workspace.commit("Ours")).changed


async def test_push_sends_the_last_commit_once_even_after_a_restart(git_env):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "echo two > a")
    committed = await workspace.commit("--amend `text`")
    assert await workspace.commit("Again") == committed
    await git_env.run_as_agent(workspace, "echo three > a; git commit -qam Later")
    assert not await workspace.push(lambda: False)
    assert git_env.run_remote_git("branch --list item") == ""
    git_env.restart_fleet()
    workspace = await git_env.open_workspace()
    assert await workspace.push(lambda: True) and await workspace.push(lambda: True)
    assert git_env.run_remote_git("log -1 --format='%H %an %s' item") == f"{committed.head} Boardmate --amend `text`"


@pytest.mark.parametrize("branch", ["main", "develop"])
async def test_the_default_and_base_branches_are_refused(git_env, branch):
    git_env.run_as_person("git push origin main:develop")
    with pytest.raises(WorkspaceError, match="never pushed to"):
        await git_env.publish_work(await git_env.open_workspace(branch=branch, base="develop"), "echo two > a")
    assert git_env.run_remote_git(f"show {branch}:a") == "one"


async def test_a_push_is_retried_after_a_concurrent_push(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    await git_env.run_as_agent(workspace, "echo three > a")
    await workspace.commit("Ours")
    pending_scripts = ["echo theirs > b"]

    def allow_after_concurrent_push():
        if pending_scripts:
            git_env.push_as_person("item", pending_scripts.pop())
        return True

    assert await workspace.push(allow_after_concurrent_push)
    assert git_env.run_remote_git("show item:a item:b") == "three\ntheirs"


async def test_a_conflict_with_a_person_is_named_and_then_left_to_the_agent(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("item", "echo theirs > a")
    with pytest.raises(WorkspaceError, match=r"conflicts in a\."):
        await git_env.publish_work(workspace, "echo ours > a")
    assert git_env.run_remote_git("show item:a") == "theirs"
    assert (await workspace.refresh()).conflicts == (await workspace.refresh()).conflicts == ("a",)
    await git_env.publish_work(workspace, "echo both > a")
    assert git_env.run_remote_git("show item:a") == "both"


@pytest.mark.parametrize("script", [":", "git add a", "git commit -qam Merged"])
async def test_conflict_markers_are_never_committed(git_env, script):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "echo ours > a; echo '<<<<<<< an example' > fixture")
    git_env.push_as_person("main", "echo theirs > a")
    assert (await workspace.refresh(merge_base=True)).conflicts == ("a",)
    with pytest.raises(WorkspaceError, match=r"Conflicts are left in a\."):
        await git_env.publish_work(workspace, script)
    await git_env.publish_work(workspace, "echo both > a")
    assert git_env.run_remote_git("rev-list item..main") == ""


@pytest.mark.parametrize(
    ("command", "script"),
    [("rebase", "git rebase origin/main"), ("am", "git format-patch -1 --stdout origin/main | git am -3")],
)
async def test_an_unfinished_rebase_is_left_to_the_agent(git_env, command, script):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo ours > a; git commit -qam First; echo ours > b")
    git_env.push_as_person("main", "echo theirs > a")
    await workspace.refresh()
    with pytest.raises(PublishRefused, match=f"`git {command}` is unfinished"):
        await git_env.publish_work(workspace, f"{script} || echo both > a")
    await git_env.publish_work(workspace, f"git add a; GIT_EDITOR=true git {command} --continue")
    assert git_env.run_remote_git("show item:a item:b") == "both\nours"


async def test_another_host_continues_from_the_remote_branch(git_env):
    await git_env.publish_work(await git_env.open_workspace("here"), "echo two > a")
    there = await git_env.open_workspace("there")
    assert await git_env.run_as_agent(there, "cat a") == "two"
    git_env.push_as_person("item", "echo theirs > b")
    await git_env.run_as_agent(there, "echo three > a")
    assert not (await there.refresh()).conflicts
    assert await git_env.run_as_agent(there, "cat a b") == "three\ntheirs"


async def test_refresh_follows_a_branch_that_a_person_rewrote(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.run_as_person("echo rewritten > a; git commit -qam Theirs; git push -f origin HEAD:item")
    assert "do not bring back" in (await workspace.refresh()).notices[0]
    await git_env.publish_work(workspace, "echo two > b")
    assert git_env.run_remote_git("log --format=%s item").split() == ["Ours", "Theirs", "Start"]


async def test_work_continues_after_a_squash_merge(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("main", "git merge --squash origin/item; git push origin :item")
    assert await workspace.push(lambda: True)
    assert git_env.run_remote_git("branch --list item") == ""
    await workspace.refresh()
    await git_env.publish_work(workspace, "echo two > b")
    assert git_env.run_remote_git("diff --name-only main...item") == "b"


@pytest.mark.parametrize("sandbox", ["bubblewrap"])
async def test_the_agents_git_hooks_and_filters_never_run_outside_the_sandbox(git_env):
    workspace = await git_env.open_workspace()
    escaped = git_env.directory / "escaped"
    await git_env.run_as_agent(
        workspace,
        f"""
        for hook in pre-commit commit-msg post-commit pre-push post-merge reference-transaction post-index-change; do
            printf '#!/bin/sh\ntouch {escaped} || :' > .git/hooks/$hook; chmod +x .git/hooks/$hook
        done
        git config core.fsmonitor 'touch {escaped}; :'
        git config filter.mine.clean 'touch {escaped}; cat'
        git config url./nowhere.insteadOf {git_env.remote}
        echo '* filter=mine' > .gitattributes
        """,
    )
    git_env.push_as_person("main", "echo two > b")
    assert await git_env.list_unpublished() == ["Changed files: .gitattributes"]
    await workspace.refresh(merge_base=True)
    await git_env.publish_work(workspace, "echo two > a")
    assert git_env.run_remote_git("show item:a") == "two"
    assert await workspace.remove()
    assert not escaped.exists()
