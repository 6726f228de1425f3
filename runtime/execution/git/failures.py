"""Classifies the failure of a git command that reached a remote."""

import re

from runtime.domain.errors import PushForbidden, PushRejected, RemoteUnauthorized, RemoteUnavailable, WorkspaceError
from runtime.tls import add_trust_advice

_TRANSIENT = re.compile(
    r"could not resolve|failed to connect|couldn't connect|unable to connect|unable to look up|timed out|too slow"
    r"|connection (refused|reset|closed)|is unreachable|no route to host|empty reply|(recv|send) failure"
    r"|(error:|http|response) (5\d\d|429|408)|early eof|unexpected disconnect|hung up unexpectedly|broken pipe"
    r"|transfer closed|not closed cleanly|ssl_error_syscall|non-properly terminated|couldn't find remote ref"
    r"|dial tcp|i/o timeout|server error|rate limit",
    re.IGNORECASE,
)
_UNAUTHORIZED = re.compile(r"authentication failed|could not read (username|password)", re.IGNORECASE)
_PERMANENT = re.compile(r"\[remote rejected\]|(error:|http) (40[0345]|413)", re.IGNORECASE)
_BRANCH_MOVED = re.compile(r"\[rejected\]|cannot lock ref|failed to update ref|incorrect old value")
_FORBIDDEN = re.compile(
    r"not allowed to (push|create|upload)|(is|was|been) archived|archived (repo|project)|read.only|error: 403"
    r"|permission to \S+ denied|permission denied for writing|creations being restricted|cannot update this protected"
    r"|must be made through a pull request|not authorized to push|push restricted",
    re.IGNORECASE,
)
_ACCESS_DENIED = re.compile(
    r"denied|forbidden|unauthorized|permission|not (allowed|permitted|enabled|found)|error: 40[1345]", re.IGNORECASE
)
_MAINTENANCE = re.compile(r"maintenance|temporar(y|ily)|try again", re.IGNORECASE)


class BranchMoved(WorkspaceError):
    """The remote's branch is no longer the commit that the push expected."""


def classify_failure(command: str, output: str) -> RemoteUnavailable | WorkspaceError:
    """`output` is what `git <command>` printed, with credentials removed."""
    if re.search("could not read (Username|Password)", output):
        output += " (the credential is missing or was not accepted)"
    message = f"git {command} failed: {add_trust_advice(output)}"
    if re.search(r"error: 30\d", output):
        return RemoteUnauthorized(
            f"{message} (a redirect, which the credential does not follow: if the repository was renamed, put its "
            "new address in the repository's `url` in the fleet file)"
        )
    if command == "push" and _BRANCH_MOVED.search(output):
        return BranchMoved(message)
    if command == "push" and _FORBIDDEN.search(output):
        return PushForbidden(message)
    if not _PERMANENT.search(output):
        if _UNAUTHORIZED.search(output):
            return RemoteUnauthorized(message)
        if _TRANSIENT.search(output):
            return RemoteUnavailable(message)
    return PushRejected(message) if command.endswith("push") else WorkspaceError(message)


def is_access_refused(error: RemoteUnavailable | WorkspaceError) -> bool:
    """Return True if `error`, from a push that sent nothing, shows that the credential may not push."""
    if _MAINTENANCE.search(str(error)):
        return False
    if isinstance(error, WorkspaceError):
        return bool(_ACCESS_DENIED.search(str(error)))
    return isinstance(error, PushForbidden | RemoteUnauthorized)
