"""The labels that hold the protocol's state."""

from typing import Literal, get_args

from msgspec import Struct, structs

Priority = Literal["CI-Blocker", "Critical", "High", "Medium", "Low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
"""Highest first."""


class Labels(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Each label's name on one tracker."""

    ready: str = "agent/ready"
    claimed: str = "agent/claimed"
    needs_input: str = "agent/needs-input"
    review: str = "agent/review"
    assumption: str = "agent/assumption"
    hold: str = "needs feedback"
    tracking: str = "Automation Tracking"
    ci_blocker: str = "Priority/CI-Blocker"
    critical: str = "Priority/Critical"
    high: str = "Priority/High"
    medium: str = "Priority/Medium"
    low: str = "Priority/Low"

    def of(self, priority: Priority) -> str:
        return self.priorities[PRIORITIES.index(priority)]

    @property
    def priorities(self) -> tuple[str, ...]:
        return (self.ci_blocker, self.critical, self.high, self.medium, self.low)

    @property
    def owned(self) -> tuple[str, ...]:
        """The labels that are removed when a claim ends."""
        return (self.claimed, self.needs_input, self.review, self.assumption)

    def by_key(self) -> dict[str, str]:
        """Return each label's name, by its key in the fleet file."""
        return structs.asdict(self)
