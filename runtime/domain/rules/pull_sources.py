"""Where a workspace gets a pull request's commits, what may run on them, and whether the fleet may add to them."""

from collections.abc import Collection

from msgspec.structs import replace

from runtime.domain.model.labels import Labels
from runtime.domain.model.pulls import Pull, PullSource
from runtime.domain.model.settings import AGENT_SETTINGS_PATHS, Hooks, RepoSettings

AGENT_INPUT_PATTERNS = (
    *(path.rstrip("/") for path in AGENT_SETTINGS_PATHS),  # with the slash, a symbolic link would not match
    ".agents",
    "AGENTS.md",
    "AGENTS.override.md",
    "CLAUDE.md",
    "CLAUDE.local.md",
    "GEMINI.md",
    "/.env",
)
"""The settings and instructions that agent programs load by themselves. An untrusted checkout omits them."""


def select_source(pull: Pull, *, is_author_trusted: bool, is_offered: bool) -> PullSource:
    """A run that publishes nothing reads the forge's ref, which outlives the branch and also covers forks."""
    return PullSource(
        id=pull.id,
        branch=pull.branch,
        base=pull.base if pull.state == "open" else "",  # the base of a closed one may have been deleted
        ref=None if is_offered else pull.head_ref or None,
        fork_url=pull.fork_url if is_offered and pull.is_from_fork else None,
        is_trusted=is_author_trusted and not pull.is_from_fork,
    )


def adapt_repo(repo: RepoSettings, source: PullSource, fleet_branch_prefix: str) -> RepoSettings:
    """Return `repo` with the base branch of `source`, and without the commands that must not run on its code."""
    repo = replace(repo, base=source.base or repo.base)
    if not source.is_trusted:
        return replace(repo, setup="", verify="", hooks=Hooks(timeout=repo.hooks.timeout))
    if source.base.startswith(fleet_branch_prefix):  # set-up never runs code that an agent has pushed
        return replace(repo, setup="", hooks=replace(repo.hooks, after_create=""))
    return repo


def find_push_refusal(pull: Pull, reserved_branches: Collection[str], fleet_branch_prefix: str) -> str | None:
    """Return why the fleet must not push to the branch of the offered `pull`, in words for its author."""
    if not pull.base:
        return "this forge does not tell me which repository its branch is in"
    if pull.is_from_fork:
        return None if pull.fork_url else "its branch is in a fork that does not allow edits by maintainers"
    if pull.branch in reserved_branches:
        return "its branch is the repository's default or base branch, which I never push to"
    if pull.branch.startswith(fleet_branch_prefix):
        return "its branch belongs to another item, which is the one to offer"
    return None


def format_refusal(reason: str, labels: Labels) -> str:
    return (
        f"I cannot work on this pull request: {reason}. I have removed `{labels.ready}`; add it again once that has "
        "changed. You can still mention me here for a review or an answer."
    )
