"""What a run may read of its claimed item, and the specification of a run's workspace."""

from abc import ABC, abstractmethod
from functools import partial

from msgspec.structs import replace

from runtime.agent.branches import get_readable_branch, get_standard_branch
from runtime.agent.job_messages import JobMessage
from runtime.agent.services import Services
from runtime.agent.setup_waits import record_setup_stage
from runtime.domain.model.items import Item
from runtime.domain.model.jobs import Job, JobDelivery
from runtime.domain.model.preconditions import Guard, NotOutranked, Precondition
from runtime.domain.model.pulls import PullSource
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.model.settings import AgentSettings, RepoSettings
from runtime.domain.ports.executor import ResourceLimits
from runtime.domain.ports.workspace import PublishPolicy, RemoteBranch, WorkspaceSpec
from runtime.domain.rules import revisions
from runtime.domain.rules.pull_sources import adapt_repo
from runtime.execution.git.signing import CommitSigner
from runtime.execution.logins.store import get_login_directory
from runtime.execution.names import BRANCH_PREFIX, build_branch_name, build_pull_alias
from runtime.tracker.board import Board


class JobContext(ABC):
    """A run reads its job here, and changes it only with `send`. The item's worker implements the rest."""

    def __init__(self, services: Services, job: Job) -> None:
        self.services = services
        self.key, self.prefix = job.key, job.prefix
        self.board, self.item_id = services.boards.locate_item(job.key)
        self._item = self.board.mirror.item(self.item_id)

    @property
    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def send(self, message: JobMessage) -> None:
        """Deliver `message` to the worker, which has updated the job when this returns."""

    @property
    def item(self) -> Item:
        """The item in the mirror, or its last version there if it was deleted."""
        self._item = self.board.mirror.item(self.item_id) or self._item
        name = self.item_id
        return self._item or Item(id=name, identifier=name, title=name, state="deleted", state_type="canceled")

    def build_guard(self, *preconditions: Precondition) -> Guard:
        epoch = self.job.claim.epoch
        return Guard(self.key, self.prefix, (NotOutranked(epoch), *preconditions) if epoch else preconditions)

    def get_shown_revision(self) -> str:
        """Return the revision that the agent was last given, or "" if edits do not reach it."""
        attempt = self.job.attempt
        return revisions.compute_revision(*attempt.item_text) if attempt.item_text and attempt.is_author_trusted else ""

    def is_edited_since(self, revision: str) -> bool:
        return revisions.is_edited_since(self.board.mirror.entry(self.item_id), revision)

    def has_unread_edit(self, *, addressed: bool = False) -> bool:
        """Return True if the agent lacks an edit of the title or description; with `addressed`, one that names it."""
        if not (self.job.attempt.item_text and self.is_edited_since(self.get_shown_revision())):
            return False
        identity, current = self.board.get_identity(self.prefix), (self.item.title, self.item.body)
        account = identity.account if identity.two_account else ""
        return not addressed or revisions.has_new_mention(self.job.attempt.item_text, current, identity.handle, account)


def build_workspace_spec(
    services: Services,
    agent: AgentSettings,
    name: str,
    item: Item | None,
    job: Job | None = None,
    *,
    pull: PullSource | None = None,
) -> WorkspaceSpec:
    """Without a `job`, the workspace is for a run that publishes nothing, at the head of `pull` if that is given."""
    binding = services.executors[agent.executor]
    # An item's home directory keeps the logins of every executor that has run in it.
    chain = services.settings.get_executor_chain(services.settings.agents[agent.prefix].executor)
    executors = [services.settings.executors[executor] for executor in chain]
    pull = job.delivery.pull_source if job else pull
    repo, branch = _select_branch(services, agent, item, job, pull)
    item_key = services.boards[agent.tracker].mirror.key(item.id) if item else ""
    return WorkspaceSpec(
        name=name,
        launcher=binding.launcher,
        executor=agent.executor,
        item_identity=job.item_identity if job else "",
        variables={"BOARDMATE_AGENT": agent.prefix, "BOARDMATE_ITEM": item.identifier if item else ""},
        repo=repo and _apply_delivery(repo, job.delivery if job else JobDelivery()),
        sign_commit=CommitSigner(repo.commit.signing_key).sign_commit if repo and repo.commit.signing_key else None,
        branch=branch,
        pull=pull,
        author=f"{agent.handle} (Boardmate)",
        authorization=services.get_git_authorizer(agent.prefix),
        get_moved_url=partial(_find_moved_url, services, repo) if repo and repo.full_name else None,
        policy=PublishPolicy(
            secrets=services.settings.secrets,
            login_files=tuple(path for executor in executors for path in (*executor.home_files, *executor.login_files)),
            login_directories=tuple(get_login_directory(services.settings.state_dir, executor) for executor in chain),
            references=list_references(services, agent, item) if item else (),
            approved=job.delivery.approved_changes if job else (),
            is_append_only=pull is not None,
        ),
        limits=ResourceLimits.from_settings(agent.limits),
        report_setup=partial(
            record_setup_stage, services, name, item_key, agent.prefix, repo.display_name if repo else ""
        ),
    )


def locate_branch(services: Services, agent: AgentSettings, item: Item, job: Job) -> RemoteBranch | None:
    """Return where the work of `job` is published, or None if it has no repository. This needs no executor."""
    repo, branch = _select_branch(services, agent, item, job, job.delivery.pull_source)
    if repo is None:
        return None
    return RemoteBranch(
        repo=_apply_delivery(repo, job.delivery),
        branch=branch,
        pull=job.delivery.pull_source,
        authorization=services.get_git_authorizer(agent.prefix),
        get_moved_url=partial(_find_moved_url, services, repo) if repo.full_name else None,
    )


def _select_branch(
    services: Services, agent: AgentSettings, item: Item | None, job: Job | None, pull: PullSource | None
) -> tuple[RepoSettings | None, str]:
    board = services.boards[agent.tracker]
    repo = services.boards.get_repo(agent.prefix, board.mirror.key(item.id) if item else None)
    if repo and pull:
        return adapt_repo(repo, pull, BRANCH_PREFIX), build_pull_alias(pull.id) if pull.is_aliased else pull.branch
    if item is None:
        return repo, build_branch_name(agent.tracker, f"scheduled-{agent.prefix}")
    return repo, (job.delivery.branch or get_standard_branch(board, item)) if job else get_readable_branch(board, item)


def _find_moved_url(services: Services, repo: RepoSettings) -> str | None:
    current = services.boards[repo.forge].repositories.get_repository(repo.repository_id)
    return current.url if current and current.full_name != repo.full_name else None


def _apply_delivery(repo: RepoSettings, delivery: JobDelivery) -> RepoSettings:
    """Return `repo` with the job's base branch and author, and without the signing key."""
    commit = replace(repo.commit, signing_key="")
    if author := delivery.author:
        commit = replace(commit, name=commit.name or author.name, email=commit.email or author.email)
    return replace(repo, base=delivery.base or repo.base, commit=commit)


def list_references(services: Services, agent: AgentSettings, item: Item) -> tuple[str, ...]:
    """Return the names that mean `item` on the agent's forge, where `#12` is the forge's own issue."""
    board, forge = services.boards[agent.tracker], services.boards.get_forge(agent.prefix)
    names = (format_work_reference(services, agent.prefix, board, item), board.names.format_link(item, None))
    is_elsewhere = forge not in (None, board)
    return tuple(dict.fromkeys(name for name in (*names, item.url) if name and not (is_elsewhere and name[0] == "#")))


def format_work_reference(services: Services, prefix: str, board: Board, item: Item) -> str:
    """Return the reference to `item` for its commit messages and its pull request."""
    is_beside = services.boards.get_forge(prefix) is board
    return board.names.format_link(item, get_repository_id(item.id) if is_beside else None)
