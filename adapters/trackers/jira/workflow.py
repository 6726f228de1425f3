"""Selects the workflow transition for a target status, and fills in its screen."""

from collections.abc import Sequence
from typing import Any

from adapters.trackers.jira.options import Statuses
from adapters.trackers.jira.payloads import Transition, is_cancellation
from runtime.api import StateType, normalize_name

# Used when a workflow has no status of a type. Completed work never falls back to canceled.
_FALLBACK_TYPES: dict[StateType, StateType] = {"canceled": "completed", "triage": "unstarted", "backlog": "unstarted"}


def find_transition(
    transitions: Sequence[Transition], status_name: str | None, state_type: StateType | None, statuses: Statuses
) -> Transition | None:
    """Return an available transition to a status of `state_type`, or to `status_name` if that is None."""
    available = [transition for transition in transitions if transition.is_available]
    # The fleet file may name a status whose type cannot be derived from its name.
    name = normalize_name(getattr(statuses, state_type, "") if state_type else status_name or "")
    matches = [transition for transition in available if normalize_name(transition.to.name) == name]
    matches += [transition for transition in available if transition.to.get_state_type() == state_type]
    if matches or state_type not in _FALLBACK_TYPES:
        return next(iter(matches), None)
    return find_transition(transitions, None, _FALLBACK_TYPES[state_type], statuses)


def build_screen_fields(transition: Transition, is_canceled: bool) -> dict[str, Any]:
    """Return the fields to send with `transition`: a resolution, if its screen has one."""
    field = transition.fields.get("resolution")
    if field is None or not (field.required or is_canceled):
        return {}
    resolutions = [value for value in field.allowed_values if isinstance(value, dict) and "id" in value]
    matching = [resolution for resolution in resolutions if is_cancellation(resolution.get("name", "")) == is_canceled]
    return {"resolution": {"id": (matching or resolutions)[0]["id"]}} if resolutions else {}
