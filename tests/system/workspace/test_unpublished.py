"""`finish`, the listing and removal agree on what is unpublished."""

import json

import pytest

from runtime.domain.errors import PublishRefused, WorkspaceError

pytestmark = pytest.mark.anyio

COMMIT = "echo 1 > new; git add new; git commit -qm Mine"


@pytest.mark.parametrize(
    ("script", "description"),
    [
        ("echo two > a; git stash", "Stashed changes"),
        (f"git switch -qc side; {COMMIT}; git switch -q item", "Commits on side"),
        (f"git switch -q --detach; {COMMIT}; git tag v1; git switch -q item", "Commits on refs/tags/v1"),
        ("git worktree add -q ../outside; touch ../outside/new", "Changes in the worktree"),
        (f"echo .trees > .git/info/exclude; git worktree add -qd .trees/x; cd .trees/x; {COMMIT}", "the worktree"),
        ("git init -q app; touch app/new", "A nested git repository: app"),
        (f"git init -q app; (cd app; {COMMIT}); git add -A", "A nested git repository: app"),
        (f"git init -q app; (cd app; {COMMIT}); git add -A; git commit -qm App", "app: commits that its remote"),
    ],
)
async def test_work_that_a_push_would_omit_is_refused_listed_and_kept(git_env, script, description):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, script)
    assert description in (await git_env.list_unpublished())[0]
    with pytest.raises(PublishRefused, match=description):
        await workspace.check()
    with pytest.raises(PublishRefused, match=description):
        await workspace.commit("Ours")
    assert not await workspace.remove()
    assert await workspace.remove(force=True)
    assert await git_env.list_unpublished() == []


@pytest.mark.parametrize(
    "script",
    [
        f"git switch -qc side; {COMMIT}; git switch -q item; git merge -q --squash side",
        f"git worktree add -q tree; (cd tree; {COMMIT}); git merge -q tree",
        f"git init -q app; (cd app; {COMMIT}); git add -A; rm -rf app/.git",
    ],
)
async def test_work_that_the_items_branch_has_is_published(git_env, script):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, script)
    assert git_env.run_remote_git("diff --name-only main item").endswith("new")
    assert await workspace.remove()


async def test_unfinished_work_is_pushed_without_a_nested_repository(git_env):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, f"git init -q app; (cd app; {COMMIT}); echo two > a; git add -A")
    await workspace.commit("Ours", is_finished=False)
    assert await workspace.push(lambda: True)
    assert git_env.run_remote_git("diff --name-only main item") == "a"
    assert await git_env.list_unpublished() == ["A nested git repository: app"]


@pytest.mark.parametrize("script", ["rm -rf .git", "rm -rf .git; git init -q", "echo junk > .git/index"])
async def test_a_corrupt_clone_is_archived_and_replaced(git_env, script):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    await git_env.run_as_agent(workspace, f"echo kept > notes; {script}")
    with pytest.raises(WorkspaceError):
        await workspace.check()
    if existing := await git_env.workspaces.find_existing(git_env.build_spec()):
        with pytest.raises(WorkspaceError, match="damaged"):
            await existing.refresh()
    workspace = await git_env.open_workspace()
    assert "set aside" in git_env.notices[0]
    await git_env.publish_work(workspace, "echo two > b")
    assert git_env.run_remote_git("show item:a item:b") == "two\ntwo"
    assert [bool(text) for text in await git_env.list_unpublished()] == [False, True]
    assert [path.read_text() for path in git_env.directory.glob("fleet/state/workspaces/*-kept-*/work/notes")] == [
        "kept\n"
    ]


async def test_the_workspace_of_another_item_with_the_same_name_is_archived(git_env):
    await git_env.run_as_agent(await git_env.open_workspace(), "echo first > notes")
    assert await git_env.run_as_agent(await git_env.open_workspace(item_identity="first"), "cat notes") == "first"
    assert await git_env.run_as_agent(await git_env.open_workspace(item_identity="second"), "echo *") == "a b"
    assert await git_env.list_unpublished() == ["", "Changed files: notes"]


async def test_a_record_in_the_released_format_is_read(git_env):
    workspace = await git_env.open_workspace()
    first, base = await git_env.publish_work(workspace, "echo two > a"), git_env.run_remote_git("rev-parse main")
    head = await git_env.run_as_agent(workspace, "echo two > b; git commit -qam Verified; git rev-parse HEAD")
    path = workspace.process_context.workspace.parent / "record.json"
    stored = {key: json.loads(path.read_text())[key] for key in ("name", "cache", "branch", "base")}
    commits = dict.fromkeys(("branch_commit", "published", "pushed"), first.head)
    path.write_text(json.dumps(stored | commits | {"base_commit": base, "saved": head, "theirs": base}))
    git_env.restart_fleet()
    assert await (await git_env.open_workspace(item_identity="now known")).push(lambda: True)
    assert git_env.run_remote_git("rev-parse item") == head


@pytest.mark.parametrize("sandbox", ["bubblewrap"])
async def test_a_worktree_that_would_vanish_with_the_sandbox_fails_or_is_refused(git_env):
    workspace = await git_env.open_workspace()
    assert "Read-only file system" in await git_env.run_as_agent(workspace, "! git worktree add -q --detach ../beside")
    await git_env.run_as_agent(workspace, "git worktree add -q /tmp/feature; touch /tmp/feature/new")
    with pytest.raises(PublishRefused, match="in the worktree /tmp/feature"):
        await workspace.check()


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
async def test_an_edit_that_git_does_not_show_keeps_the_workspace(git_env, flag):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, f"git update-index {flag} a b; echo two > a")
    assert await git_env.list_unpublished() == ["Edits that an index flag hides from git: a"]
    assert not await workspace.remove()
