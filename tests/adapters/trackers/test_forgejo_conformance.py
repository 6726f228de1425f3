import pytest

from adapters.trackers.forgejo import provider
from runtime.testing import conformance, forge_conformance
from tests.support.conformance import assert_conforms
from tests.support.gitea import Repo

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def scratch_repo(gitea):
    return Repo(gitea, private=True)


@pytest.mark.parametrize("name", conformance.CHECKS)
async def test_gitea_conforms(name, scratch_repo):
    async with scratch_repo.connect() as client:
        result = await conformance.run(name, conformance.Subject(client, provider.traits, provider.labels, timeout=60))
    assert_conforms("forgejo", result)


@pytest.mark.parametrize("name", forge_conformance.CHECKS)
async def test_gitea_conforms_as_a_forge(name, scratch_repo):
    async def push_file(branch, path, text):
        return scratch_repo.commit_file(path, text, branch, None if branch in scratch_repo.list_branches() else "main")

    async with scratch_repo.connect() as client:
        subject = forge_conformance.Subject(client, provider.traits, provider.labels, timeout=60, push_file=push_file)
        result = await forge_conformance.run(name, subject)
    assert result.outcome == "passed", result.detail
