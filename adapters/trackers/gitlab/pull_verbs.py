"""The verbs that make the client a forge."""

from adapters.trackers.gitlab.checks import PipelineReader
from adapters.trackers.gitlab.merging import Merges
from adapters.trackers.gitlab.pull_access import PullAccessCheck
from adapters.trackers.gitlab.pull_edits import PullEdits
from adapters.trackers.gitlab.review_writes import ReviewWriter


class ForgeVerbs(Merges, PipelineReader, PullAccessCheck, PullEdits, ReviewWriter):
    """Implements `Forge`, `PullAccess`, `MergeAccess`, `PullEditing`, `RequiredChecks`, `Reviewing` and `Merging`."""
