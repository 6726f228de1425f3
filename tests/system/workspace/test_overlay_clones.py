"""A clone that is an overlay on a prepared result, from its creation to its removal."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from runtime.domain.errors import WorkspaceError
from runtime.execution import layers
from runtime.execution.layers import mounts
from tests.support.layers import LARGE_FILE
from tests.support.sandbox import require_overlays

pytestmark = pytest.mark.anyio


@pytest.fixture
def sandbox():
    require_overlays()
    return "bubblewrap"


async def test_work_in_an_overlay_is_published_and_what_remains_is_flattened(git_env, monkeypatch):
    monkeypatch.setattr(mounts, "IDLE_TIMEOUT", 0)  # each method has to mount it
    workspace = await git_env.open_workspace(setup=LARGE_FILE)
    work = workspace.process_context.workspace
    assert layers.is_overlay(work.parent)

    await workspace.add_files({"added": "text"})
    await git_env.run_as_agent(workspace, "git mv a c; git worktree add -q --detach inner")
    await workspace.check()
    await git_env.publish_work(workspace)
    assert git_env.run_remote_git("ls-tree --name-only item").split() == ["added", "b", "c"]

    await git_env.run_as_agent(workspace, "git worktree remove inner; echo two > b")
    git_env.restart_fleet()
    assert await git_env.list_unpublished() == ["Changed files: b"]
    assert not await (await git_env.workspaces.find_existing(git_env.build_spec())).remove()
    assert not layers.is_overlay(work.parent)
    assert git_env.run_shell("git status --short", work).split() == ["M", "b", "??", "large"]


async def test_a_discarded_result_is_kept_while_a_workspace_may_require_it(git_env, monkeypatch):
    workspace = await git_env.open_workspace(setup=LARGE_FILE)
    store = git_env.workspaces.setup_cache.store
    (entry,) = store.list_entries()
    store.discard_result(entry.id)

    def fail_to_read(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    await store.evict_results(0)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "readlink", fail_to_read)
        await store.evict_results(0)
    assert store.get_path(entry.id).exists()
    assert await workspace.remove()
    assert not store.get_path(entry.id).exists()


async def test_files_that_the_result_has_lost_are_not_published_as_deletions(git_env):
    workspace = await git_env.open_workspace(setup=LARGE_FILE)
    root = workspace.process_context.workspace.parent.parent
    await git_env.run_as_agent(workspace, "echo two > b")
    (result,) = layers.list_required_results(root)
    (result / "files/work/a").unlink()

    with pytest.raises(WorkspaceError, match="files have been deleted from the prepared result"):
        await workspace.commit("Ours")
    shutil.rmtree(result)
    replacement = await git_env.open_workspace(setup=LARGE_FILE, setup_overlay=False)
    assert (replacement.process_context.workspace / "a").is_file()
    assert not replacement.process_context.workspace.is_symlink()
    assert [path.read_text() for path in root.glob("*-kept-*/overlay/upper/work/b")] == ["two\n"]
