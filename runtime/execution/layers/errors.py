"""The errors that callers of this package tell apart."""

from runtime.domain.errors import WorkspaceError


class FilesMissing(WorkspaceError):
    """Part of a prepared result or an overlay has been lost, so git would report deletions that nobody made."""


class MountFailed(WorkspaceError):
    """This host cannot mount the overlay. Its files are complete."""
