"""Submodules and Git LFS with remotes on disk. `tests/system/test_publishing.py` has them on Gitea."""

import pytest

from runtime.domain.errors import PublishRefused
from tests.support import components

pytestmark = pytest.mark.anyio

GIT = "git -c protocol.file.allow=always"


def create_repository(git_env, name, script="echo one > code"):
    """Create the remote `<name>.git` and a person's clone of it, or add a commit. Return the new commit."""
    if not (git_env.directory / name).exists():
        git_env.run_shell(f"git init -q --bare -b main {name}.git; git clone -q {name}.git {name}", git_env.directory)
    commit = f"{script}; git add .; git commit -qm Change; git push -q origin HEAD:main; git rev-parse HEAD"
    return git_env.run_shell(commit, git_env.directory / name)


@pytest.fixture
def library(git_env):
    create_repository(git_env, "inner")
    create_repository(git_env, "library", f"echo one > code; {GIT} submodule add -q ../inner.git inner")
    git_env.push_as_person("main", f"{GIT} submodule add -q ../library.git vendor/lib")


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
async def test_submodules_are_checked_out_and_follow_the_base(git_env, library):
    workspace = await git_env.open_workspace()
    script = "git submodule update --init --recursive; cat vendor/lib/code vendor/lib/inner/code"
    assert await git_env.run_as_agent(workspace, script) == "one\none"
    await git_env.publish_work(workspace, "echo two > a")
    create_repository(git_env, "library", "echo two > code")
    git_env.push_as_person("main", f"{GIT} -C vendor/lib pull -q")
    await workspace.refresh(merge_base=True)
    assert await git_env.run_as_agent(workspace, "cat vendor/lib/code") == "two"
    await git_env.publish_work(workspace)
    assert git_env.run_remote_git("diff --name-only main item") == "a"
    assert await workspace.remove()


async def test_a_submodule_that_the_agent_did_not_update_is_not_a_change(git_env, library):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    create_repository(git_env, "library", "echo two > code")
    git_env.push_as_person("main", f"{GIT} -C vendor/lib pull -q")
    await workspace.refresh()
    await git_env.publish_work(workspace, "git merge -q origin/main")
    assert git_env.run_remote_git("diff --name-only main item") == "a"


async def test_the_agent_can_move_a_submodule_to_a_commit_of_its_remote(git_env, library):
    commit = create_repository(git_env, "library", "echo two > code")
    await git_env.publish_work(await git_env.open_workspace(), "git -C vendor/lib checkout -q origin/main")
    assert git_env.run_remote_git("rev-parse item:vendor/lib") == commit


@pytest.mark.parametrize(
    ("script", "refusal"),
    [
        ("echo two > vendor/lib/code", "vendor/lib: changed files"),
        ("echo two > vendor/lib/inner/new", "vendor/lib/inner: changed files"),
        ("cd vendor/lib; echo two > code; git stash", "commits that its remote does not have"),
        ("cd vendor/lib; git commit -q --allow-empty -m Mine; git tag mine", "no remote has: vendor/lib"),
    ],
)
async def test_work_in_a_submodule_is_refused_and_kept(git_env, library, script, refusal):
    workspace = await git_env.open_workspace()
    with pytest.raises(PublishRefused, match=refusal):
        await git_env.publish_work(workspace, script)
    assert not await workspace.remove()


async def test_a_submodule_is_never_moved_away_from_the_agents_commit(git_env, library):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "cd vendor/lib; echo mine > code; git commit -qam Mine; cd ../..; git add -A")
    await workspace.refresh()
    await git_env.run_as_agent(workspace, "git reset -q")
    await workspace.refresh()
    assert await git_env.run_as_agent(workspace, "cat vendor/lib/code") == "mine"


async def test_an_unreadable_submodule_stops_no_work_and_hides_none(git_env, library):
    (git_env.directory / "library.git").rename(git_env.directory / "gone")
    workspace = await git_env.open_workspace()
    assert "submodule vendor/lib could not be checked out" in git_env.notices[0]
    await git_env.publish_work(workspace, "echo two > a")
    with pytest.raises(PublishRefused, match="not checked out"):
        await git_env.publish_work(workspace, "echo 1 > vendor/lib/patch")


async def test_the_address_of_a_new_submodule_is_not_contacted(git_env):
    create_repository(git_env, "other")
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, f"{GIT} submodule add -q {git_env.directory}/other.git other")
    assert "adds a submodule (other)" in (await workspace.commit("Ours")).approval.description
    assert not list(git_env.directory.glob("fleet/state/workspaces/.repos/*/modules/*"))


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
async def test_a_file_for_git_lfs_is_never_pushed_as_a_plain_blob(git_env):
    components.find_program("git-lfs")
    workspace = await git_env.open_workspace()
    script = "echo weights > model.bin; git add .; git commit -qm Model; echo '*.bin filter=lfs' > .gitattributes"
    with pytest.raises(PublishRefused, match=r"plain blob: model\.bin"):
        await git_env.publish_work(workspace, script)
    await git_env.publish_work(workspace, "git reset -q origin/main")
    assert git_env.run_remote_git("show item:model.bin").startswith("version https://git-lfs")
    git_env.restart_fleet()
    git_env.run_shell("mv fleet/state fleet/old", git_env.directory)
    assert await git_env.run_as_agent(await git_env.open_workspace(), "cat model.bin") == "weights"
