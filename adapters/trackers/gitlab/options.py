"""The keys of a `kind = "gitlab"` table."""

import re
from typing import Any, ClassVar

from adapters.forge.options import RepoOptions
from runtime.api import Connection


class Options(RepoOptions, frozen=True):
    entry_pattern: ClassVar[re.Pattern[str]] = re.compile(r"(?:\w[\w.-]*/)+(?:\*|(?!\.\.?$)[\w.-]+)", re.ASCII)
    """Groups nest, so a project's path has two segments or more."""
    confidential_issues: bool = False
    """Whether the fleet sees the confidential issues of private projects. It never sees those of other projects."""


def get_site_url(connection: Connection[Any]) -> str:
    """Return the address of the server's pages, including any sub-path, with no trailing slash."""
    return connection.endpoint.strip().rstrip("/").removesuffix("/api/v4")
