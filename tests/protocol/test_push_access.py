"""A credential that cannot push or open pull requests is refused before a run is paid for."""

import anyio
import pytest

from runtime.agent.services import Mode
from runtime.agent.startup import check_repos
from runtime.domain.errors import (
    PushForbidden,
    Rejected,
    RemoteUnavailable,
    SettingsError,
    Unauthorized,
    WorkspaceError,
)
from runtime.domain.rules.remotes import PROBE_INTERVAL
from runtime.testing import scripted
from runtime.testing.harness import virtual
from runtime.testing.memory import ForgeClient
from tests.protocol.agent_scripts import edit_file, has_label

FORBIDDEN = PushForbidden("git push failed: error: 403")


@pytest.fixture
def remote(monkeypatch):
    class Remote:
        error, probe_count = None, 0

    async def check_push_access(source, repo, authorization):
        Remote.probe_count += 1
        if Remote.error:
            raise Remote.error.with_traceback(None)

    monkeypatch.setattr(scripted._WorkspaceSource, "check_push_access", check_push_access)
    return Remote


@pytest.fixture
def pull_errors(monkeypatch):
    """Maps a repository's id to the error that the test of opening a pull request there raises."""
    errors = {}

    async def check_pull_access(client):
        if error := errors.get(client.repository_id):
            raise error.with_traceback(None)

    monkeypatch.setattr(ForgeClient, "check_pull_access", check_pull_access)
    return errors


@pytest.mark.parametrize("cause", ["error: 403", "lacks Pull requests"])
@virtual
async def test_start_up_names_the_refusal_and_the_key(harness, remote, pull_errors, cause):
    if cause == "error: 403":
        remote.error = FORBIDDEN
    else:
        pull_errors[""] = Unauthorized("The token lacks Pull requests: write.")
    member = await harness.start(repo=True)
    with pytest.raises(ExceptionGroup) as raised:
        await check_repos(member.fleet)
    assert raised.group_contains(SettingsError, match=rf"repos.app .*{cause}.*trackers.main.api_key.*require_push")


@pytest.mark.parametrize(
    ("settings", "mode"),
    [("repos.app.require_push = false", None), ('agents.IMP.schedule = "0 9 * * *"', None), ("", Mode(dry_run=True))],
)
@virtual
async def test_a_fleet_that_only_reads_is_not_tested(harness, remote, settings, mode):
    remote.error = FORBIDDEN
    harness.offer()
    await check_repos((await harness.create_member(settings, repo=True).start(mode)).fleet)
    await anyio.sleep(60)
    assert remote.probe_count == 0
    assert bool(harness.script.turns) == ("require_push" in settings)


@pytest.mark.parametrize("error_type", [RemoteUnavailable, WorkspaceError])
@virtual
async def test_an_outage_does_not_stop_start_up_and_one_success_serves_every_item(harness, remote, error_type):
    remote.error = error_type("git push failed: error: 503")
    harness.script.plan("*", edit_file)
    member = await harness.start(repo=True)
    await check_repos(member.fleet)
    assert "503" in member.fleet.problems["repo app"]
    remote.error, remote.probe_count = None, 0
    await check_repos(member.fleet)
    items = [harness.offer() for _ in range(3)]
    for item in items:
        await harness.until(has_label(harness, item, "agent/review"))
    assert remote.probe_count == 1


@virtual
async def test_a_refusing_repository_is_paused_before_its_first_run(harness, remote, pull_errors):
    for name in ("app", "site", "docs"):
        harness.board.add_repository(name)
    pull_errors |= dict.fromkeys(("", "101"), Rejected("Pull requests are disabled."))
    harness.script.plan("*", edit_file)
    refused, accepted = harness.offer(repository_id="101"), harness.offer(repository_id="102")
    member = await harness.start('trackers.main.poll_interval = "60s"\n[repos.all]\nforge = "main"')
    await check_repos(member.fleet)  # the coordination repository need not take pull requests
    await harness.until(has_label(harness, accepted, "agent/review"))
    await anyio.sleep(3 * PROBE_INTERVAL)
    (announcement,) = harness.board.find("site is paused")
    assert "Pull requests are disabled" in announcement.body and not harness.script.prompts("site#1")
    assert all(job.attempt.failed_count == 0 for job in member.fleet.jobs)
    pull_errors.clear()
    await harness.until(has_label(harness, refused, "agent/review"), within=3 * PROBE_INTERVAL)
    assert len(harness.script.prompts("site#1")) == 1
