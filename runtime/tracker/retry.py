"""Repeats a tracker read through an outage."""

from collections.abc import Awaitable, Callable

import anyio

from runtime.domain.errors import RateLimited, Unavailable
from runtime.kernel import RetryPolicy

_RETRY_POLICY = RetryPolicy(0.5, 30)


async def retry_while_unavailable[T](call: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `call`, repeating it for as long as it raises `Unavailable`."""
    failure_count = 0
    while True:
        try:
            return await call()
        except Unavailable as error:
            failure_count += 1
            retry_after = error.retry_after if isinstance(error, RateLimited) else 0
            await anyio.sleep(max(_RETRY_POLICY.compute_delay(failure_count), retry_after))
