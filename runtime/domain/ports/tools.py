"""The tools that an agent calls."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

Result = Mapping[str, Any]


class Arguments(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of a tool's arguments. Describe each with `Annotated[..., Meta(description=...)]`."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[Struct]
    call: Callable[[Any, Any], Awaitable[Result]]
    """Takes the `Run` and the checked arguments. A `BoardmateError` goes back to the agent as `{"error": ...}`."""
    writes: bool = False
    """True if the tool writes to the tracker. A reply run does not get such tools."""


class Described(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def arguments(self) -> type[Struct] | bytes:
        """The type of the arguments, or on another host their JSON schema."""


class ToolHost(Protocol):
    """One run, as the tool server sees it."""

    @property
    def tools(self) -> Mapping[str, Described]: ...

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        """Call the tool `name`. A failure is returned as a result with the key `error`, and not raised."""
