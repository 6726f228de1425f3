"""A run of an agent, and its session."""

from typing import Literal

from msgspec import Struct

from runtime.domain.model.records import Spend

RunKind = Literal["work", "reply", "scheduled"]


class SavedSession(Struct, frozen=True):
    id: str
    usd: float = 0
    """The total that the agent last reported, for agents that count across restarts."""
    context: int = 0
    """The last size of its context in tokens. An increase counts as spend."""


class RunRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    kind: RunKind
    prefix: str
    key: str = ""
    model: str = ""
    at: float
    ended: float | None = None
    outcome: str = ""
    detail: str = ""
    spend: Spend = Spend()
