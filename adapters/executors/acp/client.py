"""Handles the requests and notifications that an agent sends to its ACP client."""

from collections.abc import Callable

from acp import (
    CLIENT_METHODS,
    WIRE_VALIDATION_CONTEXT,
    RequestError,
    RequestPermissionRequest,
    RequestPermissionResponse,
    SessionNotification,
)
from acp.schema import AllowedOutcome, DeniedOutcome
from pydantic import ValidationError

from adapters.executors.acp.normalization import normalize_notification, normalize_permission_request
from adapters.executors.acp.updates import UpdateHandler


class AcpClient:
    """`on_error` receives an exception from handling a notification, which the SDK would only log."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self.update_handler: UpdateHandler | None = None
        """None until the first prompt: earlier updates are replayed history."""
        self.grants_permissions = False

    async def handle_message(self, method: str, params: object, is_notification: bool) -> object:
        """The `MethodHandler` of the SDK's `Connection`.

        It must not await: the transport yields only once before it passes on the next message.
        """
        if not is_notification:
            if method != CLIENT_METHODS["session_request_permission"]:
                raise RequestError.method_not_found(method)
            return self._decide_permission(params)
        try:
            if self.update_handler:
                self.update_handler.handle_update(_parse_update(method, params))
        except Exception as error:
            self._on_error(error)
        return None

    def _decide_permission(self, params: object) -> RequestPermissionResponse:
        request = RequestPermissionRequest.model_validate(
            normalize_permission_request(params), context=WIRE_VALIDATION_CONTEXT
        )
        # The sandbox is the boundary. `allow_once` is preferred because `allow_always` makes agents write settings.
        option_ids = {option.kind: option.option_id for option in request.options}
        option_id = option_ids.get("allow_once", option_ids.get("allow_always"))
        if option_id is None or not self.grants_permissions:
            return RequestPermissionResponse(outcome=DeniedOutcome())
        return RequestPermissionResponse(outcome=AllowedOutcome(option_id=option_id))


def _parse_update(method: str, params: object) -> object:
    """Return None unless the notification is a valid `session/update`. Any other counts only as activity."""
    if method != CLIENT_METHODS["session_update"]:
        return None
    try:
        return SessionNotification.model_validate(
            normalize_notification(params), context=WIRE_VALIDATION_CONTEXT
        ).update
    except ValidationError:
        return None
