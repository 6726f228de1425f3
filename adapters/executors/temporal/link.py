"""Requests and responses in both directions, over one WebSocket between a runner and the coordinator."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any, Self

import anyio
import msgspec
import structlog
from msgspec import Struct
from websockets import CloseCode, ConnectionClosed, WebSocketException
from websockets.asyncio.connection import Connection

from adapters.executors.temporal.messages import Request
from adapters.executors.temporal.timeouts import CLOSE_TIMEOUT, LINK_TIMEOUT
from runtime.domain import errors
from runtime.execution.git.failures import BranchMoved

MAX_MESSAGE_BYTES = 32 << 20
LINK_ERRORS = (OSError, WebSocketException, ValueError)
_ERROR_CLASSES = {
    error_class.__name__: error_class
    for error_class in (*vars(errors).values(), BranchMoved)
    if isinstance(error_class, type)
    and issubclass(error_class, errors.BoardmateError)
    and not issubclass(error_class, errors.HostLost | errors.TrackerError | errors.SettingsError)
}
"""The errors that keep their class across a link. Any other arrives as its nearest base class."""
log = structlog.get_logger()

type RequestHandler = Callable[[Request], Awaitable[Any]]


class Promise[T]:
    """A result that is set once. Later results are ignored."""

    def __init__(self) -> None:
        self._resolved = anyio.Event()
        self._result: T | Exception

    def resolve(self, result: T | Exception) -> None:
        if not self._resolved.is_set():
            self._result = result
            self._resolved.set()

    async def wait(self) -> T:
        await self._resolved.wait()
        if isinstance(self._result, Exception):
            raise self._result
        return self._result


class _Call(Struct, tag=True, array_like=True):
    id: int
    request: Request


class _Response(Struct, tag=True, array_like=True):
    id: int
    value: Any
    error_class: str | None = None
    """If set, `value` is the error's message."""


_DECODER = msgspec.msgpack.Decoder(_Call | _Response)


class Link:
    """As a context manager, it closes `connection` on exit."""

    def __init__(self, connection: Connection) -> None:
        self.closed_at: float | None = None
        """After a timeout, this is backdated to when the peer last responded."""
        self._connection = connection
        self._call_ids = count()
        self._pending: dict[int, Promise[Any]] = {}
        self._scope = anyio.CancelScope()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.move_on_after(CLOSE_TIMEOUT, shield=True):
            await self._connection.close()
        self._connection.transport.abort()  # `close` blocks for as long as the write buffer is full

    @property
    def last_seen_at(self) -> float:
        return self.closed_at or anyio.current_time()

    def close(self, *, has_timed_out: bool = False) -> None:
        self.closed_at = self.closed_at or anyio.current_time() - (LINK_TIMEOUT if has_timed_out else 0)
        self._scope.cancel()

    async def send(self, message: object) -> None:
        """Send `message`, or close the link if that fails."""
        if len(data := msgspec.msgpack.encode(message)) > MAX_MESSAGE_BYTES:
            raise errors.BoardmateError(
                f"a link message has {len(data):,} bytes; the limit is {MAX_MESSAGE_BYTES // 2**20} MB."
            )
        # Keepalive pings also block while the write buffer is full, so this timeout must outlast a cancellation.
        with anyio.move_on_after(LINK_TIMEOUT, shield=True) as scope, suppress(ConnectionClosed):
            await self._connection.send(data)
        if scope.cancelled_caught:
            self.close(has_timed_out=True)

    async def receive(self, message_type: Any) -> Any:
        """Return the next message. Only for use before `serve`."""
        with anyio.fail_after(LINK_TIMEOUT):
            return msgspec.msgpack.decode(await self._connection.recv(decode=False), type=message_type)

    async def serve(self, handle_request: RequestHandler, on_close: Callable[[], object]) -> None:
        """Run until the link closes. Then cancel running handlers, call `on_close`, and fail the pending calls."""
        with self._scope:
            async with anyio.create_task_group() as tasks:
                try:
                    while True:
                        message = _DECODER.decode(await self._connection.recv(decode=False))
                        if isinstance(message, _Call):
                            tasks.start_soon(self._respond, handle_request, message)
                        elif promise := self._pending.get(message.id):
                            promise.resolve(_decode_result(message))
                except ConnectionClosed as error:
                    frame = error.rcvd or error.sent  # the code is that of a keepalive timeout
                    self.close(has_timed_out=frame is not None and frame.code == CloseCode.INTERNAL_ERROR)
                except msgspec.DecodeError as error:
                    log.warning(f"Closing the link after an invalid message: {error}")
                finally:
                    self.close()
                    on_close()
                    for promise in self._pending.values():
                        promise.resolve(errors.HostLost("the link between runner and coordinator was lost"))

    async def call[T](self, request: Request, result_type: type[T]) -> T:
        """Return the peer's result for `request`. Raise the error of its handler, or `HostLost`."""
        if self.closed_at:
            await anyio.sleep(0)
            raise errors.HostLost("the link between runner and coordinator was lost")
        call_id = next(self._call_ids)
        promise = self._pending[call_id] = Promise()
        try:
            await self.send(_Call(call_id, request))
            return msgspec.convert(await promise.wait(), result_type)
        finally:
            del self._pending[call_id]

    async def _respond(self, handle_request: RequestHandler, call: _Call) -> None:
        try:
            await self.send(_Response(call.id, await handle_request(call.request)))
        except Exception as error:
            error = errors.get_innermost_error(error)
            if not isinstance(error, errors.BoardmateError):
                log.error(f"The request {type(call.request).__name__} failed.", exc_info=error)
            bases = (base for base in type(error).__mro__ if base in _ERROR_CLASSES.values())
            message = replace_surrogates(str(error) or repr(error))[:100_000]
            await self.send(_Response(call.id, message, next(bases, errors.WorkspaceError).__name__))


def replace_surrogates(text: str) -> str:
    """Return `text` without lone surrogates, which file names and agents' output may have and msgpack rejects."""
    return text.encode(errors="replace").decode()


def _decode_result(response: _Response) -> object:
    if response.error_class is None:
        return response.value
    return _ERROR_CLASSES.get(response.error_class, errors.BoardmateError)(response.value)
