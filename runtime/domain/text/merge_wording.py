"""The fixed texts that the fleet posts about updating and merging a pull request."""

from collections.abc import Sequence

from runtime.domain.text.formatting import format_code_block, truncate_text

MAX_REASON_LENGTH = 1000
UNSCHEDULED = "It was removed from the merge queue, or its auto-merge was disabled."


def format_approval_request(approvers: Sequence[str]) -> str:
    mentions = " ".join(f"@{name}" for name in approvers)
    return (
        f"{mentions} I had this branch updated with its base, so its last commit is not the one that you approved. "
        "Approve it again, and I will merge it once its checks pass."
    )


def format_merge_refusal(reason: str, *, is_accepted: bool = False) -> str:
    state, remedy = ("accepted", "accept") if is_accepted else ("approved", "approve")
    return (
        f"This is {state} and no required check is outstanding, but it was not merged:\n\n"
        f"{format_code_block(truncate_text(reason, MAX_REASON_LENGTH))}\n\n"
        f"Merge it yourself, or remove the cause and {remedy} it again. I will not try again until then."
    )


def format_update_refusal(reason: str) -> str:
    return (
        "This branch is behind its base, and I could not have it updated:\n\n"
        f"{format_code_block(truncate_text(reason, MAX_REASON_LENGTH))}\n\nPlease update it yourself."
    )
