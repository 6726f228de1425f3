"""A real clock advances between two readings, unlike a virtual one. A timer that expires between them must fire."""

import itertools
from types import SimpleNamespace

import anyio

from runtime.domain.errors import AgentError, Unavailable
from runtime.testing.harness import virtual


def make_advancing_clock(clock):
    """Return a wrapper of `clock` that adds 1/128 s for each repeated reading at the same instant."""
    readings = {}
    return lambda: clock() + next(readings.setdefault(clock(), itertools.count())) / 128


@virtual
async def test_a_write_is_retried_when_its_backoff_ends(harness, monkeypatch):
    patched_anyio = SimpleNamespace(**vars(anyio) | {"current_time": make_advancing_clock(anyio.current_time)})
    monkeypatch.setattr("actors.outbox.anyio", patched_anyio)
    member, faults = await harness.start(), [Unavailable("No reply.")]
    await harness.until(lambda: member.fleet.leadership.is_owner("IMP"))

    async def fail_once(verb):
        if verb == "comment" and faults:
            raise faults.pop()

    member.request_hook, item = fail_once, harness.offer()
    await harness.until(lambda: not harness.board.item(item).open, within=60)
    assert faults == []


@virtual
async def test_a_failed_attempt_is_retried_when_its_backoff_ends(harness):
    async def raise_agent_error(turn):
        raise AgentError("No luck.")

    member = harness.create_member()
    member.now = make_advancing_clock(harness.now)
    harness.script.plan("*", raise_agent_error)
    await member.start()
    harness.offer()
    await harness.until(lambda: len(harness.script.prompts()) == 3, within=120)
