"""The settings of the `jira` and `jira-mcp` trackers, and the JQL that is derived from them."""

import base64
import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

ACCOUNT_ID = r"[0-9a-f]{24}|(?:\d+|qm|ug)(?::[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}){1,2}"
"""An account id, which is the only name that Jira Cloud has for a person."""

_PROJECT_KEY = r"[A-Za-z]\w+"
_PAGE_PATH = re.compile(r"/(?:rest/api/\w+|browse/\w[\w-]*|projects/[A-Z]\w+|secure/\w+\.jspa)(?:[/?#].*)?$")
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S)
_NAMED_PROJECT = re.compile(rf"""\bproject\s*(?:=|in\s*\()\s*(["']?)({_PROJECT_KEY})\1(?![\w-])""", re.I | re.A)
_VOLATILE_FIELD = re.compile(
    r"""(?<![\w"'])["']?(status|statusCategory|resolution|assignee|updated)["']?\s*"""
    r"(?:[=!<>]|\b(?:in|is|not|was|changed)\b)",
    re.I,
)


class Statuses(Struct, frozen=True, forbid_unknown_fields=True):
    """Which status to move to, where a workflow offers several of one category."""

    unstarted: str = "To Do"
    started: str = "In Progress"
    completed: str = "Done"
    canceled: str = "Cancelled"


class Visibility(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["role", "group"]
    value: str


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    projects: tuple[str, ...] | str = ()
    """Project keys. The fleet creates its issues in the first."""
    jql: str = ""
    email: str = ""
    site: str = ""
    """The site's browser URL, if it differs from the endpoint."""
    issue_type: str = "Task"
    subtask_type: str = ""
    """The type of a plan's steps below an issue that is no epic. If empty, they get `issue_type` and no parent."""
    statuses: Statuses = Statuses()
    blocks_link: str = "Blocks"
    comment_visibility: Visibility | None = None
    """The project role or group to which the fleet restricts its comments."""

    def __post_init__(self) -> None:
        if not all(re.fullmatch(_PROJECT_KEY, key, re.A) for key in self.keys):
            raise ValueError('projects must be project keys, such as ["ENG"]')
        if not self.home_project:
            raise ValueError("projects is missing; set it, or name a project's key in jql")
        if not _is_balanced(_mask_strings(self.filter)):
            raise ValueError("jql has a quote or a bracket that is not closed")
        if match := _VOLATILE_FIELD.search(self.filter):
            raise ValueError(f"jql must not test {match[1]}, or an issue would leave the results during its run")

    @property
    def keys(self) -> list[str]:
        entries = self.projects.split(",") if isinstance(self.projects, str) else self.projects
        return [key.strip().upper() for key in entries if key.strip()]

    @property
    def home_project(self) -> str:
        match = _NAMED_PROJECT.search(self.jql)
        return self.keys[0] if self.keys else match[2].upper() if match else ""

    @property
    def filter(self) -> str:
        """`jql` without the ordering that a saved filter ends with."""
        order = re.search(r"\border\s+by\b", _mask_strings(self.jql), re.I)
        return self.jql[: order.start() if order else None].strip()

    def build_scope(self, tracking_label: str) -> str:
        """Return JQL for every issue of this tracker. Tracking issues are included whatever `jql` selects."""
        projects = f"project in ({quote_values(self.keys)})"
        if not self.filter:
            return projects
        selection = f"{projects} AND ({self.filter})" if self.keys else self.filter
        tracking = f"project = {quote_values([self.home_project])} AND labels = {quote_values([tracking_label])}"
        return f"(({selection}) OR ({tracking}))"


class ToolNames(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults are those of Atlassian's Rovo MCP Server, version 2."""

    whoami: str = "atlassianUserInfo"
    search: str = "searchJiraIssuesUsingJql"
    get_issue: str = "getJiraIssue"
    create_issue: str = "createJiraIssue"
    edit_issue: str = "editJiraIssue"
    transitions: str = "listJiraIssueTransitions"
    transition: str = "transitionJiraIssue"
    comments: str = "listJiraIssueComments"
    comment: str = "addOrEditJiraIssueComment"
    edit_comment: str = "addOrEditJiraIssueComment"
    changelog: str = "listJiraIssueChangelogs"
    link: str = "createJiraIssueLink"
    download: str = "downloadJiraIssueAttachment"
    execute_read: str = "executeRead"
    execute_write: str = "executeWrite"


class McpOptions(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: tuple[str, ...] = ()
    """Starts a stdio server, which is used instead of the endpoint."""
    env: tuple[str, ...] = ()
    """The names of the environment variables that are passed to `command`."""
    tool_names: ToolNames = ToolNames()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.site.strip():
            raise ValueError('site is missing; set it to an address such as "https://acme.atlassian.net"')


def quote_values(values: Sequence[str]) -> str:
    """Return `values` as comma-separated JQL strings."""
    return ", ".join('"' + re.sub(r'["\\]', r"\\\g<0>", " ".join(value.split())) + '"' for value in values)


def parse_site_url(text: str) -> str:
    """Return the site's base URL. `text` may be the URL of any of its pages."""
    text = text.strip().rstrip("/")
    if cloud := re.match(r"(?:https?://)?([\w-]+\.atlassian\.net)(?:/|$)", text, re.I):
        return f"https://{cloud[1].lower()}"
    return _PAGE_PATH.sub("", text)


def is_cloud_url(site_url: str) -> bool:
    """Return True if `site_url` is on one of Atlassian's own hosts. Any other may be Cloud or Data Center."""
    return bool(re.match(r"https://(?:[\w-]+\.atlassian\.net|api\.atlassian\.com)(?:/|$)", site_url, re.I))


def build_authorization(api_key: str, email: str) -> str:
    """Return the Authorization header. `api_key` may be `email:token`; with no email, it is a bearer token."""
    key, email = api_key.strip(), email.strip()
    credentials = key if ":" in key else f"{email}:{key}" if email else ""
    return f"Basic {base64.b64encode(credentials.encode()).decode()}" if credentials else f"Bearer {key}"


def _mask_strings(jql: str) -> str:
    return _STRING.sub(lambda match: "_" * len(match[0]), jql)


def _is_balanced(masked_jql: str) -> bool:
    depth = 0
    for character in masked_jql:
        depth += (character == "(") - (character == ")")
        if depth < 0 or character in "\"'":
            return False
    return depth == 0
