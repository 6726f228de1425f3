"""Which checks count, for the CI watch and for pull requests, and which failures a pull request's base shares."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from runtime.domain.model.pulls import CheckResult, Checks

_TRIGGER_SUFFIX = re.compile(r" \((?:push|pull_request)\)$")
"""Some forges end a job's name with the event that started it, so one job has two names."""


class CheckStatus(NamedTuple):
    """The required checks of one commit, by state."""

    commit: str
    passed: tuple[CheckResult, ...] = ()
    failed: tuple[CheckResult, ...] = ()
    running: tuple[CheckResult, ...] = ()
    cancelled: tuple[CheckResult, ...] = ()
    missing: tuple[str, ...] = ()
    """The required patterns that match no reported check."""
    is_absent: bool = False
    """No setting names the required checks and none has reported: there is no CI, or it has yet to start."""
    optional: tuple[CheckResult, ...] = ()
    """The checks that do not count."""

    @property
    def is_passed(self) -> bool:
        return not (self.failed or self.running or self.cancelled or self.missing or self.is_absent)


def evaluate_checks(checks: Checks, patterns: Sequence[str] | None) -> CheckStatus:
    """Return the status of the `checks` that match `patterns`, or with None those that a change started."""
    if patterns is None:
        required = [check for check in checks.checks if check.is_triggered_by_change]
    else:
        required = [check for check in checks.checks if any(is_match(check.name, each) for each in patterns)]
    return CheckStatus(
        commit=checks.commit,
        passed=tuple(check for check in required if check.state == "success"),
        failed=tuple(check for check in required if check.state == "failure"),
        running=tuple(check for check in required if check.state == "pending"),
        cancelled=tuple(check for check in required if check.state == "cancelled"),
        missing=tuple(each for each in patterns or () if not any(is_match(check.name, each) for check in required)),
        is_absent=patterns is None and not required,
        optional=tuple(check for check in checks.checks if check not in required),
    )


def add_startup_failures(status: CheckStatus, checks: Checks) -> CheckStatus:
    """Return a pull request's `status` with the workflows that could not start, if they may be why a check is missing.

    It does not apply to a branch, which may never run a check that its pull requests require.
    """
    failures = (check for check in checks.failed if check.is_startup_failure and check.is_triggered_by_change)
    failed = tuple(dict.fromkeys((*status.failed, *failures))) if status.missing else status.failed
    return status._replace(failed=failed, optional=tuple(check for check in status.optional if check not in failed))


def is_match(name: str, pattern: str) -> bool:
    """A name such as `test [linux]` matches itself, although `fnmatch` reads its brackets as a character class."""
    return name == pattern or fnmatchcase(name, pattern)


def convert_to_push_patterns(patterns: Sequence[str], checks: Checks) -> tuple[str, ...]:
    """Return `patterns` for a branch's own `checks`, on which a pull request's job has the name of its push run."""
    return tuple(
        pattern
        if any(is_match(check.name, pattern) for check in checks.checks)
        else _TRIGGER_SUFFIX.sub(" (push)", pattern)
        for pattern in patterns
    )


def is_shared_failure(check: CheckResult, base: Checks, *, was_shared: bool) -> bool:
    """Return True if the job of the failed `check` fails on `base`, or `was_shared` and has not passed there since."""
    name = _TRIGGER_SUFFIX.sub("", check.name)
    states = {each.state for each in base.checks if _TRIGGER_SUFFIX.sub("", each.name) == name}
    if "failure" in states or not was_shared:
        return "failure" in states
    # If the base has finished without that job, the job was removed or renamed.
    states = states or {each.state for each in base.checks if each.is_triggered_by_change} - {"cancelled"}
    return not states or bool(states & {"pending", "cancelled"})
