"""Connects a runner's gateway to the run on the coordinator, which has the budgets and the approvals."""

import anyio
from anyio.abc import TaskGroup

from adapters.executors.temporal import messages
from adapters.executors.temporal.link import RequestHandler
from adapters.executors.temporal.messages import TrafficRequest
from runtime.api import GatewayListener, ModelCall, Spend


class RelayedTraffic:
    """The `GatewayListener` on a runner. While there is no link, model calls wait, so no budget is exceeded."""

    def __init__(self, send_request: RequestHandler, tasks: TaskGroup) -> None:
        self._send_request, self._tasks = send_request, tasks
        self.is_fully_metered = False
        """True if the agent's usage reports duplicate the gateway's charges, which a restarted coordinator cannot tell.
        """

    async def reserve_call(self, call_id: str, estimate: Spend, has_login: bool = False) -> str | None:
        self.is_fully_metered = not has_login
        reason: str | None = await self._send_request(messages.ReserveCall(call_id, estimate, has_login))
        return reason

    async def settle_call(self, call_id: str, call: ModelCall) -> None:
        """The charge is still delivered if the caller is cancelled."""
        delivered = anyio.Event()

        async def deliver_charge() -> None:
            await self._send_request(messages.SettleCall(call_id, call))
            delivered.set()

        self._tasks.start_soon(deliver_charge)
        await delivered.wait()

    async def is_host_approved(self, host: str, port: int) -> bool:
        return bool(await self._send_request(messages.CheckHost(host, port)))

    async def report_refusal(self, address: str, reason: str) -> None:
        await self._send_request(messages.ReportRefusal(address, reason))


async def handle_traffic_request(listener: GatewayListener | None, request: TrafficRequest) -> object:
    """Pass `request` to the coordinator's `listener`, which is None outside a run."""
    if listener is None:
        return "the command belongs to no run" if isinstance(request, messages.ReserveCall) else None
    match request:
        case messages.ReserveCall(call_id, estimate, has_login):
            return await listener.reserve_call(call_id, estimate, has_login)
        case messages.SettleCall(call_id, call):
            await listener.settle_call(call_id, call)
        case messages.CheckHost(host, port):
            return await listener.is_host_approved(host, port)
        case messages.ReportRefusal(address, reason):
            await listener.report_refusal(address, reason)
    return None
