"""Commit identity, sign-off, signatures and the pull request template, on real git."""

from dataclasses import replace

import pytest

from runtime.domain.errors import PublishRefused, SettingsError, WorkspaceError
from runtime.domain.model.settings import CommitSettings
from runtime.domain.ports.workspace import PublishPolicy, PullTemplate
from runtime.execution.git.signing import CommitSigner
from runtime.execution.git.templates import MAX_TEMPLATE_SIZE
from runtime.settings.references import ReferenceResolver
from tests.support.signing_keys import create_pgp_key, create_ssh_key

pytestmark = pytest.mark.anyio

IDENTITY = CommitSettings(name="Bot", email="bot@example.org", sign_off=True)
AS_PERSON = "GIT_COMMITTER_NAME=Person GIT_COMMITTER_EMAIL=bot@example.org"
"""A person who shares the fleet's account."""


@pytest.mark.parametrize("create_key", [create_ssh_key, create_pgp_key])
async def test_every_commit_of_the_fleet_and_agent_is_signed_and_signed_off_once(git_env, tmp_path, create_key):
    key, verify_options = create_key(tmp_path)
    spec = replace(git_env.build_spec(commit=IDENTITY), sign_commit=CommitSigner(key).sign_commit)
    workspace = await git_env.workspaces.open(spec)
    script = f"""
        echo 1 > c; git add .; {AS_PERSON} git commit -qm 'By a person'; git rev-parse HEAD
        git checkout -qb topic; echo 2 > d; git add .; git commit -qm 'By the agent' -m 'Refs: 1'; echo 3 > e
    """
    person_commit = (await git_env.run_as_agent(workspace, script)).strip()
    first = await workspace.commit("Left over")
    assert (await git_env.publish_work(workspace)).head == first.head

    log = git_env.run_remote_git(f"{verify_options} log --format='%s|%an|%cn|%ce|%(trailers:separator=;)' -2 item")
    assert log.splitlines() == [
        "Left over|Bot|Bot (Boardmate)|bot@example.org|Signed-off-by: Bot <bot@example.org>",
        "By the agent|Bot|Bot (Boardmate)|bot@example.org|Refs: 1;Signed-off-by: Bot <bot@example.org>",
    ]
    git_env.run_remote_git(f"{verify_options} verify-commit item item~1")
    assert git_env.run_remote_git("rev-parse item~2") == person_commit
    await git_env.run_as_agent(workspace, "git reset -q --soft origin/main; git commit -qm Squashed")
    with pytest.raises(PublishRefused, match="Person"):
        await workspace.commit("Ours")


async def test_a_bad_key_is_a_settings_error_and_no_part_of_a_key_is_pushed(git_env, tmp_path):
    locked, _ = create_ssh_key(tmp_path, passphrase="open sesame")
    for key, cause in (("~/.ssh/id_ed25519", "not a path"), (locked, "no passphrase"), (locked[:150], "be whole")):
        with pytest.raises(SettingsError, match=f"repos.app.commit.signing_key cannot be used: .*{cause}") as raised:
            await git_env.workspaces.check(git_env.build_spec(commit=CommitSettings(signing_key=key)).repo, None)
        assert key.splitlines()[-1] not in str(raised.value)
    with pytest.raises(WorkspaceError, match="only the fleet's own commits"):
        await CommitSigner(locked).sign_commit(b"tree 1\ncommitter Person <a@example.org> 1 +0000\n\nTheirs")
    references = ReferenceResolver({"KEY": locked}, secrets=True)
    references.resolve_value("$KEY", "repos.app.commit.signing_key", credential=True)
    workspace = await git_env.open_workspace(policy=PublishPolicy(secrets=references.secrets))
    await git_env.run_as_agent(workspace, f"echo {locked.splitlines()[4]} > notes")
    with pytest.raises(PublishRefused, match=r"credential .* is in notes"):
        await workspace.commit("Ours")


async def test_no_commit_of_unresolved_work_closes_its_item(git_env):
    workspace = await git_env.open_workspace()
    await git_env.run_as_agent(workspace, "echo 1 > c; git add .; git commit -qm 'Fixes #12'; echo 2 > d")
    await workspace.commit("Closes #12", closes_item=False)
    assert await workspace.push(lambda: True)
    assert git_env.run_remote_git("log --format=%s main..item").splitlines() == ["Closes item #12", "Fixes item #12"]


async def test_the_template_is_read_from_the_base_branch(git_env):
    workspace = await git_env.open_workspace()
    await git_env.publish_work(workspace, "echo Mine > PULL_REQUEST_TEMPLATE.md")
    assert (await workspace.refresh()).pull_template is None
    for script, expected in (
        ("mkdir docs; echo '## Why' > docs/Pull_Request_Template.MD", ("docs/Pull_Request_Template.MD", "## Why")),
        (
            "mkdir .github .gitea; ln -s ../a .gitea/pull_request_template.md; "
            f"yes | head -c {MAX_TEMPLATE_SIZE + 1} > .github/PULL_REQUEST_TEMPLATE",
            (".github/PULL_REQUEST_TEMPLATE", None),
        ),
        ("git rm -qr .github; echo Root > pull_request_template.yml", ("pull_request_template.yml", "Root")),
        (
            "D=.gitlab/merge_request_templates; mkdir -p $D; echo Bug > $D/Bug.md; echo Usual > $D/Default.md",
            (".gitlab/merge_request_templates/Default.md", "Usual"),
        ),
    ):
        git_env.push_as_person("main", script)
        assert (await workspace.refresh()).pull_template == PullTemplate(*expected)
