"""Reads what decides whether a job's pull request may be merged, for its worker and for the outbox alike."""

from msgspec.structs import replace

from runtime.domain.errors import Rejected
from runtime.domain.model.jobs import Job
from runtime.domain.model.pulls import CheckResult, Pull
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.forge import Forge
from runtime.domain.rules.checks import CheckStatus, evaluate_checks
from runtime.domain.rules.merging import (
    FIRST_CHECK_TIMEOUT,
    PullSnapshot,
    collect_verdicts,
    is_accepted,
    is_merge_enabled,
)
from runtime.tracker.board import Board
from runtime.tracker.boards import Boards
from runtime.tracker.forge.checks import CheckReader
from runtime.tracker.forge.clients import get_forge_client
from runtime.tracker.forge.review_feed import read_job_reviews

_UNREADABLE_CHECKS = CheckResult(name="CI results that the token may not read", state="pending")


class PullReader:
    """Follows one pull request on `forge`. A new reader has nothing cached."""

    def __init__(self, boards: Boards, forge: Board) -> None:
        self._boards, self._forge, self._checks = boards, forge, CheckReader()
        self._default_branch = ""

    async def read_snapshot(self, job: Job, repo: RepoSettings, pull: Pull) -> PullSnapshot:
        """Read the checks and reviews of `pull`, which is that of `job`. New review comments go to the inbox."""
        client, state = get_forge_client(self._forge, job.prefix, Forge, repo.repository_id), job.delivery.review
        if not pull.base:
            self._default_branch = repo.base or self._default_branch or await client.default_branch()
            pull = replace(pull, base=self._default_branch)
        head_age = self._forge.clock.local() - state.head_seen_at if state.head == pull.head else 0
        try:
            checks = await self._checks.read_status(client, repo, pull.base, pull.head)
        except Rejected:  # reviews and conflicts still count
            checks = CheckStatus(pull.head, running=(_UNREADABLE_CHECKS,))
        verdicts = collect_verdicts(await read_job_reviews(self._boards, self._forge, job), pull.head)
        job = self._forge.jobs.get_job(job.key) or job  # the operator may have acted during those reads
        verdicts, has_no_ci = verdicts._replace(is_accepted=is_accepted(job, pull.head, pull.base)), False
        is_merge_due = verdicts.is_approved and is_merge_enabled(repo, job, pull.head)
        if is_merge_due and checks.is_absent and head_age >= FIRST_CHECK_TIMEOUT:
            has_no_ci = evaluate_checks(await client.checks(pull.base), None).is_absent
        return PullSnapshot(pull, verdicts, checks, has_no_ci)


def list_item_obstacles(boards: Boards, job: Job) -> list[str]:
    """Return what the merge waits for according to the mirror, other than the conditions of its guard."""
    board, pull_key = boards[job.tracker], boards.get_pull_key(job)
    entry = board.mirror.entry(job.item_id)
    obstacles = [f"the end of item {name}" for name in board.build_snapshot(entry).blockers] if entry else []
    keys = dict.fromkeys(filter(None, (job.key, pull_key)))
    if any(boards.list_pending_comments(key, prefix) for key in keys for prefix in boards.settings.agents):
        obstacles.append("an agent's answer to a comment")
    return obstacles
