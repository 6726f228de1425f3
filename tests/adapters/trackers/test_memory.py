import anyio
import pytest

from adapters.trackers.memory import Options, provider
from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Change
from runtime.domain.ports.forge import Forge
from runtime.domain.ports.tracker import Connection, Watch
from runtime.testing import conformance, forge_conformance
from runtime.testing.memory import BOARDS, MemoryBoard, MemoryClient
from tests.support.conformance import assert_conforms

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.mark.parametrize("name", conformance.CHECKS)
async def test_conforms(name):
    subject = conformance.Subject(client := MemoryClient(MemoryBoard()), provider.traits)
    client.board.outsiders.add(subject.unknown_account)
    assert_conforms("memory", await conformance.run(name, subject))


async def run_forge_check(name, client):
    async def push_file(branch, path, text):
        return client.board.push(branch)

    return await forge_conformance.run(name, forge_conformance.Subject(client, timeout=0, push_file=push_file))


@pytest.mark.parametrize("name", forge_conformance.CHECKS)
async def test_conforms_as_a_forge(name):
    result = await run_forge_check(name, MemoryClient(MemoryBoard()))
    assert result.outcome == "passed", result.detail


async def test_the_suite_skips_what_the_minimal_client_lacks():
    class MinimalClient:
        async def candidates(self):
            return []

        async def fetch(self, ids):
            return []

    outcomes = [
        (await conformance.run(name, conformance.Subject(MinimalClient()))).outcome for name in conformance.CHECKS
    ]
    assert outcomes == ["skipped"] * len(outcomes)


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("forge", [True, False])
async def test_options_choose_the_board_and_capabilities(monkeypatch, watch, forge):
    monkeypatch.setitem(BOARDS, "named", MemoryBoard())
    item = BOARDS["named"].create("One")
    options = Options(board="named", watch=watch, forge=forge)
    async with provider.connect(Connection(name="main", options=options, api_key="imp")) as client:
        assert (isinstance(client, Watch), isinstance(client, Forge)) == (watch, forge)
        assert (await client.whoami(), await client.candidates()) == ("imp", [item])


async def test_events_name_their_actor_and_are_ordered_with_comments():
    board = MemoryBoard()
    client, item = MemoryClient(board, "imp"), board.create("One")
    board.assign(item.id, "imp", by="ann")
    comment = await client.comment(item.id, "Mine", "key")
    await client.update(item, Change(add_labels=("claimed",)))
    assigned, labelled = (await client.read(item)).events
    assert (assigned.actor, labelled.actor) == ("ann", "imp")
    assert assigned.position < comment.position < labelled.position


async def test_the_hook_can_lose_a_reply():
    class LossyClient(MemoryClient):
        async def perform_request(self, verb, act):
            act()
            raise Unavailable(verb)

    board = MemoryBoard()
    item = board.create("One")
    with pytest.raises(Unavailable):
        await LossyClient(board).comment(item.id, "Landed", "key")
    assert len(board.comments(item.id, "Landed")) == board.requests.total() == 1


async def test_the_watch_wakes_and_the_feed_shows_a_removal():
    board = MemoryBoard()
    client, item = MemoryClient(board), board.create("One")
    cursor, watch = (await client.changes(None)).cursor, client.watch()
    await anext(watch)
    board.delete(item.id)
    with anyio.fail_after(30):
        await anext(watch)
    await watch.aclose()
    assert (await client.changes(cursor)).removed == [item.id]


async def test_a_pull_request_from_opening_to_merge():
    board = MemoryBoard()
    client = MemoryClient(board)
    pull = await client.open_pull("work", "main", "Fix", "")
    assert await client.open_pull("work", "main", "Again", "") == pull
    board.set_check("work", "test", "failure", log="boom")
    assert await client.log_tail((await client.checks(pull.head)).failed[0]) == "boom"
    assert not (await client.checks(board.push("work"))).checks
    review = board.review(pull.id, "Rename it")
    assert await client.reviews(pull.id) == [review]
    board.merge(pull.id)
    assert ((await client.pull(pull.id)).state, await client.find_pull("work")) == ("merged", None)
