"""The client of one project."""

from adapters.trackers.gitlab.attachments import Uploads
from adapters.trackers.gitlab.children import ChildItems
from adapters.trackers.gitlab.edits import Edits
from adapters.trackers.gitlab.labels import ProjectLabels
from adapters.trackers.gitlab.links import IssueLinks
from adapters.trackers.gitlab.project_feed import ProjectFeed
from adapters.trackers.gitlab.pull_verbs import ForgeVerbs
from adapters.trackers.gitlab.webhooks import Webhooks


class GitLabClient(
    ForgeVerbs,
    ChildItems,
    Edits,
    IssueLinks,
    ProjectFeed,
    ProjectLabels,
    Uploads,
    Webhooks,
):
    git_username = "oauth2"
