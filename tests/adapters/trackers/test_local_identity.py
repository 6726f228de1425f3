"""A local item keeps its identity through edits, and another item under its name gets a different one."""

import shutil
from contextlib import asynccontextmanager

import pytest

from runtime.agent.services import Mode
from runtime.app.fleet import open_fleet
from runtime.domain.model.records import Claim, Record
from runtime.settings.load import parse_settings
from runtime.tracker.sync import poller

pytestmark = pytest.mark.anyio
FLEET_FILE = '[trackers.main]\nkind = "local"\n[executors.any]\nkind = "command"\ncommand = ["true"]\n[agents.IMP]\n'
ORIGINAL = "---\nlabels: []\n---\n# Drop billing\n\nAll of it.\n"


@asynccontextmanager
async def open_local_board(directory):
    async with open_fleet(parse_settings(FLEET_FILE, directory / "fleet.toml", {}), Mode(offline=True)) as fleet:
        await poller.poll_board(fleet.boards["main"], lambda count: None)
        yield fleet.boards["main"]


async def read_identity(directory):
    async with open_local_board(directory) as board:
        return board.mirror.get_item_identity("BOARD-1")


@pytest.fixture
async def claimed(tmp_path):
    """The directory, the file of a claimed item, and its identity."""
    (path := tmp_path / "fleet/board/BOARD-1.md").parent.mkdir(parents=True)
    path.write_text(ORIGINAL)
    async with open_local_board(path.parents[1]) as board:
        uid = board.mirror.get_derived_uid("BOARD-1")
        claim = Claim(instance="one", prefix="IMP", epoch=1, state="waiting", lease=900, at=0, item_uid=uid)
        await board.get_writer().comment(
            "BOARD-1", board.sign_text("IMP", "Claimed.", Record(key="k", claim=claim)), "k"
        )
        await board.fetch(["BOARD-1"])
        identity = board.mirror.get_item_identity("BOARD-1")
    assert identity
    return path.parents[1], path, identity


def save_by_rename(path, text):
    (draft := path.with_name("draft.tmp")).write_text(text)
    draft.replace(path)


async def test_identity_survives_edits_a_checkout_a_copy_and_a_rebuilt_store(claimed, tmp_path):
    directory, path, identity = claimed
    edited = path.read_text().replace("Drop billing", "Keep billing").replace("All of it.", "On second thought.")
    for text in (edited, ORIGINAL, edited):
        save_by_rename(path, text)
        assert await read_identity(directory) == identity
    copy = shutil.copytree(directory, tmp_path / "copy")
    assert await read_identity(copy) == identity
    shutil.rmtree(copy / ".boardmate")
    assert await read_identity(copy) == identity


@pytest.mark.parametrize("text", ["# Fix a typo\n", "# Drop billing\n\nOnly the old invoices.\n"])
@pytest.mark.parametrize("is_deletion_seen", [True, False])
async def test_another_item_under_the_same_name_has_another_identity(claimed, text, is_deletion_seen):
    directory, path, identity = claimed
    path.unlink()
    if is_deletion_seen:
        async with open_local_board(directory) as board:
            await board.fetch(["BOARD-1"])
            assert board.mirror.get_item_identity("BOARD-1") == ""
    path.write_text(text)
    assert await read_identity(directory) not in ("", identity)
