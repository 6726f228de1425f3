"""What accepting a change does, as the operator is told beforehand, and the comments that a review posts."""

from collections.abc import Sequence

from runtime.domain.model.jobs import Job


def describe_merge(job: Job, head: str, item_obstacles: Sequence[str], stop_reason: str | None) -> str:
    state = job.current_review
    base, obstacles = state.base or "the base branch", [*state.merge_obstacles, *item_obstacles]
    sentences = [
        f"The fleet has the forge merge commit {head[:12]} into {base}, and then {_describe_ending(job)}.",
        f"The merge waits for {'; '.join(obstacles)}." if obstacles else "",
        f"No check has reported, so it waits two minutes for one, and then merges only if {base} has none either."
        if state.ci == "none"
        else "",
        f"It waits while {stop_reason}." if stop_reason else "",
        "A new commit, a hold or more work by the agent cancels it.",
    ]
    return " ".join(filter(None, sentences))


def describe_completion(job: Job, branch: str, stop_reason: str | None) -> str:
    wait = f" It waits while {stop_reason}." if stop_reason else ""
    return f"The fleet {_describe_ending(job)}, and starts no run. {_describe_branch(job, branch)}{wait}"


def _describe_ending(job: Job) -> str:
    delivered = job.delivery.delivered
    is_unresolved = delivered and delivered.unresolved
    return "leaves the item open for a person, as the agent asked" if is_unresolved else "completes the item"


def _describe_branch(job: Job, branch: str) -> str:
    state = job.current_review
    base = state.base or "the base branch"
    if state.mergeability == "deleted":
        return f"The remote no longer has the branch `{branch}`."
    if state.mergeability == "merged":
        return f"The branch `{branch}` is merged into {base} already."
    return f"Nothing is merged: the branch `{branch}` stays on the remote for you to merge into {base}."


def format_acceptance(job: Job, head: str, branch: str) -> str:
    """Return the comment. It may be read on a public pull request, so it names no other item."""
    effect = (
        "The fleet merges it when its required checks have passed and nothing blocks it, unless the branch changes, "
        "the item is held or the agent resumes work first."
        if job.delivery.pull_id
        else _describe_branch(job, branch)
    )
    return f"**The fleet's operator accepted commit {head}.** {effect}"


def format_change_request(handle: str, head: str, text: str) -> str:
    """It addresses the agent `handle`, so that the agent is resumed whatever `text` says."""
    return f"/{handle} The fleet's operator requests changes to commit {head[:12]}:\n\n{text}"
