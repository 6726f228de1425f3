"""Runs an ASGI app on uvicorn inside a process that has its own event loop and signal handlers."""

from contextlib import ExitStack
from socket import socket

import anyio
import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_HEAD_SIZE = 64 * 1024
SHUTDOWN_TIMEOUT = 1
"""Seconds that clients have at shutdown to read their responses."""


async def serve_app(app: ASGIApp, *listeners: socket) -> None:
    """Serve `app` on `listeners` until cancelled, then shut the server down. `listeners` stay open."""
    cancellable_app = _CancellableApp(app)
    config = uvicorn.Config(
        cancellable_app,
        http="h11",  # with httptools, uvicorn buffers a request's headers without limit
        h11_max_incomplete_event_size=MAX_HEAD_SIZE,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,  # it needs a timer
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
    )
    # Not `Server.serve`, which wakes ten times a second, and whose signal handlers would stop the server at SIGTERM,
    # although agents need their tools until they have stopped.
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with ExitStack() as stack:
        sockets = [stack.enter_context(listener.dup()) for listener in listeners]
        with anyio.CancelScope(shield=True):
            await server.startup(sockets)
        try:
            await anyio.sleep_forever()
        finally:
            cancellable_app.cancel_requests()
            with anyio.CancelScope(shield=True):
                await server.shutdown(sockets)


class _CancellableApp:
    """ASGI middleware that ends requests in progress with HTTP 503, so that a long one does not delay shutdown."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._cancel_scopes: set[anyio.CancelScope] = set()
        self._cancelled = False

    def cancel_requests(self) -> None:
        """Cancel the requests in progress, and reject later ones."""
        self._cancelled = True
        for cancel_scope in self._cancel_scopes:
            cancel_scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_started = False

        async def send_message(message: Message) -> None:
            nonlocal response_started
            await send(message)
            response_started = True

        if not self._cancelled:
            with anyio.CancelScope() as cancel_scope:
                self._cancel_scopes.add(cancel_scope)
                try:
                    await self._app(scope, receive, send_message)
                finally:
                    self._cancel_scopes.remove(cancel_scope)
        if self._cancelled and not response_started:
            await PlainTextResponse("The server is shutting down.\n", 503)(scope, receive, send)
