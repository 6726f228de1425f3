"""Workspaces at a person's pull request: its ref, its diff, a fork's code, and pushes to its branch."""

from dataclasses import replace

import pytest

from runtime.domain.errors import PublishRefused, WorkspaceError
from runtime.domain.model.pulls import PullSource
from runtime.domain.model.settings import Hooks
from runtime.domain.rules.pull_sources import adapt_repo
from runtime.execution.names import BRANCH_PREFIX, build_pull_alias

pytestmark = pytest.mark.anyio


async def open_pull_workspace(git_env, source, **repo):
    spec = git_env.build_spec(branch=build_pull_alias(source.id) if source.is_aliased else source.branch, **repo)
    repo, policy = adapt_repo(spec.repo, source, BRANCH_PREFIX), replace(spec.policy, is_append_only=True)
    workspace = await git_env.workspaces.open(replace(spec, pull=source, repo=repo, policy=policy))
    await workspace.refresh()
    return workspace


async def test_a_ref_is_checked_out_with_its_diff_and_cannot_be_pushed_to(git_env):
    git_env.push_as_person("main", "seq 30 > long; seq 50 > old; echo x > link")
    git_env.run_as_person(
        "git checkout -qb topic; sed -i 's/^2$/two/; s/^20$/++ twenty/' long; git mv old 'new ü\tname'; git rm -q b;"
        "printf '\\0' > binary; rm link; ln -s a link; git add .; git commit -m Theirs;"
        "git push origin HEAD:refs/pull/7/head"
    )
    head = git_env.run_as_person("git rev-parse HEAD")
    git_env.push_as_person("main", "echo later > later")
    source = PullSource(id="7", branch="main", ref="refs/pull/7/head", is_trusted=True)
    workspace = await open_pull_workspace(git_env, source, setup="cp long from-setup")
    assert await git_env.run_as_agent(workspace, "git rev-parse HEAD; grep -c two from-setup || :") == f"{head}\n0"
    diff = await workspace.read_diff()
    assert diff.head == head and "+two" in diff.patch and "later" not in diff.patch
    assert 'rename to "new ü\\tname"' in diff.patch
    assert {file.path: (file.added_count, file.old_path, file.line_ranges) for file in diff.files} == {
        "b": (0, None, ()),
        "binary": (None, None, ()),
        "link": (1, None, ((1, 1),)),
        "long": (2, None, ((1, 5), (17, 23))),
        "new ü\tname": (0, "old", ()),
    }
    with pytest.raises(WorkspaceError, match="read-only"):
        await git_env.publish_work(workspace, "echo ours > a")


async def test_a_fork_gains_nothing_from_its_settings_and_gets_the_fix(git_env):
    git_env.run_shell(
        "mkdir acme alice; mv remote.git acme/app.git; git clone -q --bare acme/app.git alice/app.git",
        git_env.directory,
    )
    git_env.remote = git_env.directory / "acme/app.git"
    commit = "git add .; git commit -m Theirs; git push ../alice/app.git main"
    git_env.run_as_person(
        "mkdir -p real sub/.gemini; echo x | tee real/settings.json sub/.gemini/settings.json .mcp.json AGENTS.md;"
        f"ln -s real .claude; seq 20000 > big; {commit}"
    )
    source = PullSource(id="7", branch="main", fork_url="https://elsewhere.invalid/alice/app.git")
    hooks = Hooks(after_create="touch ran", before_run="touch ran")
    workspace = await open_pull_workspace(git_env, source, setup="touch ran", verify="touch ran", hooks=hooks)
    await workspace.run_hook("before_run")
    await workspace.verify()
    diff = await workspace.read_diff()
    assert diff.patch is None and next(file for file in diff.files if file.path == "big").line_ranges == ((1, 20000),)
    await git_env.run_as_agent(workspace, "echo fixed > a")
    git_env.run_as_person(f"echo x > opencode.json; {commit}")
    await workspace.refresh()
    assert (await git_env.run_as_agent(workspace, "ls -A")).split() == [".git", "a", "b", "big", "real"]
    await git_env.publish_work(workspace)
    fork = git_env.directory / "alice/app.git"
    assert git_env.run_shell("git diff --name-only main~ main; git log --format=%s", fork).split() == [
        "a",
        "Ours",
        "Theirs",
        "Theirs",
        "Start",
    ]
    assert git_env.run_remote_git("log --all --format=%s") == "Start"


async def test_a_persons_branch_only_gains_commits(git_env):
    git_env.run_as_person(
        "git checkout -qb topic; echo theirs > c; git add .; git commit -m Theirs; git push origin topic"
    )
    workspace = await open_pull_workspace(git_env, PullSource(id="7", branch="topic", is_trusted=True))
    assert not (await workspace.commit("Ours")).changed
    await git_env.run_as_agent(workspace, "echo ours > a")
    await workspace.commit("Ours")
    git_env.run_as_person("echo amended > c; git commit -qa --amend -m Amended; git push -f origin topic")
    assert await workspace.push(lambda: True)
    assert git_env.run_remote_git("log --format=%s topic").split() == ["Ours", "Amended", "Start"]
    await git_env.run_as_agent(workspace, "git commit --amend -m Reworded")
    with pytest.raises(PublishRefused, match="never rewritten"):
        await workspace.check()
    await git_env.run_as_agent(workspace, "git reset --soft origin/topic; echo more > a")
    await workspace.commit("Ours")
    git_env.run_as_person("git push origin :topic")
    with pytest.raises(PublishRefused):
        await workspace.push(lambda: True)
    assert git_env.run_remote_git("branch --list topic") == ""
