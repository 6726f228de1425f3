"""The names of repositories in `/metrics`, which needs no token."""

from runtime.control.fleet import Fleet
from runtime.domain.rules.visibility import is_public
from runtime.tracker.scopes import find_named_repository

PRIVATE_LABEL = "(private)"


def get_repository_label(fleet: Fleet, display_name: str) -> str:
    """Return `display_name` if it is a `repos` table's or a public repository's, and otherwise `PRIVATE_LABEL`."""
    if not display_name or display_name in fleet.settings.repos or fleet.settings.server.metrics_name_private:
        return display_name
    location = find_named_repository(fleet.boards, display_name)
    return display_name if location and is_public(location.repository) else PRIVATE_LABEL
