"""Copies decision records into the memory: from people's answers, and from the repository."""

import structlog

from runtime.agent.job_context import JobContext
from runtime.agent.job_messages import AnswerChanged, DecisionRecorded
from runtime.agent.memory_scope import get_memory_scope
from runtime.agent.services import Services
from runtime.domain.errors import BoardmateError
from runtime.domain.text.formatting import mask_secrets
from runtime.domain.text.quotations import remove_quotations
from runtime.state.memory import Decision, get_file_name, render_decision

DECISIONS_DIRECTORY = "decisions"
"""The directory of a repository that holds decision records."""
log = structlog.get_logger()


async def record_answer(job_context: JobContext) -> None:
    """Store the job's answer as a decision record, unless its scope is the item or it approves a floor action."""
    answer = job_context.job.attempt.answer
    if answer and answer.scope == "repo" and not answer.question.floor:
        secrets = job_context.services.settings.secrets
        scope = get_memory_scope(job_context.services, job_context.prefix, job_context.key)
        decision = Decision(
            repo=scope.name,
            repo_id=scope.id,
            question=mask_secrets(answer.question.text, secrets),
            options=tuple(mask_secrets(option, secrets) for option in answer.question.options),
            answer=mask_secrets(remove_quotations(answer.text), secrets),
            who=answer.who,
            link=answer.link or job_context.item.url or job_context.item.identifier,
        )
        try:
            await job_context.services.memory.write(decision)
            job_context.send(DecisionRecorded(get_file_name(decision), render_decision(decision)))
        except BoardmateError as error:
            log.warning(f"The answer could not be recorded: {error}", agent=job_context.prefix)
    if answer:
        job_context.send(AnswerChanged(None))


async def import_decisions(services: Services, prefix: str, key: str | None) -> None:
    """Add the decision records in the repository of the agent `prefix` and the item `key` to the memory."""
    if repo := services.boards.get_repo(prefix, key):
        source = services.executors[services.settings.agents[prefix].executor].workspaces
        files = await source.read_markdown_files(repo, services.get_git_authorizer(prefix), DECISIONS_DIRECTORY)
        await services.memory.include_files(get_memory_scope(services, prefix, key), files)
