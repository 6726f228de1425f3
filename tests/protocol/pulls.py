"""Helpers for tests of pull requests in review."""

from runtime.control.explanations import explain_item
from tests.protocol.agent_scripts import edit_file, has_label

SLOW_POLLS = 'trackers.main.poll_interval = "30s"\nrepos.app.ci_interval = "30s"\n'
MERGE_APPROVED = 'repos.app.merge = "approved"\n'


async def open_pull(harness):
    """Offer an item. Return its id and its pull request's, once that is in review."""
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    return item, harness.board.find_pull(f"boardmate/main-{item}").id


async def start_review(harness, settings=""):
    harness.script.plan("*", edit_file)
    member = await harness.start(SLOW_POLLS + settings, repo=True)
    return member, *await open_pull(harness)


def set_check(harness, pull, state, name="unit-tests", log=""):
    harness.board.set_check(harness.board.pull(pull).head, name, state, log=log)


def is_merged(harness, pull):
    return lambda: harness.board.pull(pull).state == "merged"


def explain(member, item):
    return explain_item(member.fleet, member.fleet.boards["main"].mirror.entry(item)).summary


async def restart_without_state(member):
    await member.stop()
    member.lose_state()
    await member.start()
