"""A branch's protection and rulesets, from the routes that need no administrator."""

import glob
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from adapters.trackers.github.api import GitHubApi
from runtime.api import NotFound, Rejected, build_path

MERGE_METHODS = ("merge", "squash", "rebase")


class _RequiredCheck(Struct):
    context: str


class _StatusChecks(Struct, frozen=True):
    enforcement_level: str = ""
    contexts: tuple[str, ...] = ()


class _Protection(Struct, frozen=True):
    required_status_checks: _StatusChecks = _StatusChecks()


class _Commit(Struct):
    sha: str


class Branch(Struct):
    commit: _Commit
    protection: _Protection = _Protection()
    """Classic branch protection. It does not include rulesets."""


class _Parameters(Struct, frozen=True):
    required_status_checks: tuple[_RequiredCheck, ...] = ()
    allowed_merge_methods: tuple[str, ...] = MERGE_METHODS


class _Rule(Struct):
    type: str
    parameters: _Parameters = _Parameters()


class BranchRules(GitHubApi):
    async def get_branch_details(self, branch: str) -> Branch | None:
        """Return None if `branch` does not exist."""
        try:
            return (await self.request_repo("GET", build_path("branches", branch))).json(Branch)
        except NotFound:
            return None

    async def list_required_checks(self, branch: str) -> Sequence[str] | None:
        details = await self.get_branch_details(branch)
        protection = details.protection.required_status_checks if details else _StatusChecks()
        names = [] if protection.enforcement_level == "off" else list(protection.contexts)
        for rule in await self._list_rules(branch):
            names += (check.context for check in rule.parameters.required_status_checks)
        return list(map(glob.escape, dict.fromkeys(names))) or None  # a matrix job's name may contain brackets

    async def list_permitted_merge_methods(self, branch: str) -> list[str]:
        """Return the methods that every ruleset of `branch` allows."""
        methods = set(MERGE_METHODS)
        with suppress(Rejected):  # the merge itself is refused if a ruleset forbids its method
            for rule in await self._list_rules(branch):
                is_linear = rule.type == "required_linear_history"
                allowed = ("squash", "rebase") if is_linear else rule.parameters.allowed_merge_methods
                methods.intersection_update(allowed)
        return [method for method in MERGE_METHODS if method in methods]

    async def _list_rules(self, branch: str) -> list[_Rule]:
        try:
            return await self.list_rows(build_path("rules", "branches", branch), _Rule)
        except Rejected as error:
            if isinstance(error, NotFound) or "upgrade" in str(error).lower():  # the server or plan has no rulesets
                return []
            raise
