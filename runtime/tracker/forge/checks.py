"""Reads the required checks of a commit, and describes the failed ones for a prompt or an announcement."""

from collections.abc import Sequence
from contextlib import suppress

import anyio

from runtime.domain.errors import Rejected, TrackerError
from runtime.domain.model.pulls import CheckResult, Checks
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.forge import Forge, RequiredChecks
from runtime.domain.rules.checks import CheckStatus, add_startup_failures, convert_to_push_patterns, evaluate_checks
from runtime.domain.text.formatting import clean_text, format_code_block

MAX_CHECKS = 30
MAX_LOGS = 5
LOG_TAIL_LENGTH = 4000
PROTECTION_TTL = 10 * 60
"""Seconds after which branch protection is read again, while a check that it may no longer require has not passed."""


class CheckReader:
    """Follows one branch or pull request. Branch protection is cached, so an idle poll reads only the checks."""

    def __init__(self) -> None:
        self._patterns: Sequence[str] | None = None
        self._cache_key: tuple[str, Checks] | None = None
        self._expires_at = 0.0
        self._is_waiting = False

    async def read_status(self, client: Forge, repo: RepoSettings, base: str, head: str | None = None) -> CheckStatus:
        """Return the status of the checks that the branch `base` requires, on the commit `head` or on `base` itself."""
        checks = await client.checks(head or base)
        patterns: Sequence[str] | None = repo.required_checks
        if patterns is None:
            patterns = await self._read_protection(client, base, checks)
        if patterns and head is None:
            patterns = convert_to_push_patterns(patterns, checks)
        self._is_waiting = not ((status := evaluate_checks(checks, patterns)).is_passed or status.is_absent)
        return status if head is None else add_startup_failures(status, checks)

    async def _read_protection(self, client: Forge, branch: str, checks: Checks) -> Sequence[str] | None:
        if not isinstance(client, RequiredChecks):
            return None
        is_expired = self._is_waiting and anyio.current_time() >= self._expires_at
        if is_expired or self._cache_key != (branch, checks):
            try:
                self._patterns = await client.list_required_checks(branch) or None
            except Rejected:  # the credential may not read it
                self._patterns = None
            self._cache_key, self._expires_at = (branch, checks), anyio.current_time() + PROTECTION_TTL
        return self._patterns


async def describe_failed_checks(client: Forge, failed: tuple[CheckResult, ...]) -> str:
    """Return a code block for each of `failed`. The first `MAX_LOGS` include the end of their log."""
    blocks = []
    for index, check in enumerate(failed[:MAX_CHECKS]):
        lines = [check.name, check.summary[:1000], check.url]
        if index < MAX_LOGS:
            with suppress(TrackerError):
                lines.append((await client.log_tail(check))[-LOG_TAIL_LENGTH:])
        blocks.append(format_code_block(clean_text("\n".join(filter(None, lines)))))
    return "\n\n".join(blocks)
