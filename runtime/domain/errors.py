"""Errors that are shown to people. Each message is one sentence that names the cause and holds no secret."""

import re
from contextlib import suppress
from datetime import UTC, datetime


class BoardmateError(Exception):
    """The base of every error that needs no traceback."""

    def __str__(self) -> str:
        """The message can always be stored and sent, although it may quote a file name that is not UTF-8."""
        return super().__str__().encode(errors="backslashreplace").decode()


class SettingsError(BoardmateError):
    """The fleet file, or something that it names, is wrong. The program exits with 2."""


class StateDirectoryLocked(SettingsError):
    """Another process holds the lock on the state directory."""


class RepoUnreachable(SettingsError):
    """A repository's address does not answer, which may be an outage. Start-up waits for it."""


class UnstorableRow(BoardmateError):
    """A value cannot be written to the state database. The table is unchanged, and other writers are not affected."""


class TrackerError(BoardmateError):
    """A request to a tracker or forge failed."""


class Unavailable(TrackerError):
    """The request can be retried. A write may have been applied nevertheless."""


class RateLimited(Unavailable):
    """The request was not applied, and the credential may send none for `retry_after` seconds.

    With a `route`, only the requests that share that name are limited. The core then goes on with other reads and
    writes, so the client must refuse those on `route` without sending them, as `Http` does.
    """

    def __init__(self, message: str, retry_after: float, route: str = "") -> None:
        super().__init__(message)
        self.retry_after, self.route = retry_after, route


class Unauthorized(Unavailable):
    """The credential is rejected. It stops start-up; later it is retried, so that no write is lost."""


class TrackerReadOnly(Unavailable):
    """The project is archived and accepts no write. Writes are retried, and no run starts meanwhile."""


class RepositoryUnavailable(Unavailable):
    """One repository of an organisation is archived, hidden or lost. Its items still exist, and the others go on."""


class UnexpectedReply(Unavailable):
    """The address replies, but not as the tracker's API does. It stops start-up; later it is retried."""


class Rejected(TrackerError):
    """The same request will never succeed."""


class NotFound(Rejected):
    """The item or comment does not exist."""


class LabelNotFound(Rejected):
    """A write names a label that does not exist. If it is a protocol label, the fleet creates it and writes again."""


class AgentError(BoardmateError):
    """The agent could not start, died, or answered with an error. It counts as a failed attempt."""


class AgentRateLimited(AgentError):
    """The model's provider asked the agent to slow down. It is not an attempt.

    `reset_at` is the Unix time at which the provider said that the limit ends. It becomes part of the message, which
    is all that remains of an error that a runner has masked and sent.
    """

    def __init__(self, message: str = "", reset_at: float | None = None) -> None:
        if reset_at is not None:
            with suppress(ValueError, OverflowError, OSError):
                message += f" (resets at {datetime.fromtimestamp(reset_at, UTC).isoformat(timespec='seconds')})"
        super().__init__(message)

    @property
    def reset_at(self) -> float | None:
        if match := re.search(r"\(resets at (\S{19}\+00:00)\)$", str(self)):
            with suppress(ValueError):
                return datetime.fromisoformat(match[1]).timestamp()
        return None


class QuotaExceeded(AgentRateLimited):
    """The account's quota or credit is spent. It is not an attempt, and the executor's `fallback` takes over."""


class ProviderOutage(AgentError):
    """The model's provider is unreachable or overloaded, or has an internal error. It is not an attempt."""


class TemporaryFailure(AgentError):
    """The agent's program asks to be run again later, for any reason. It is not an attempt."""


class SessionUnusable(AgentError):
    """The session cannot take another turn. The next run gets a new one, with the thread replayed."""


class SessionOverflow(SessionUnusable):
    """The session exceeds the model's context window or output limit."""


class InterruptIgnored(AgentError):
    """The agent continued after it was interrupted. Its session can take no more turns."""


class WorkspaceError(BoardmateError):
    """A hook, `verify` or git failed in a way that a retry will not fix. It counts as a failed attempt."""


class LimitExceeded(WorkspaceError):
    """A command was killed for its use of memory, disk or processes. That is the item's fault, not the executor's."""


class PublishRefused(WorkspaceError):
    """The work cannot be published as it is. The message gives each finding and its remedy."""


class PushRejected(WorkspaceError):
    """The remote refused a push, possibly because of its content."""


class RemoteUnavailable(BoardmateError):
    """The git remote, or the host that runs the agent, cannot be reached now. It is not an attempt."""


class RemoteUnauthorized(RemoteUnavailable):
    """The git remote rejects the credential. It stops start-up; later it is retried like an outage."""


class PushForbidden(RemoteUnavailable):
    """The remote refuses every push, whatever its content: it is archived, or a rule or permission forbids it."""


class SharedSetupFailed(RemoteUnavailable):
    """The `setup` whose result this workspace needs has failed. Only other workspaces' attempts count."""


class HostLost(RemoteUnavailable):
    """The host of a run died or was cut off. The work goes on at once, there or elsewhere."""


def is_outage(error: Exception) -> bool:
    """Return True if `error`, raised while connecting to a tracker, does not point to a wrong setting."""
    return isinstance(error, Unavailable) and not isinstance(error, Unauthorized | UnexpectedReply)


def get_innermost_error(error: Exception) -> Exception:
    """Return the first exception inside the nested exception groups of `error`."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
