"""A remote that refuses pushes pauses its repository."""

import anyio
import pytest

from actors.worker.handle import JobHandle
from actors.worker.pushing import push_branch
from runtime.agent.services import Mode
from runtime.control import actions, explanations, overview, requests
from runtime.domain.errors import PushForbidden, PushRejected, TrackerReadOnly
from runtime.domain.rules.remotes import PAUSE_EXPIRY, PROBE_INTERVAL
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    ask_person,
    edit_file,
    finish_turn,
    has_label,
    has_running_turns,
    list_claims,
    list_summaries,
)

FORBIDDEN = PushForbidden("git push failed: the repository is archived")
REJECTED = PushRejected("git push failed: pre-receive hook declined")
SETTINGS = 'concurrency = 1\ntrackers.main.poll_interval = "30s"'


class Remote:
    """Refuses every push with `error`, while that is set."""

    def __init__(self, harness, error):
        self.error, self.push_count, self._harness = error, 0, harness
        harness.script.on_push = self._receive_push
        harness.script.plan("*", edit_file)

    def _receive_push(self, branch):
        self.push_count += 1
        if self.error:
            del self._harness.script.remote[branch]
            raise self.error.with_traceback(None)
        self._harness.board.push(branch)


def find_announcements(harness, **filters):
    return harness.board.find("The repository app is paused", **filters)


def are_in_review(harness, items):
    return lambda: all(harness.board.item(item).has("agent/review") for item in items)


async def start_paused_fleet(harness, error, item_count=5):
    remote = Remote(harness, error)
    items = [harness.offer() for _ in range(item_count)]
    member = await harness.start(SETTINGS, repo=True)
    await harness.until(lambda: find_announcements(harness))
    await anyio.sleep(60)
    return remote, member, items


@pytest.mark.parametrize("error", [FORBIDDEN, REJECTED])
@virtual
async def test_a_pause_spends_nothing_survives_a_restart_and_ends_with_a_push(harness, error):
    remote, member, items = await start_paused_fleet(harness, error)
    worked = [item for item in items if harness.script.prompts(item)]
    run_count = len(harness.script.turns)
    assert len(worked) == (1 if error is FORBIDDEN else 3)
    assert all(job.attempt.failed_count == 0 and not job.attempt.failures for job in member.fleet.jobs)
    await anyio.sleep(1800)
    await member.kill()
    await member.start()
    await anyio.sleep(3600)
    assert len(harness.script.turns) == run_count and not list_claims(harness, items[-1])
    assert 6 * len(worked) < remote.push_count < 16 * len(worked)
    (announcement,) = find_announcements(harness)
    assert str(error) in announcement.body and "boardmate retry" in announcement.body

    remote.error = None
    await harness.until(are_in_review(harness, items), within=1500)
    assert sum(len(harness.script.prompts(item)) for item in worked) == run_count
    assert len(find_announcements(harness)) == len(find_announcements(harness, open=False)) == 1


@virtual
async def test_the_operator_is_told_once_and_can_retry_at_once(harness, monkeypatch):
    nudges = []
    monkeypatch.setattr("runtime.state.nudge_queue.NudgeQueue.add_nudge", lambda queue, nudge: nudges.append(nudge))
    remote, member, items = await start_paused_fleet(harness, FORBIDDEN)
    await anyio.sleep(3000)
    (nudge,) = nudges
    assert "archived" in nudge.body and "Unarchive" in nudge.body
    assert "Unarchive" in dict(overview._iterate_problems(member.fleet))["repo app"]
    for item in (items[0], items[-1]):
        summary = explanations.explain_item(member.fleet, member.fleet.boards["main"].mirror.entry(item)).summary
        assert "the repository app is paused" in summary and "archived" in summary
    remote.error = None
    await actions.retry_item(member.fleet, requests.Retry())
    await harness.until(are_in_review(harness, items), within=60)


@virtual
async def test_a_run_in_progress_finishes_and_replies_go_on(harness):
    async def edit_slowly(turn):
        await turn.work(300)
        await edit_file(turn)

    Remote(harness, FORBIDDEN)
    member = await harness.start("agents.IMP.concurrency = 2", repo=True)
    harness.script.plan(slow := harness.offer(), edit_slowly)
    await harness.until(has_running_turns(harness, slow))
    harness.offer()
    await harness.until(lambda: find_announcements(harness))
    harness.script.plan(other := harness.board.create("A question").id, finish_turn)
    harness.board.say(other, "/imp what do you think?")
    await harness.until(lambda: harness.said(other, "Finished"))
    await anyio.sleep(400)
    assert len(harness.script.prompts(slow)) == 1 and member.fleet.jobs.get_job(f"main/{slow}").delivery.is_verified


@virtual
async def test_rejections_that_differ_are_charged_and_pause_nothing(harness):
    def reject(branch):
        del harness.script.remote[branch]
        raise PushRejected(reasons[branch.rpartition("-")[2]])

    reasons = {harness.offer(): reason for reason in ("too large", "unsigned", "bad message")}
    harness.script.on_push = reject
    harness.script.plan("*", edit_file)
    await harness.start(repo=True)
    await harness.until(lambda: all(has_label(harness, item, "needs feedback")() for item in reasons))
    assert not find_announcements(harness)


@virtual
async def test_the_operator_can_let_an_agent_repair_rejected_work(harness):
    _, member, items = await start_paused_fleet(harness, REJECTED, item_count=3)
    run_count = len(harness.script.turns)
    harness.board.say(items[0], "Remove the archive.")
    await anyio.sleep(2 * PROBE_INTERVAL)
    assert len(harness.script.turns) == run_count
    await actions.retry_item(member.fleet, requests.Retry(items[0]))
    await harness.until(lambda: len(harness.script.turns) == run_count + 1, within=60)
    assert "Remove the archive." in harness.script.turns[-1].text


@virtual
async def test_when_its_item_is_closed_one_other_tests_the_remote(harness):
    remote, _, items = await start_paused_fleet(harness, FORBIDDEN)
    harness.board.close(items[0])
    await anyio.sleep(4 * PROBE_INTERVAL)
    assert [turn.item for turn in harness.script.turns] == items[:2]
    remote.error = None
    await harness.until(are_in_review(harness, items[1:]), within=1500)
    assert len(find_announcements(harness)) == len(find_announcements(harness, open=False)) == 1


@virtual
async def test_a_pause_that_nothing_can_test_expires(harness):
    _, _, (item,) = await start_paused_fleet(harness, FORBIDDEN, item_count=1)
    harness.board.close(item)
    await harness.until(lambda: find_announcements(harness, open=False), within=PAUSE_EXPIRY * 1.05)


@virtual
async def test_a_pause_by_unfinished_work_ends_when_that_work_goes_on(harness):
    remote = Remote(harness, FORBIDDEN)
    harness.script.plan("*", ask_person, edit_file)
    member = await harness.start(SETTINGS, repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(10)
    harness.script.turns[0].files["draft.txt"] = "text"
    handle = JobHandle(member.fleet, member.fleet.jobs.get_job(f"main/{item}"))
    workspace = await handle.binding.workspaces.find_existing(handle.build_workspace_spec())
    with pytest.raises(PushForbidden):
        await push_branch(handle, workspace, await workspace.commit("Work in progress"), lambda: True)
    harness.board.say(item, "Redis.")
    await harness.until(lambda: harness.said(item, "Suspended: the repository app is paused"))
    remote.error = None
    await harness.until(are_in_review(harness, [item]), within=PROBE_INTERVAL + 60)
    await harness.until(lambda: find_announcements(harness, open=False))


@virtual
async def test_a_push_that_sends_nothing_does_not_end_the_pause(harness):
    remote = Remote(harness, None)
    member = await harness.start(SETTINGS, repo=True)
    harness.script.plan(published := harness.offer(), edit_file, finish_turn)
    await harness.until(are_in_review(harness, [published]))
    remote.error = FORBIDDEN
    harness.offer()
    await harness.until(lambda: find_announcements(harness))
    harness.board.say(published, "/imp is this all?")
    await harness.until(lambda: harness.said(published, "Suspended"))
    await actions.retry_item(member.fleet, requests.Retry(published))
    await harness.until(lambda: len(list_summaries(harness, published)) == 2)
    await anyio.sleep(60)
    assert len(find_announcements(harness)) == len(find_announcements(harness, open=True)) == 1


@virtual
async def test_a_single_pass_ends_while_the_repository_is_paused(harness):
    Remote(harness, FORBIDDEN)
    harness.offer()
    member = await harness.create_member(SETTINGS, repo=True).start(Mode(once=True))
    await harness.until(lambda: not member.running)
    assert len(harness.script.turns) == 1


@virtual
async def test_an_archived_tracker_and_remote_cost_nothing_and_lose_nothing(harness, monkeypatch):
    async def refuse_writes(verb):
        if remote.error and verb in ("comment", "edit_comment", "create"):  # Gitea still takes updates
            raise TrackerReadOnly("acme/app is archived.")

    async def archive_then_edit(turn):
        remote.error = FORBIDDEN
        await edit_file(turn)

    nudges = []
    monkeypatch.setattr(
        "runtime.state.nudge_queue.NudgeQueue.add_nudge", lambda queue, nudge: nudges.append(nudge.title)
    )
    remote = Remote(harness, None)
    items = [harness.offer() for _ in range(5)]
    harness.script.plan(items[0], archive_then_edit)
    harness.script.plan("OPS", finish_turn)
    member = harness.create_member(f'{SETTINGS}\nagents.OPS.schedule = "30 * * * *"', repo=True)
    member.request_hook = refuse_writes
    await member.start()
    await anyio.sleep(4000)
    assert len(harness.script.turns) == 1 and not list(member.fleet.store.failed)
    assert sorted(nudges) == ["The repository app is paused", "The tracker main is read-only"]
    assert "unarchived" in dict(overview._iterate_problems(member.fleet))["main: writes"]
    remote.error = None
    await harness.until(are_in_review(harness, items), within=1500)
    assert [len(harness.script.prompts(item)) for item in items] == [1] * 5
    assert not find_announcements(harness, open=True) and not dict(overview._iterate_problems(member.fleet))
