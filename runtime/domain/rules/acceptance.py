"""What the operator sees of a change in review, and when it may be accepted."""

from itertools import chain

from runtime.domain.model.pulls import Pull
from runtime.domain.model.review_state import CheckSummary, CiState, Mergeability, ReviewState
from runtime.domain.rules.checks import CheckStatus
from runtime.domain.text.formatting import truncate_to_line

MAX_CHECKS = 50
MIN_COMMIT_LENGTH = 7
_MAX_URL_LENGTH = 500


def summarize_checks(status: CheckStatus) -> tuple[CheckSummary, ...]:
    """Return the first `MAX_CHECKS` checks: the required ones, those that need attention first, and then the others."""
    missing = (CheckSummary(name=truncate_to_line(name, 200), state="missing") for name in status.missing)
    failed, unfinished, passed, optional = (
        [
            CheckSummary(
                name=truncate_to_line(check.name, 200),
                state=check.state,
                summary=truncate_to_line(check.summary, 200),
                url=check.url if len(check.url) <= _MAX_URL_LENGTH else "",
                is_required=checks is not status.optional,
            )
            for check in checks
        ]
        for checks in (status.failed, status.cancelled + status.running, status.passed, status.optional)
    )
    return tuple(chain(failed, unfinished, missing, passed, optional))[:MAX_CHECKS]


def get_ci_state(status: CheckStatus) -> CiState:
    """Return the combined state of the required checks."""
    if status.failed:
        return "failed"
    if status.running or status.missing or status.cancelled:
        return "pending"
    return "passed" if status.passed else "none"


def get_mergeability(pull: Pull) -> Mergeability:
    return "conflicted" if pull.conflicted else "behind" if pull.is_behind else "draft" if pull.is_draft else "clean"


def find_merge_refusal(state: ReviewState) -> str | None:
    """Return why the commit of `state` cannot be accepted for a merge. Other obstacles only delay the merge."""
    if state.ci == "failed":
        names = ", ".join(check.name for check in state.checks if check.is_required and check.state == "failure")
        return f"a required check has failed ({truncate_to_line(names, 200)})"
    if state.mergeability == "conflicted":
        return f"it conflicts with {state.base}"
    if state.mergeability == "behind":
        return f"the forge merges it only after an update from {state.base}, which makes a new commit"
    return None
