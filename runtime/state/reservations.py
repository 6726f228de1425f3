"""The expected cost of the model calls in progress. It is kept in memory only: a restart ends those calls."""

from typing import NamedTuple

import anyio

from runtime.domain.model.records import Spend


class Reservation(NamedTuple):
    account_key: str
    prefix: str
    spend: Spend


class Reservations:
    def __init__(self) -> None:
        self._by_call: dict[tuple[str, str], Reservation] = {}
        self._released = anyio.Event()

    def has_call(self, run_id: str, call_id: str) -> bool:
        return (run_id, call_id) in self._by_call

    def has_other_run(self, run_id: str) -> bool:
        return any(owner != run_id for owner, _ in self._by_call)

    def get_reserved(self, *, account_key: str | None = None, prefix: str | None = None) -> Spend:
        """Return the total for the item `account_key`, for the agent `prefix`, or else for the whole fleet."""
        usd, tokens = 0.0, 0
        for reservation in self._by_call.values():
            if account_key in (None, reservation.account_key) and prefix in (None, reservation.prefix):
                usd, tokens = usd + reservation.spend.usd, tokens + reservation.spend.tokens
        return Spend(usd=usd, tokens=tokens)

    def add_call(self, run_id: str, call_id: str, reservation: Reservation) -> None:
        self._by_call[run_id, call_id] = reservation

    def release_call(self, run_id: str, call_id: str) -> None:
        self._by_call.pop((run_id, call_id), None)
        self._wake_waiters()

    def release_run(self, run_id: str) -> None:
        self._by_call = {call: reservation for call, reservation in self._by_call.items() if call[0] != run_id}
        self._wake_waiters()

    async def wait_for_release(self) -> None:
        await self._released.wait()

    def _wake_waiters(self) -> None:
        self._released.set()
        self._released = anyio.Event()
