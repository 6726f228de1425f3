"""The worker's access to its job. Every update of an existing job by an actor is made here."""

from collections.abc import Callable
from math import inf
from typing import Concatenate, assert_never

from msgspec.structs import replace

from runtime.agent import job_messages
from runtime.agent.job_context import JobContext, build_workspace_spec, format_work_reference
from runtime.agent.services import ExecutorBinding
from runtime.api import AgentSettings, Change, Nudge, mask_secrets, truncate_to_line
from runtime.domain.model.jobs import Job, JobAttempt, JobClaim, JobDelivery, JobPlan
from runtime.domain.model.outcomes import Finished
from runtime.domain.model.preconditions import Precondition
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.domain.rules import escalation, recovery
from runtime.domain.rules.references import qualify_pull_ids
from runtime.domain.text import wording
from runtime.domain.text.masking import mask_strings
from runtime.domain.text.reused_answers import MAX_REUSED_ANSWERS

MAX_ASSUMPTIONS = 100
_ERROR_FIELDS = ("outcome", "feedback")
"""The fields of a job that may quote the output of a hook, a check or git."""


def _build_updater[**Fields](
    _kind: Callable[Fields, object], part: str
) -> Callable[Concatenate[JobHandle, Fields], None]:
    """Return a method that replaces fields of the job's `part`. It has the typed keywords of the Struct `_kind`."""

    def update(handle: JobHandle, /, *_: Fields.args, **changes: Fields.kwargs) -> None:
        for name in _ERROR_FIELDS:
            if changes.get(name):
                changes[name] = mask_strings(changes[name], handle.services.settings.secrets)
        old = getattr(job := handle.job, part)
        if (new := replace(old, **changes)) != old:
            handle.save_job(replace(job, **{part: new}))

    return update


class JobHandle(JobContext):
    update_claim = _build_updater(JobClaim, "claim")
    update_attempt = _build_updater(JobAttempt, "attempt")
    update_delivery = _build_updater(JobDelivery, "delivery")
    _removed_job: Job | None = None

    @property
    def job(self) -> Job:
        """The repository's row. After `remove_job` it is the last value, as the key may have another job by then."""
        job = self._removed_job or self.services.jobs.get_job(self.key)
        assert job is not None
        return job

    @property
    def claim(self) -> JobClaim:
        return self.job.claim

    @property
    def attempt(self) -> JobAttempt:
        return self.job.attempt

    @property
    def delivery(self) -> JobDelivery:
        return self.job.delivery

    @property
    def plan(self) -> JobPlan:
        assert self.job.plan is not None
        return self.job.plan

    def save_job(self, job: Job) -> None:
        if self._removed_job is None:
            self.services.jobs.save_job(job)

    def remove_job(self) -> None:
        self._removed_job = self.job
        self.services.jobs.remove_job(self.key)

    def send(self, message: job_messages.JobMessage) -> None:
        attempt = self.attempt
        match message:
            case job_messages.ItemTextShown(text, is_trusted):
                is_edited = attempt.has_pending_edit or attempt.item_text not in (None, text)
                self.update_attempt(item_text=text, is_author_trusted=is_trusted, has_pending_edit=is_edited)
            case job_messages.SessionChanged(session):
                self.update_attempt(session=session)
            case job_messages.AttachmentsChanged(state):
                self.update_attempt(attachments=state)
            case job_messages.AssumptionMade(choice):
                self.update_attempt(assumptions=(*attempt.assumptions, choice)[:MAX_ASSUMPTIONS])
            case job_messages.AnswerChanged(answer):
                self.update_attempt(answer=answer)
            case job_messages.AnswerReused(line):
                lines = dict.fromkeys((*self.claim.reused_answers, line))
                self.update_claim(reused_answers=tuple(lines)[:MAX_REUSED_ANSWERS])
            case job_messages.DecisionRecorded(file_name, text):
                self.update_attempt(decision_files=attempt.decision_files | {file_name: text})
            case job_messages.HostApproved(host):
                self.update_claim(approved_hosts=tuple(dict.fromkeys((*self.claim.approved_hosts, host))))
            case job_messages.RunAccounted(outcome):
                count = attempt.provider_fault_count + 1 if escalation.is_provider_fault(outcome) else 0
                self.update_attempt(provider_fault_count=count)
            case _:
                assert_never(message)

    @property
    def agent(self) -> AgentSettings:
        """The agent's settings, with the `fallback` as its executor if the last run was on that."""
        settings, executor = self.services.settings, self.attempt.executor
        agent = settings.agents[self.prefix]
        if executor in (None, agent.executor) or executor not in settings.get_executor_chain(agent.executor):
            return agent
        return replace(agent, executor=executor)

    @property
    def binding(self) -> ExecutorBinding:
        return self.services.executors[self.agent.executor]

    @property
    def title(self) -> str:
        """The item's title as the agent read it."""
        return text[0] if (text := self.attempt.item_text) else self.item.title

    def get_write_key(self, purpose: str) -> str:
        """Return a key that is constant for one `purpose` and run, so that a repeated step writes only once."""
        return f"{self.job.id}-{self.attempt.run_serial}-{purpose}"

    def build_workspace_spec(self) -> WorkspaceSpec:
        return build_workspace_spec(self.services, self.agent, self.key, self.item, self.job)

    def build_commit_message(self) -> str:
        title = outcome.title if isinstance(outcome := self.attempt.outcome, Finished) else None
        subject = truncate_to_line(mask_secrets(title or self.title, self.services.settings.secrets), 200)
        reference = format_work_reference(self.services, self.prefix, self.board, self.item)
        if title:  # a suffix could break the repository's rules for subjects
            return f"{subject}\n\nFor {reference}."
        return f"{subject} ({reference})"

    def read_recovered_job(self) -> recovery.RecoveredJob:
        """Return what the mirror shows of the claims before this job's; or including it, if the job adopted it."""
        board, forge = self.board, self.services.boards.get_forge(self.prefix)
        before_epoch = self.claim.epoch if self.claim.active_since else inf
        notes = board.mirror.notes(self.item_id)
        if self.services.boards.has_pull_beside(self.prefix, board):
            notes = [qualify_pull_ids(note, self.item_id) for note in notes]
        thread = recovery.ItemThread(notes, board.labels, before_epoch)
        return recovery.recover_job(self.item, thread, forge.mirror.item if forge else None)

    def update_item(self, change: Change, *preconditions: Precondition) -> None:
        self.board.update(self.prefix, self.item_id, change, guard=self.build_guard(*preconditions))

    def add_nudge(self, key: str, event: str, text: str, *, is_required: bool = False, item: str = "") -> None:
        title, body = wording.format_nudge(self.item, self.agent.handle, event, text)
        self.services.nudges.add_nudge(Nudge(key=key, title=title, body=body, is_required=is_required, item=item))

    def log_decision(self, action: str, reason: str, *, quiet: bool = False) -> None:
        self.services.log_decision(action, reason, self.key, self.prefix, quiet=quiet)
