"""The remote branch takes precedence, and the agent may rewrite only the fleet's own commits."""

import pytest

from runtime.domain.errors import PublishRefused, RemoteUnavailable, WorkspaceError
from runtime.domain.ports.workspace import PublishPolicy
from runtime.execution.git.remote import DirectRemote

pytestmark = pytest.mark.anyio

ADD_CUSTOMER_DATA = "echo two > a; echo 'rows of customer data' > customers.sql"
FORCE_PUSH_REMOVAL = (
    "git fetch -q; git checkout -qB item origin/item; git rm -q customers.sql; git commit --amend -m Clean;"
    "git push -f origin item"
)
SQUASH = "git reset -q --soft origin/main; git commit -qm Squashed"


def list_subjects(git_env, branch="item"):
    return git_env.run_remote_git(f"log --format=%s {branch}").splitlines()


async def test_a_squash_is_pushed_when_the_agent_finishes_and_not_before(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    await git_env.publish_work(workspace, "echo two > b")
    await git_env.run_as_agent(workspace, f"git branch backup; {SQUASH}")
    with pytest.raises(PublishRefused, match="only when it finishes"):
        await workspace.commit("Ours", is_finished=False)
    await git_env.publish_work(workspace)
    assert list_subjects(git_env) == ["Squashed", "Start"]
    assert await workspace.remove()


@pytest.mark.parametrize("has_moved_again", [False, True])
async def test_a_persons_commit_is_never_rewritten(git_env, has_moved_again):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("item", "echo theirs > b")
    await workspace.refresh()
    if has_moved_again:
        git_env.push_as_person("item", "echo theirs > c")
    tip = git_env.run_remote_git("rev-parse item")
    with pytest.raises(PublishRefused, match=r"drops a person's commits: \w+ \(Person\).*git merge origin/item"):
        await git_env.publish_work(workspace, "git reset -q --hard HEAD^; echo new > d")
    await git_env.publish_work(workspace, "git merge -q origin/item")
    assert tip in git_env.run_remote_git("rev-list item")
    assert git_env.run_remote_git("show item:b item:d") == "theirs\nnew"


async def test_the_agent_is_notified_when_a_concurrent_push_undoes_its_rewrite(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("item", "echo theirs > b")
    await git_env.run_as_agent(workspace, SQUASH)
    with pytest.raises(PublishRefused, match="history was not rewritten"):
        await workspace.check()
    await workspace.check()


@pytest.mark.parametrize("stage", ["run", "commit", "push"])
@pytest.mark.parametrize(
    "script", ["echo new > c", "echo new > c; git add c; git commit -qm Mine", f"echo new > c; {SQUASH}"]
)
async def test_content_that_a_person_removed_is_not_pushed_again(git_env, stage, script):
    workspace, pending_scripts = await git_env.open_workspace(), [FORCE_PUSH_REMOVAL]
    await git_env.publish_work(workspace, ADD_CUSTOMER_DATA)

    def remove_at(current_stage):
        if current_stage == stage and pending_scripts:
            git_env.run_as_person(pending_scripts.pop())
        return True

    await git_env.run_as_agent(workspace, script)
    remove_at("run")
    await workspace.commit("Ours")
    remove_at("commit")
    assert await workspace.push(lambda: remove_at("push"))
    assert git_env.run_remote_git("log --format=%s item -- customers.sql") == ""
    assert git_env.run_remote_git("show item:a item:c") == "two\nnew"
    assert list_subjects(git_env)[-2:] == ["Clean", "Start"]


async def test_a_branch_that_is_rewound_just_before_a_fast_forward_stays_rewound(git_env):
    workspace = await git_env.open_workspace()
    first = await git_env.publish_work(workspace, "echo two > b")
    await git_env.publish_work(workspace, ADD_CUSTOMER_DATA)
    await git_env.run_as_agent(workspace, "echo new > c")
    await workspace.commit("Ours")
    rewinds = [f"update-ref refs/heads/item {first.head}"]
    assert await workspace.push(lambda: not rewinds or not git_env.run_remote_git(rewinds.pop()))
    assert git_env.run_remote_git("ls-tree --name-only item").split() == ["a", "b", "c"]


async def test_a_commit_removed_from_the_base_is_not_pushed_with_the_branch(git_env):
    git_env.push_as_person("main", ADD_CUSTOMER_DATA)
    workspace = await git_env.open_workspace()
    git_env.run_as_person("git push -f origin main^:main")
    await git_env.publish_work(workspace, "echo new > c; git add c; git commit -qm Mine")
    assert list_subjects(git_env) == ["Mine", "Start"]
    assert await workspace.remove()


@pytest.mark.parametrize("script", ["echo more >> customers.sql", "git mv customers.sql data.sql"])
async def test_work_on_a_removed_file_waits_for_a_person(git_env, script):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, ADD_CUSTOMER_DATA)
    await git_env.run_as_agent(workspace, script)
    git_env.run_as_person(FORCE_PUSH_REMOVAL)
    for refusal in ("do not bring back", "what a person removed"):
        with pytest.raises(PublishRefused, match=refusal):
            await workspace.check()
    await workspace.check()
    approval = (await workspace.commit("Ours")).approval
    assert "customer data" not in approval.description
    with pytest.raises(PublishRefused, match="what a person removed"):
        await workspace.push(lambda: True)
    assert list_subjects(git_env) == ["Clean", "Start"]
    assert await (await git_env.open_workspace(policy=PublishPolicy(approved=approval.changes))).push(lambda: True)
    assert list_subjects(git_env) == ["Ours", "Clean", "Start"]


async def test_a_push_whose_reply_was_lost_counts_as_pushed(git_env, monkeypatch):
    workspace, push = await git_env.open_workspace(), DirectRemote.push

    async def lose_reply(*arguments):
        await push(*arguments)
        raise RemoteUnavailable("timed out")

    monkeypatch.setattr(DirectRemote, "push", lose_reply)
    with pytest.raises(RemoteUnavailable):
        await git_env.publish_work(workspace, ADD_CUSTOMER_DATA)
    monkeypatch.setattr(DirectRemote, "push", push)
    git_env.run_as_person(FORCE_PUSH_REMOVAL)
    git_env.restart_fleet()
    await git_env.publish_work(await git_env.open_workspace(), "echo new > c")
    assert list_subjects(git_env) == ["Ours", "Clean", "Start"]


@pytest.mark.parametrize("merge", ["merge --squash origin/item", "merge --no-ff --no-commit origin/item"])
@pytest.mark.parametrize("is_new_workspace", [False, True])
async def test_work_after_a_merge_starts_from_the_current_base(git_env, merge, is_new_workspace):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("item", "echo theirs > b")
    git_env.push_as_person("main", f"git {merge}")
    git_env.push_as_person("main", "echo later > a")
    workspace = await git_env.open_workspace("13" if is_new_workspace else "12")
    await workspace.refresh()
    await git_env.publish_work(workspace, "echo new > c")
    assert git_env.run_remote_git("rev-parse item^") == git_env.run_remote_git("rev-parse main")


async def test_reverting_all_work_updates_the_remote_branch(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    committed = await git_env.publish_work(workspace, "echo one > a")
    assert committed.reverts_branch and not committed.changed
    assert git_env.run_remote_git("diff main item") == ""


async def test_a_conflict_without_markers_is_never_resolved_by_a_push_of_unfinished_work(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, r"printf 'one\0' > image")
    git_env.push_as_person("item", r"printf 'theirs\0' > image")
    await git_env.run_as_agent(workspace, r"printf 'ours\0' > image")
    for _ in range(2):
        with pytest.raises(PublishRefused, match="image"):
            await workspace.commit("Ours", is_finished=False)
    assert (await workspace.refresh()).conflicts == ("image",)


async def test_work_is_not_moved_to_an_unrelated_repository(git_env):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "echo mine > c")
    git_env.run_as_person("git checkout -q --orphan other; git commit -qm Other; git push -f origin other:main")
    with pytest.raises(WorkspaceError, match="shares no history"):
        await workspace.commit("Ours")
    assert await git_env.run_as_agent(await git_env.open_workspace(), "git log --format=%s; echo *") == "Other\na b"
    assert await git_env.list_unpublished() == ["", "Changed files: c"]


async def test_aborting_the_fleets_merge_keeps_other_uncommitted_work(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("item", "echo theirs > a")
    await git_env.run_as_agent(workspace, "echo ours > a; git commit -qam Mine; echo edited > b; echo new > c")
    with pytest.raises(PublishRefused, match="conflicts in a"):
        await workspace.check()
    assert await git_env.run_as_agent(workspace, "git merge --abort; cat a b c") == "ours\nedited\nnew"


async def test_a_persons_file_does_not_overwrite_an_artifact_of_the_same_name(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("item", "mkdir build; echo theirs > build/Dockerfile")
    await git_env.run_as_agent(workspace, "mkdir build; echo ours > build/Dockerfile")
    assert (await workspace.refresh()).conflicts == ("build/Dockerfile",)


async def test_a_change_that_differs_only_in_indentation_is_not_a_merge(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo '    code' >> a")
    git_env.push_as_person("main", "echo 'code' >> a")
    await git_env.publish_work(workspace, "echo new > c")
    assert git_env.run_remote_git("show item:a") == "one\n    code"


async def test_work_on_an_empty_remote_joins_its_first_commit(git_env):
    git_env.run_remote_git("update-ref -d refs/heads/main")
    workspace = await git_env.open_workspace()
    git_env.run_as_person("git push origin main")
    await git_env.publish_work(workspace, "echo new > c; git add c; git commit -qm Mine")
    assert git_env.run_remote_git("diff --name-only main item") == "c"
