"""What the publish gate refuses or holds, on real git."""

import os

import anyio
import pytest

from runtime.domain.errors import PublishRefused, PushForbidden, PushRejected, WorkspaceError
from runtime.domain.model.settings import Hooks
from runtime.domain.ports.workspace import PublishPolicy
from runtime.execution.publish import findings
from tests.system.workspace.conftest import SECRET

pytestmark = pytest.mark.anyio

WORKFLOW = "mkdir -p .github/workflows; echo {} > .github/workflows/ci.yml"


def write_hook(name, script):
    return f"printf '#!/bin/sh\\n{script}\\n' > {name}; chmod +x {name}"


@pytest.mark.parametrize(
    ("script", "location"),
    [
        (f"echo key={SECRET} > settings.ini", "settings.ini"),
        (f"echo {SECRET} > old; git add .; git commit -qm One; git rm -q old; echo 1 > new", "old"),
        (f"echo 1 > new; git add .; git commit -qm 'Use {SECRET}'", "the message of commit"),
        (f"touch {SECRET}.txt", "a file's name"),
        (f"echo user:{SECRET} | base64 > secret.yaml", "secret.yaml"),
        (f"echo {SECRET} | iconv -t UTF-16 > notes.txt", "notes.txt"),
        (f"(head -c 65530 /dev/urandom; echo {SECRET}) > dump.bin", "dump.bin"),
    ],
)
@pytest.mark.parametrize("is_finished", [True, False])
async def test_a_credential_reaches_neither_the_remote_nor_the_shared_cache(git_env, script, location, is_finished):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, script)
    with pytest.raises(PublishRefused, match=f"credential .* is in {location}") as raised:
        await workspace.commit("Ours", is_finished)
    assert SECRET not in str(raised.value)
    assert await workspace.push(lambda: True)
    assert git_env.run_remote_git("branch --list item") == ""
    assert (
        await git_env.run_as_agent(
            await git_env.open_workspace("13", "other"), "git cat-file --batch-all-objects --batch-check | wc -l"
        )
        == "3"
    )


async def test_the_remedy_of_a_refusal_works(git_env):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, f"echo two > a; echo {SECRET} > .env; git add .; git commit -qm Mine")
    with pytest.raises(PublishRefused) as raised:
        await workspace.check()
    await git_env.publish_work(workspace, f"{str(raised.value).split('`')[1]}; echo .env > .gitignore")
    assert git_env.run_remote_git("ls-tree --name-only item").split() == [".gitignore", "a", "b"]
    assert SECRET not in git_env.read_remote_objects()


@pytest.mark.parametrize("base_script", ["echo theirs > c", "echo theirs > a"])
async def test_the_remedy_keeps_a_merge_of_the_base(git_env, base_script):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("main", f"{base_script}; echo theirs > b")
    await workspace.refresh(merge_base=True)
    await git_env.run_as_agent(workspace, f"echo both > a; echo {SECRET} > .env; git add .; git commit -qm Mine")
    with pytest.raises(PublishRefused) as raised:
        await workspace.check()
    await git_env.publish_work(workspace, f"{str(raised.value).split('`')[1]}; rm .env")
    assert git_env.run_remote_git("diff --name-only main...item") == "a"


async def test_a_value_that_the_base_has_is_no_leak(git_env):
    git_env.push_as_person("main", "echo 'password: postgres' > compose.yml")
    await git_env.publish_work(
        await git_env.open_workspace(policy=PublishPolicy(secrets=["postgres"])), "echo postgres > a"
    )
    assert git_env.run_remote_git("show item:a") == "postgres"


@pytest.mark.parametrize("token", ["original-0123456789abcdef", "renewed-0123456789abcdef"])
async def test_a_token_of_a_login_file_is_refused(git_env, token):
    workspace = await git_env.open_workspace(policy=PublishPolicy(login_files=[".agent"]))
    for home, value in ((git_env.directory / "me", "original"), (workspace.process_context.home, "renewed")):
        (home / ".agent").mkdir(parents=True)
        (home / ".agent/auth.json").write_text(f'{{"access": "{value}-0123456789abcdef"}}')
        (home / ".agent/settings.json").write_text('{"model": "some-model-20260101-large"}')
    await git_env.publish_work(workspace, "echo some-model-20260101-large > a")
    with pytest.raises(PublishRefused, match="login file is in b"):
        await git_env.publish_work(workspace, f"echo {token} > b")


async def test_an_approval_covers_one_content_of_a_protected_path(git_env):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, WORKFLOW.format("first"))
    await workspace.check()
    approval = (await workspace.commit("Ours")).approval
    assert ".github/workflows/ci.yml" in approval.description and "+first" in approval.description
    with pytest.raises(PublishRefused, match="approval"):
        await workspace.push(lambda: True)
    workspace = await git_env.open_workspace(policy=PublishPolicy(approved=approval.changes))
    assert await workspace.push(lambda: True)
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "git reset -q --soft origin/main; git commit -qm Squashed")
    await git_env.run_as_agent(workspace, WORKFLOW.format("second"))
    assert (await workspace.commit("Ours")).approval.changes != approval.changes
    assert git_env.run_remote_git("log --format=%s item").split() == ["Squashed", "Start"]


@pytest.mark.parametrize(
    "script",
    [
        "git rm -q .github/workflows/ci.yml",
        "chmod +x .github/workflows/ci.yml",
        "mkdir -p .GitHub/Workflows; echo 1 > .GitHub/Workflows/new.yml",
        "mkdir -p other/workflows; echo 1 > other/workflows/ci.yml; ln -s other .gitea",
        f"{WORKFLOW.format('other')}; git commit -qam One; git revert --no-edit HEAD; echo two > a",
        "git reset -q --hard HEAD^; echo two > a; git commit -qam Mine; git merge -q -s ours origin/main",
    ],
)
async def test_every_kind_of_change_to_a_protected_path_needs_approval(git_env, script):
    git_env.push_as_person("main", WORKFLOW.format("theirs"))
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, script)
    assert "protected" in (await workspace.commit("Ours")).approval.description


async def test_merging_a_protected_change_of_the_base_needs_no_approval(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("main", f"{WORKFLOW.format('theirs')}; mkdir dist; echo 1 > dist/app.js")
    await workspace.refresh(merge_base=True)
    assert (await git_env.publish_work(workspace)).approval is None
    assert git_env.run_remote_git("diff --name-only main item") == "a"


@pytest.mark.parametrize("script", [WORKFLOW.format("old"), "rm .github/workflows/new.yml"])
async def test_undoing_a_protected_change_of_the_base_needs_approval(git_env, script):
    git_env.push_as_person("main", WORKFLOW.format("old"))
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("main", f"{WORKFLOW.format('changed')}; echo 1 > .github/workflows/new.yml")
    await workspace.refresh(merge_base=True)
    await git_env.run_as_agent(workspace, script)
    assert (await workspace.commit("Ours")).approval


async def test_an_oversized_file_is_refused_before_the_push(git_env, monkeypatch):
    monkeypatch.setattr(findings, "MAX_FILE_SIZE", 1 << 20)
    workspace = await git_env.open_workspace()
    with pytest.raises(PublishRefused, match=r"larger than 1 MiB: big\.bin"):
        await git_env.publish_work(workspace, "echo two > a; head -c 1048577 /dev/zero > big.bin")
    await git_env.publish_work(workspace, "rm big.bin")


async def test_the_fleets_commit_is_not_kept_after_the_remote_refuses_it(git_env):
    workspace = await git_env.open_workspace()
    script = "read old new ref; ! git rev-list --objects $new | grep big.bin"
    git_env.run_shell(write_hook("hooks/pre-receive", script), git_env.remote)
    with pytest.raises(PushRejected, match=r"big\.bin"):
        await git_env.publish_work(workspace, "echo two > a; echo huge > big.bin")
    await workspace.refresh()
    await git_env.publish_work(workspace, "rm big.bin")
    assert git_env.run_remote_git("log --format=%s item").split() == ["Ours", "Start"]


async def test_a_ref_that_the_remote_cannot_create_is_a_rejection_and_no_outage(git_env):
    git_env.run_as_person("git push origin main:item/other")
    with pytest.raises(PushRejected, match="item/other"):
        await git_env.publish_work(await git_env.open_workspace(), "echo two > a")


async def test_a_rule_against_every_push_raises_push_forbidden(git_env):
    workspace = await git_env.open_workspace()
    git_env.run_shell(
        write_hook("hooks/pre-receive", "echo Not allowed to push to protected branch; exit 1"), git_env.remote
    )
    with pytest.raises(PushForbidden):
        await git_env.publish_work(workspace, "echo two > a")


async def test_the_fleets_commit_is_not_kept_after_verify_fails(git_env):
    workspace = await git_env.open_workspace(verify="echo formatted >> a; touch report.xml; test ! -e .env")
    await git_env.run_as_agent(
        workspace, "echo two > a; echo private > .env; echo '*.log' > .gitignore; echo 1 > x.log; git add -f x.log"
    )
    await workspace.commit("Ours")
    with pytest.raises(WorkspaceError, match="verify exited"):
        await workspace.verify()
    await git_env.publish_work(workspace, "echo .env >> .gitignore")
    assert git_env.run_remote_git("ls-tree --name-only item").split() == [".gitignore", "a", "b", "x.log"]
    assert git_env.run_remote_git("show item:a") == "two\nformatted"
    assert "private" not in git_env.read_remote_objects()


async def test_the_repositorys_hooks_run_for_the_fleets_commit(git_env):
    script = "! git diff --cached --name-only | grep .env || exit 1; grep -q done a || { echo done >> a; exit 1; }"
    workspace = await git_env.open_workspace(hooks=Hooks(after_create=write_hook(".git/hooks/pre-commit", script)))
    await git_env.run_as_agent(workspace, "echo two > a; echo private > .env")
    for is_finished in (True, False):
        with pytest.raises(WorkspaceError, match=r"hooks, exited with 1:\n\.env"):
            await workspace.commit("Ours", is_finished)
    await git_env.publish_work(workspace, "echo .env > .gitignore")
    assert git_env.run_remote_git("show item:a") == "two\ndone"
    assert "private" not in git_env.read_remote_objects()


async def test_a_hook_checks_uncommitted_files_during_a_merge(git_env):
    script = "! git diff --cached --name-only | grep .env"
    workspace = await git_env.open_workspace(hooks=Hooks(after_create=write_hook(".git/hooks/pre-commit", script)))
    await git_env.publish_work(workspace, "echo two > a")
    git_env.push_as_person("main", "echo theirs > a")
    await workspace.refresh(merge_base=True)
    git_env.push_as_person("item", "echo theirs > b")
    with pytest.raises(WorkspaceError, match="hooks, exited"):
        await git_env.publish_work(workspace, "echo both > a; echo private > .env")
    await git_env.publish_work(workspace, "rm .env")
    assert git_env.run_remote_git("diff --name-only main...item").split() == ["a", "b"]
    assert git_env.run_remote_git("rev-list item..main") == ""


async def test_a_commit_message_hook_refuses_finished_work_only(git_env):
    workspace = await git_env.open_workspace(
        hooks=Hooks(after_create=write_hook(".git/hooks/commit-msg", "grep ^feat: $1"))
    )
    await git_env.run_as_agent(workspace, "echo two > a")
    with pytest.raises(WorkspaceError, match=r"The message was 'Ours'.*commit the work yourself"):
        await workspace.commit("Ours")
    assert (await workspace.commit("Work in progress", is_finished=False)).changed


@pytest.mark.parametrize("source", ["verify", "hook"])
async def test_a_formatters_changes_are_published(git_env, source):
    hook = write_hook(".git/hooks/pre-commit", "echo formatted > a") if source == "hook" else ""
    workspace = await git_env.open_workspace(
        hooks=Hooks(after_create=hook), verify="" if hook else "echo formatted > a"
    )
    await git_env.run_as_agent(workspace, "echo two > a")
    await workspace.commit("Ours")
    await workspace.verify()
    await git_env.publish_work(workspace)
    assert git_env.run_remote_git("show item:a") == "formatted"
    assert git_env.run_remote_git("log --format=%s item").split() == ["Ours", "Start"]


async def test_a_file_that_attributes_would_convert_is_not_a_change(git_env):
    git_env.push_as_person("main", r"printf 'one\r\n' > Jenkinsfile")
    git_env.run_as_person(
        "echo '* text eol=lf' > .gitattributes; git add .gitattributes; git commit -m Rule; git push origin main"
    )
    assert not (await git_env.publish_work(await git_env.open_workspace(), "touch Jenkinsfile")).changed


async def test_a_file_moved_to_a_directory_named_build_is_not_an_artifact(git_env):
    await git_env.publish_work(await git_env.open_workspace(), "mkdir -p src/build; git mv a src/build/a")
    assert git_env.run_remote_git("ls-tree -r --name-only item").split() == ["b", "src/build/a"]


async def test_artifacts_are_reported_once_and_committed_only_by_the_agent(git_env):
    git_env.push_as_person("main", "mkdir build; echo 1 > build/tracked.sh")
    workspace = await git_env.open_workspace()
    directories = "dist web/node_modules/x __pycache__ src/target build"
    await git_env.run_as_agent(workspace, f"for d in {directories}; do mkdir -p $d; echo 1 > $d/new; done; git add -A")
    with pytest.raises(PublishRefused, match=r"not be committed: dist/, src/target/, web/node_modules/\."):
        await workspace.check()
    await workspace.check()
    await git_env.run_as_agent(workspace, "git add src")
    with pytest.raises(PublishRefused, match=r"not be committed: src/target/\. .* staging is not enough"):
        await workspace.check()
    committed = await git_env.publish_work(workspace, "git add src; git commit -qm Source")
    assert committed.artifacts == ("dist/", "web/node_modules/")
    assert git_env.run_remote_git("diff --name-only main item").split() == ["build/new", "src/target/new"]
    assert await git_env.list_unpublished() == ["Uncommitted build output: dist/"]


async def test_a_hooks_changes_are_not_attributed_to_the_agent(git_env):
    hooks = Hooks(after_create="echo lock >> a; mkdir node_modules; touch node_modules/x new", before_run="rm -f b")
    workspace = await git_env.open_workspace(hooks=hooks)
    await workspace.run_hook("before_run")
    await workspace.check()
    assert not (await git_env.publish_work(workspace)).changed
    assert await git_env.list_unpublished() == [""]
    await git_env.run_as_agent(workspace, "git add a; touch -d tomorrow new")
    with pytest.raises(PublishRefused, match=r"not be committed: a, new\."):
        await workspace.check()
    assert not (await git_env.publish_work(workspace)).changed
    await git_env.publish_work(workspace, "echo mine >> a")
    assert git_env.run_remote_git("diff --name-only main item") == "a"


async def test_changes_of_an_interrupted_verify_are_not_committed(git_env):
    workspace = await git_env.open_workspace(verify="touch report.xml; sleep 170")
    await git_env.run_as_agent(workspace, "echo two > a")
    await workspace.commit("Ours")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(workspace.verify)
        while not (workspace.process_context.workspace / "report.xml").exists():
            await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    git_env.restart_fleet()
    await git_env.publish_work(await git_env.open_workspace())
    assert git_env.run_remote_git("diff --name-only main item") == "a"


async def test_closing_keywords_in_commit_messages_are_neutralized(git_env):
    workspace = await git_env.open_workspace()
    script = "git switch -qc side; echo two > a; git commit -qam 'Does not fix #1. Fixes #12'; echo two > b"
    await git_env.run_as_agent(workspace, script)
    await workspace.check()
    await workspace.commit("Close #2 first")
    assert await workspace.push(lambda: True)
    expected = ["Close item #2 first", "Does not fix item #1. Fixes #12", "Start"]
    assert git_env.run_remote_git("log --format=%s item").splitlines() == expected
    assert await workspace.remove()


async def test_paths_that_are_not_utf8_are_published_and_named(git_env):
    workspace = await git_env.open_workspace(hooks=Hooks(after_create=r"touch $(printf 'hook\351')"))
    await git_env.publish_work(workspace, r"echo 1 > $(printf 'caf\351')")
    assert git_env.run_remote_git("diff --name-only main item") == r'"caf\351"'
    (workspace.process_context.workspace / os.fsdecode(b"key\xe9")).write_text(SECRET)
    with pytest.raises(PublishRefused, match=r"is in key\\udce9"):
        await workspace.check()
