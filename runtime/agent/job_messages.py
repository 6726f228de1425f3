"""What a run and its tools report to the item's worker, which alone updates the job. See `JobContext.send`."""

from msgspec import Struct

from runtime.domain.model.attachments import AttachmentState
from runtime.domain.model.jobs import Answer
from runtime.domain.model.outcomes import Outcome
from runtime.domain.model.runs import SavedSession


class ItemTextShown(Struct, frozen=True):
    """A prompt contains this title and description."""

    text: tuple[str, str]
    is_author_trusted: bool


class SessionChanged(Struct, frozen=True):
    session: SavedSession | None


class AttachmentsChanged(Struct, frozen=True):
    state: AttachmentState


class AssumptionMade(Struct, frozen=True):
    choice: str


class AnswerChanged(Struct, frozen=True):
    answer: Answer | None


class AnswerReused(Struct, frozen=True):
    line: str
    """From `format_reused_answer`."""


class DecisionRecorded(Struct, frozen=True):
    file_name: str
    text: str


class HostApproved(Struct, frozen=True):
    host: str


class RunAccounted(Struct, frozen=True):
    """The agent has exited with `outcome`, and the run's record is complete."""

    outcome: Outcome


type JobMessage = (
    ItemTextShown
    | SessionChanged
    | AttachmentsChanged
    | AssumptionMade
    | AnswerChanged
    | AnswerReused
    | DecisionRecorded
    | HostApproved
    | RunAccounted
)
