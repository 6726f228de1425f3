"""When a pull request that conflicts with its base, or is behind it, is brought up to date.

Each merge may outdate all its siblings again, so they take turns. One keeps the turn until it is merged, closed, held
or outdated again, or until people have left it alone for `TURN_TIMEOUT`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from runtime.domain.model.jobs import Job
from runtime.domain.model.review_state import ReviewState
from runtime.domain.rules.lifecycle import ACTIVE_PHASES
from runtime.kernel import RetryPolicy

TURN_TIMEOUT = 4 * 3600
MAX_UNAPPROVED_UPDATES = 5
UPDATE_POLICY = RetryPolicy(600, 4 * 3600)
"""The minimum interval between two updates of a branch with no run or approval between them."""


class Sibling(NamedTuple):
    """A job whose pull request has the same repository and base branch as the others."""

    job: Job
    is_fix: bool = False
    """Its item fixes a CI-Blocker."""

    @property
    def state(self) -> ReviewState:
        return self.job.delivery.review

    @property
    def priority(self) -> tuple[bool, bool]:
        return self.is_fix, self.state.is_approved


def find_imminent_merge(siblings: Sequence[Sibling], now: float) -> Sibling | None:
    """Return a sibling that the fleet is about to merge, which would undo an update or a resolution."""
    for sibling in siblings:
        ready_at = sibling.state.ready_at
        if sibling.job.phase == "review" and ready_at is not None and now < ready_at + TURN_TIMEOUT:
            return sibling
    return None


def find_predecessor(own: Sibling, siblings: Sequence[Sibling], now: float) -> Sibling | None:
    """Return the sibling for which `own` must wait, or None if it is its turn.

    A fix goes first, then an approved pull request, then the one whose last turn is oldest, then the lowest number.
    """
    holders = (each for each in siblings if _is_turn_holder(each, now) and each.priority >= own.priority)
    waiting = (each for each in siblings if each.job.phase == "review" and each.state.outdated_at is not None)
    first = min([own, *waiting], key=_get_rank)
    return find_imminent_merge(siblings, now) or next(holders, None) or (None if first is own else first)


def is_update_due(state: ReviewState, now: float) -> bool:
    """Return False if another update would only repeat CI for a pull request that nobody has come back to."""
    if not state.update_count:
        return True
    delay = UPDATE_POLICY.compute_delay(state.update_count)
    return state.update_count < MAX_UNAPPROVED_UPDATES and now >= state.updated_at + delay


def _is_turn_holder(sibling: Sibling, now: float) -> bool:
    phase, state = sibling.job.phase, sibling.state
    is_in_review = phase == "review" and now < state.turn_at + TURN_TIMEOUT
    return state.has_turn and (is_in_review or phase in (*ACTIVE_PHASES, "publishing"))


def _get_rank(sibling: Sibling) -> tuple[bool, bool, float, int, str]:
    state = sibling.state
    return not sibling.is_fix, not state.is_approved, state.turn_at, len(state.pull_id), state.pull_id
