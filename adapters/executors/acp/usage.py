"""Converts an agent's usage reports into increments of cost and tokens."""

import math

from acp.schema import Usage, UsageUpdate
from msgspec.structs import replace

from runtime.api import Listener, SavedSession


class UsageMeter:
    """Agents report tokens only when a turn ends, and opencode then counts only its last model call.

    Context growth is a lower bound on the tokens used, so it is reported at once, and the remainder when the turn ends.
    """

    def __init__(self, listener: Listener, saved: SavedSession) -> None:
        self._listener, self._saved = listener, saved
        self._turn_tokens = 0

    def record_update(self, update: UsageUpdate) -> None:
        previous = current = self._saved
        if update.cost and update.cost.currency.upper() == "USD" and math.isfinite(update.cost.amount):
            current = replace(current, usd=max(update.cost.amount, 0))
        if update.used:
            current = replace(current, context=update.used)
        growth = max(current.context - previous.context, 0)
        self._saved = current
        self._turn_tokens += growth
        # A total that decreases has been reset to zero.
        self._listener.spent(
            usd=current.usd - previous.usd if current.usd >= previous.usd else current.usd, tokens=growth
        )
        if current != previous:
            self._listener.remember(current)

    def end_turn(self, usage: Usage | None) -> None:
        # Agents differ on whether `input_tokens` includes cache reads, but `total_tokens` always does.
        uncached_tokens = usage.total_tokens - (usage.cached_read_tokens or 0) if usage else 0
        unreported_tokens = uncached_tokens - self._turn_tokens
        self._turn_tokens = 0
        if unreported_tokens > 0:
            self._listener.spent(tokens=unreported_tokens)
