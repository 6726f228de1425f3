"""Signed webhooks. A delivery only wakes the poller, so a repeated or late one is harmless."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from runtime.control.fleet import Fleet
from runtime.domain.model.messages import PollRequested
from runtime.domain.ports.tracker import Webhooks

MAX_BODY_BYTES = 2 * 2**20


async def handle_webhook(request: Request) -> Response:
    fleet: Fleet = request.app.state.fleet
    board = fleet.boards.by_name.get(request.path_params["tracker"])
    if board is None or not board.settings.webhook_secret or not isinstance(board.client, Webhooks):
        return PlainTextResponse("No tracker of this name has a webhook_secret.\n", 404)
    body = await read_limited_body(request, MAX_BODY_BYTES)
    if body is None:
        return PlainTextResponse("The body is larger than 2 MB.\n", 413, {"Connection": "close"})
    if not board.client.authentic(request.headers, body, board.settings.webhook_secret):
        return PlainTextResponse("The signature is wrong.\n", 401)
    fleet.bus.publish(PollRequested(board.name))
    return Response(status_code=202)


async def read_limited_body(request: Request, max_bytes: int) -> bytes | None:
    """Return the body, or None as soon as it is known to exceed `max_bytes`."""
    declared = request.headers.get("content-length", "0")
    if not declared.isdecimal() or int(declared) > max_bytes:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            return None
    return bytes(body)
