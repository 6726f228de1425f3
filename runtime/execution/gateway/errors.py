"""The exceptions that end a request to the gateway."""


class GatewayError(Exception):
    """The client gets `status` and the message, and its connection is closed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class HostRefused(GatewayError):
    """The policy does not allow a destination. `reason` is for the operator, and `remedy` for the agent."""

    def __init__(self, address: str, reason: str, remedy: str) -> None:
        super().__init__(403, f"{address} was refused: {reason}. {remedy}")
        self.address, self.reason = address, reason


class ClientDisconnected(Exception):
    """The client closed its connection, or stopped reading from it."""
