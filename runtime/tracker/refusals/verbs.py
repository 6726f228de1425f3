"""What each request of the tracker and forge ports is for, and what its refusal means."""

from typing import Literal, NamedTuple


class Verb(NamedTuple):
    kind: Literal["read", "write"]
    action: str
    """Completes "The fleet cannot …"."""
    fallback: str = ""
    """How the fleet works without it. Empty if work depends on it."""
    may_be_missing: bool = False
    """`NotFound` says that the target was deleted, and is no refusal."""
    report_threshold: int | None = 1
    """The number of consecutive refusals that is a problem. None if a refusal is an answer that the caller acts on."""


VERBS = {
    "whoami": Verb("read", "read its own account"),
    "changes": Verb("read", "read the change feed"),
    "candidates": Verb("read", "list open items"),
    "in_states": Verb("read", "list items by state"),
    "list_closed_items": Verb("read", "list closed items"),
    "fetch": Verb("read", "fetch items by id"),
    "read": Verb("read", "read an item's thread", may_be_missing=True),
    "missed": Verb("read", "read earlier comments", may_be_missing=True),
    "blockers": Verb("read", "read blockers", may_be_missing=True),
    "can_write": Verb("read", "read an account's permission", "Accounts that `trusted` omits are ignored."),
    "is_member": Verb("read", "read an account's membership", "Any ignored account is reported as a member."),
    "list_label_ids": Verb("read", "read the labels' ids"),
    "get_board_uid": Verb("read", "read the board's identity"),
    "list_attachments": Verb("read", "list attachments", "Agents work without them.", may_be_missing=True),
    # One file may be too large, or belong to another project.
    "download_attachment": Verb("read", "download attachments", "Agents work without them.", True, report_threshold=3),
    "git_authorization": Verb("read", "get a credential for git"),
    "default_branch": Verb("read", "read the default branch"),
    "find_pull": Verb("read", "find a branch's pull request"),
    "pull": Verb("read", "read a pull request", may_be_missing=True),
    "reviews": Verb("read", "read reviews", may_be_missing=True),
    "checks": Verb("read", "read CI results", "Failures reach no agent, and the fleet merges nothing."),
    "list_required_checks": Verb(
        "read", "read branch protection", "Every check counts, unless `required_checks` is set."
    ),
    "log_tail": Verb("read", "read a failed job's log", "Agents get only the job's name and summary.", True),
    "get_commit_identity": Verb(
        "read", "read its commit identity", "Commits link to no account, unless `commit` is set."
    ),
    "prepare_labels": Verb("write", "check or create labels"),
    "acknowledge": Verb("write", "acknowledge claims", "Work continues without that.", may_be_missing=True),
    "comment": Verb("write", "post comments", may_be_missing=True),
    "edit_comment": Verb("write", "edit comments", may_be_missing=True),
    "delete_comment": Verb("write", "delete comments", may_be_missing=True),
    "update": Verb("write", "update items", may_be_missing=True),
    "create": Verb("write", "create items"),
    "link": Verb("write", "link items", may_be_missing=True),
    "remove_blocker": Verb("write", "remove blockers", may_be_missing=True),
    "open_pull": Verb("write", "open pull requests"),
    "open_draft_pull": Verb("write", "open pull requests"),
    "edit_pull": Verb("write", "edit pull requests", may_be_missing=True),
    "submit_review": Verb("write", "submit reviews", may_be_missing=True),
    "reply_to_thread": Verb("write", "reply in review threads", may_be_missing=True),
    "resolve_thread": Verb("write", "resolve review threads", may_be_missing=True),
    "cancel_merge": Verb("write", "cancel merges", may_be_missing=True),
    # The worker explains these two on the pull request.
    "update_branch": Verb("write", "update branches", report_threshold=None),
    "merge_pull": Verb("write", "merge pull requests", report_threshold=None),
    # The session reporter shows one problem for these three.
    "open_session": Verb("write", "open agent sessions", report_threshold=None),
    "post_activity": Verb("write", "post agent activities", report_threshold=None),
    "update_session": Verb("write", "update agent sessions", report_threshold=None),
    # Its parts are then sent separately.
    "comment_with": Verb("write", "comment and update in one write", report_threshold=None),
    # Many projects allow no sub-item, and a plan needs none.
    "add_child": Verb("write", "add sub-items", report_threshold=None),
    # The agent wrote the request, and gets the error.
    "call": Verb("write", "send a tool's request", report_threshold=None),
}
OTHER_METHODS = (
    "check",
    "check_pull_access",
    "check_merge_access",
    "watch",
    "authentic",
    "get_repositories",
    "select_repository",
    "get_read_error",
)
"""The remaining methods of the ports: the start-up checks, a stream, and those that send no request."""
