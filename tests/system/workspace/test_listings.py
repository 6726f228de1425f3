"""How often the remote's branches are listed."""

from unittest.mock import AsyncMock

import pytest

from runtime.execution.git import cache

pytestmark = pytest.mark.anyio


async def test_a_new_workspace_reuses_the_listing_of_its_branch_lookup_once(git_env, monkeypatch):
    monkeypatch.setattr(cache, "list_heads", list_heads := AsyncMock(wraps=cache.list_heads))
    monkeypatch.setattr(cache, "_MAX_LOOKUP_AGE", 600)
    assert not await git_env.workspaces.has_branch(spec := git_env.build_spec())
    workspace = await git_env.open_workspace()
    assert list_heads.await_count == 1

    git_env.run_as_person("git push origin main:item")
    await workspace.refresh()
    assert list_heads.await_count == 2
    assert await git_env.workspaces.has_branch(spec)
