"""A transparent proxy that sends a client's requests through a `RefusalMonitor`."""

from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, cast

from runtime.domain.model.repositories import COORDINATION_ID
from runtime.domain.ports.tracker import Client
from runtime.tracker.refusals.monitor import RefusalMonitor, Scope
from runtime.tracker.refusals.verbs import OTHER_METHODS, VERBS


def monitor_client(monitor: RefusalMonitor, client: Client) -> Client:
    """Return a proxy with the ports, attributes and `__class__` of `client`. Its `id` identifies the credential."""
    return cast("Client", _MonitoredClient(monitor, client))


class _MonitoredClient:
    def __init__(
        self, monitor: RefusalMonitor, client: Any, credential: int | None = None, repository_id: str = COORDINATION_ID
    ) -> None:
        vars(self)["_proxy_state"] = monitor, client, credential or id(self), repository_id
        # `isinstance` finds a protocol's methods in `__class__` or in the instance, and does not call `__getattr__`.
        own_methods = [name for name in getattr(client, "__dict__", ()) if name in VERBS or name in OTHER_METHODS]
        vars(self).update({name: getattr(self, name) for name in own_methods})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """An adapter's tools get their client from the board, and may check its class."""
        return type(self._proxy_state[1])

    def __getattr__(self, name: str) -> Any:
        monitor, client, credential, repository_id = self._proxy_state
        attribute = getattr(client, name)
        if name in VERBS:
            return partial(_send_request, monitor, Scope(credential, repository_id, name), attribute)
        if name == "select_repository":
            return lambda selected_id: _MonitoredClient(monitor, attribute(selected_id), credential, selected_id)
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._proxy_state[1], name, value)


async def _send_request(
    monitor: RefusalMonitor, scope: Scope, method: Callable[..., Awaitable[Any]], /, *arguments: Any, **options: Any
) -> Any:
    values = (*arguments, *options.values())
    # A flag changes what is asked for, as `create` does in `prepare_labels`.
    target = (*map(_identify_argument, values[:1]), *(value for value in values if isinstance(value, bool)))
    return await monitor.send_request(scope, target, partial(method, *arguments, **options))


def _identify_argument(value: object) -> Hashable:
    """Return what identifies an id, a list of ids, an item, a check or an attachment. Other values are all alike."""
    if isinstance(value, list | tuple):
        return tuple(map(_identify_argument, value))
    return value if isinstance(value, str) else getattr(value, "id", None) or getattr(value, "url", None)
