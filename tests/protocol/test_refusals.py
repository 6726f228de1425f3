"""A request that the tracker keeps refusing is reported once, repeated slowly, and stops nothing else."""

import inspect
from collections import Counter

import anyio
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from runtime.api import Attachment, Draft, LabelNotFound, NotFound, Rejected, UnexpectedReply
from runtime.control.explanations import explain_item
from runtime.domain.ports import forge, tracker
from runtime.testing import harness as harness_module
from runtime.testing.harness import virtual
from runtime.tracker.refusals.history import RETRY_INTERVAL
from runtime.tracker.refusals.verbs import OTHER_METHODS, VERBS
from tests.protocol.agent_scripts import edit_file
from tests.support.complete_client import IdentityPorts

REASON = "The token lacks a scope."
REPORTED_VERBS = [name for name, verb in VERBS.items() if verb.report_threshold]
SLOW_POLLS = '[trackers.main]\npoll_interval = "30s"\n'


@pytest.fixture(autouse=True)
def add_identity_ports(monkeypatch):
    monkeypatch.setattr(harness_module, "_Client", type("Client", (IdentityPorts, harness_module._Client), {}))


@pytest.fixture
def logs():
    with capture_logs() as entries:
        yield entries


def count_reports(logs):
    """Return the numbers of log lines and of nudges that give `REASON`. Without a target, a nudge is logged."""
    lines = [each["event"] for each in logs if each["log_level"] in ("warning", "error") and REASON in each["event"]]
    nudges = [line for line in lines if line.startswith("Needs you")]  # an item that is held has its own
    return len(lines) - len(nudges), sum("The fleet cannot" in nudge for nudge in nudges)


def refuse_verbs(member, *verbs, error_type=Rejected):
    refusal_counts = Counter()

    async def refuse(verb):
        if verb in verbs:
            refusal_counts[verb] += 1
            raise error_type(REASON)

    member.request_hook = refuse
    return refusal_counts


def list_problems(member):
    return [subject for subject, _ in member.fleet.boards["main"].iterate_problems()]


def omit_permissions(board, monkeypatch):
    build_comment = board._build_comment
    monkeypatch.setattr(board, "_build_comment", lambda *args: replace(build_comment(*args), author_can_write=None))


def test_every_method_of_the_ports_is_classified():
    ports = [
        port
        for module in (tracker, forge)
        for port in vars(module).values()
        if getattr(port, "_is_protocol", False) and port.__module__ == module.__name__ and port is not tracker.Observer
    ]
    names = {name for port in ports for name, _ in inspect.getmembers(port, inspect.isfunction) if name[0] != "_"}
    assert names == {*VERBS, *OTHER_METHODS}


@virtual
async def test_each_verb_is_reported_once_slowed_and_cleared(harness, logs):
    member = await harness.start(SLOW_POLLS)
    await anyio.sleep(5)
    board, request_counts, refused = member.fleet.boards["main"], Counter(), set()
    board.settings = replace(board.settings, poll_interval=type(board.settings.poll_interval)(1e6))
    await anyio.sleep(60)
    for name in REPORTED_VERBS:

        async def send_request(*_, name=name):
            request_counts[name] += 1
            if name in refused:
                raise Rejected(REASON)

        original = getattr(board.client._proxy_state[1], name, None)
        setattr(board.client, name, send_request)
        refused.add(name)
        logs.clear()
        for _ in range(20):
            with pytest.raises(Rejected):
                await getattr(board.client, name)("target")
            await anyio.sleep(0.5)
        assert list_problems(member) == [f"cannot {VERBS[name].action}"]
        assert count_reports(logs) == (1, name != "open_draft_pull"), name  # `open_pull` has the same action
        assert request_counts[name] == (3 if VERBS[name].kind == "read" or name == "acknowledge" else 20)
        refused.clear()
        await anyio.sleep(20)
        await getattr(board.client, name)("target")
        assert not list_problems(member)
        setattr(board.client, name, original)


FLEET_VERBS = (
    *("changes", "candidates", "fetch", "read", "blockers", "can_write", "is_member", "list_label_ids"),
    *("list_attachments", "default_branch", "find_pull", "pull", "reviews", "checks", "list_required_checks"),
    *("log_tail", "get_commit_identity", "acknowledge", "comment", "edit_comment", "update", "create", "open_pull"),
)


@pytest.mark.parametrize("verb", FLEET_VERBS)
@virtual
async def test_a_working_fleet_reports_once_and_repeats_slowly(harness, logs, monkeypatch, verb):
    board = harness.board
    omit_permissions(board, monkeypatch)
    board.outsiders.add("stranger")
    monkeypatch.setattr(board, "blockers", lambda item_id: ())
    harness.script.plan("*", edit_file)
    board.readers.add("stranger")
    member = harness.create_member(SLOW_POLLS + 'sweep_interval = "10m"', repo=True)
    await member.start()
    await anyio.sleep(0 if verb == "create" else 5)
    refusal_counts = refuse_verbs(member, verb)
    item = harness.offer()
    board.edit(item, blocked_by=None)
    board.say(board.create("Other").id, "/imp why?", by="stranger")
    board.attach(item, "log.txt", b"text")
    held = board.create("Held", labels=("needs feedback",))
    await anyio.sleep(120)
    board.delete(held.id)
    board.set_check("main", "test", "failure")
    if verb == "default_branch":  # it is read again after a failure
        member.request_hook, hook = None, member.request_hook
        harness.down = True
        await anyio.sleep(70)
        member.request_hook, harness.down = hook, False
    if verb == "fetch":
        member.fleet.boards["main"].needs_verification = True
    await anyio.sleep(600)
    early_count, poll_count = refusal_counts[verb], board.requests["changes"]
    assert early_count, "the scenario does not use the verb"
    assert list_problems(member).count(f"cannot {VERBS[verb].action}") == 1
    await anyio.sleep(3 * RETRY_INTERVAL)
    assert early_count <= 15 and refusal_counts[verb] - early_count <= 9
    assert count_reports(logs) == (1, 1)
    assert verb == "changes" or board.requests["changes"] > poll_count + 20
    assert "connection" not in list_problems(member)


@pytest.mark.parametrize("round_number", [1, 2])
@pytest.mark.parametrize("verb", ["fetch", "read", "pull", "find_pull", "reviews", "checks", "default_branch"])
@virtual
async def test_a_read_that_is_refused_during_a_run_crashes_nothing_and_repeats_no_run(harness, verb, round_number):
    async def work(turn):
        if len(harness.script.turns) == round_number:
            refuse_verbs(member, verb)
        await edit_file(turn)

    harness.script.plan("*", work)
    member = await harness.start(SLOW_POLLS, repo=True)
    harness.offer()
    if round_number == 2:
        (pull,) = await harness.until(lambda: list(harness.board.pulls.values()))
        await anyio.sleep(60)
        harness.board.say(pull.id, "Rename it.")
    await anyio.sleep(600)
    assert len(harness.script.turns) == round_number


@virtual
async def test_an_item_whose_blockers_are_refused_is_not_claimed_until_they_are_read(harness):
    member = await harness.start(SLOW_POLLS)
    counts = refuse_verbs(member, "blockers")
    unknown, other = harness.offer(), harness.offer()
    harness.board.edit(unknown, blocked_by=None)
    await anyio.sleep(1800)
    assert [harness.board.item(each).open for each in (unknown, other)] == [True, False] and not harness.said(unknown)
    entry = member.fleet.boards["main"].mirror.entry(unknown)
    assert "its blockers have not been read" in explain_item(member.fleet, entry).summary
    assert counts["blockers"] < 15 and list_problems(member) == ["cannot read blockers"]
    member.request_hook = None
    harness.board.blockers = lambda item_id: ()
    await harness.until(lambda: not harness.board.item(unknown).open, within=600)


@virtual
async def test_requests_do_not_grow_with_the_refused_items(harness):
    member = await harness.start(SLOW_POLLS)
    client, counts = member.fleet.boards["main"].client, refuse_verbs(member, "blockers")
    for index in range(200):
        with pytest.raises(Rejected):
            await client.blockers(str(index))
    assert counts["blockers"] == 6


@virtual
async def test_refused_items_do_not_delay_another(harness, logs):
    member = await harness.start(SLOW_POLLS)
    client, item = member.fleet.boards["main"].client, harness.board.create("Readable")
    original = client._proxy_state[1].blockers

    async def read_blockers(item_id):
        if item_id != item.id:
            raise Rejected(REASON)
        return await original(item_id)

    client.blockers = read_blockers
    for _ in range(10):
        for index in range(5):
            with pytest.raises(Rejected):
                await client.blockers(f"hidden-{index}")
        assert await client.blockers(item.id) == ()
        await anyio.sleep(60)
    assert (count_reports(logs), list_problems(member)) == ((1, 1), ["cannot read blockers"])
    await harness.until(lambda: not list_problems(member), within=1000)


@virtual
async def test_a_deleted_item_and_one_large_file_are_no_problem(harness):
    member = await harness.start(SLOW_POLLS)
    client = member.fleet.boards["main"].client
    with pytest.raises(NotFound):
        await client.pull("999")
    refuse_verbs(member, "download_attachment")
    with pytest.raises(Rejected):
        await client.download_attachment(Attachment(url="memory:large", name="large"), 1)
    assert not list_problems(member)


@virtual
async def test_a_restart_does_not_repeat_the_nudge(harness, logs):
    member = await harness.start(SLOW_POLLS)
    for _ in range(2):
        await anyio.sleep(5)
        refuse_verbs(member, "create")
        with pytest.raises(Rejected):
            await member.fleet.boards["main"].client.create(Draft(title="New"), "key")
        member.request_hook = None
        await anyio.sleep(5)
        await member.stop()
        await member.start()
    assert count_reports(logs) == (2, 1)


@virtual
async def test_a_retryable_error_is_reported_when_it_persists_outside_an_outage(harness, logs):
    member = await harness.start(SLOW_POLLS, repo=True)
    harness.down = True
    await anyio.sleep(900)
    assert list_problems(member) == ["connection"]
    harness.down = False
    await anyio.sleep(120)
    refuse_verbs(member, "checks", error_type=UnexpectedReply)
    await anyio.sleep(200)
    assert not list_problems(member)
    await anyio.sleep(400)
    assert (list_problems(member), count_reports(logs)) == (["cannot read CI results"], (1, 1))
    member.request_hook = None
    await harness.until(lambda: not list_problems(member))


@virtual
async def test_a_comment_whose_permission_lookup_was_refused_is_answered_later(harness, monkeypatch):
    omit_permissions(harness.board, monkeypatch)
    member = await harness.start(SLOW_POLLS + 'sweep_interval = "10m"')
    refuse_verbs(member, "can_write")
    question = harness.board.create("Question").id
    harness.board.say(question, "/imp why?", by="ann")
    work = harness.offer()
    await harness.until(lambda: not harness.board.item(work).open)
    assert not harness.script.prompts(question)
    member.request_hook = None
    await harness.until(lambda: harness.script.prompts(question), within=1000)
    await harness.until(lambda: not list_problems(member))


@virtual
async def test_a_comment_on_an_item_that_could_not_be_fetched_is_answered_later(harness):
    old = harness.board.close(harness.board.create("Closed before the first sync").id)
    member = await harness.start(SLOW_POLLS)
    await anyio.sleep(5)
    changes = harness.board.changes
    harness.board.changes = lambda *arguments: replace(
        page := changes(*arguments), items=[item for item in page.items if item.id != old.id]
    )
    refuse_verbs(member, "fetch")
    harness.board.say(old.id, "/imp why?")
    await anyio.sleep(100)
    assert (list_problems(member), harness.script.prompts(old.id)) == (["cannot fetch items by id"], [])
    member.request_hook = None
    await harness.until(lambda: harness.script.prompts(old.id))


@pytest.mark.parametrize("verb", ["checks", "reviews"])
@virtual
async def test_a_pull_request_gets_its_other_feedback_and_is_not_merged(harness, verb):
    board, member = harness.board, await harness.start(SLOW_POLLS + '[repos.app]\nmerge = "approved"', repo=True)
    harness.script.plan("*", edit_file)
    item = harness.offer()
    (pull,) = await harness.until(lambda: list(board.pulls.values()))
    refuse_verbs(member, verb)
    board.set_check(pull.branch, "test", "success")
    board.approve(pull.id)
    await anyio.sleep(900)
    assert (board.pull(pull.id).state, len(harness.script.prompts(item))) == ("open", 1)
    if verb == "checks":
        board.review(pull.id, "Rename it.")
    else:
        board.set_check(pull.branch, "test", "failure")
    await harness.until(lambda: len(harness.script.prompts(item)) == 2, within=1000)


@pytest.mark.parametrize(("error_type", "expected"), [(LabelNotFound, []), (Rejected, ["cannot create items"])])
@virtual
async def test_a_missing_label_is_not_a_refusal_of_the_verb(harness, error_type, expected):
    member = await harness.start()
    await anyio.sleep(30)
    refuse_verbs(member, "create", error_type=error_type)
    with pytest.raises(error_type):
        await member.fleet.boards["main"].client.create(Draft(title="New"), "key")
    assert list_problems(member) == expected
