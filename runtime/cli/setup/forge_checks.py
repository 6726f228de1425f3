"""The doctor's reads of a repository's pull requests and CI results, with one credential. They write nothing."""

from collections.abc import Sequence
from functools import partial

from runtime.cli.setup.read_probe import ReadProbe, validate_types
from runtime.domain.model.items import Comment, Item
from runtime.domain.model.pulls import CheckResult, Pull
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.forge import Forge, PullEditing, RequiredChecks, select_repository


async def check_forge_reads(probe: ReadProbe, repo: RepoSettings, samples: Sequence[Item]) -> None:
    """`samples` are items of the forge, among which a pull request of `repo` is looked for."""
    if not isinstance(client := select_repository(probe.client, repo.repository_id), Forge):
        return
    await probe.run_read("git_authorization", client.git_authorization)
    default_branch = await probe.run_read("default_branch", client.default_branch)
    pull = await _check_pull(probe, client, repo, samples)
    if base := repo.base or default_branch:
        await probe.run_read("find_pull", partial(client.find_pull, pull.branch if pull else base))
        if isinstance(client, RequiredChecks):
            await probe.run_read("list_required_checks", partial(client.list_required_checks, base))
        await _check_ci(probe, client, [base, pull.head] if pull else [base])
    else:
        probe.skip_reads("the base branch is unknown", "find_pull", "list_required_checks", "checks", "log_tail")
    if isinstance(client, PullEditing) and not (repo.commit.name and repo.commit.email):
        await probe.run_read("get_commit_identity", client.get_commit_identity)
    probe.report_summary("forge reads")


async def _check_pull(probe: ReadProbe, client: Forge, repo: RepoSettings, samples: Sequence[Item]) -> Pull | None:
    pulls = (item for item in samples if item.is_pull and get_repository_id(item.id) == repo.repository_id)
    if (item := max(pulls, key=lambda item: (item.open, item.updated_at), default=None)) is None:
        probe.skip_reads("no pull request was found", "pull", "reviews")
        return None

    async def read_reviews() -> Sequence[Comment]:
        return validate_types(await client.reviews(item.id), Comment)

    await probe.run_read("reviews", read_reviews)
    return await probe.run_read("pull", partial(client.pull, item.id))


async def _check_ci(probe: ReadProbe, client: Forge, refs: Sequence[str]) -> None:
    failed: list[CheckResult] = []
    for ref in refs:
        if checks := await probe.run_read("checks", partial(client.checks, ref)):
            failed += checks.failed
    if not failed:
        probe.skip_reads("no failed job was found", "log_tail")
    elif await probe.run_read("log_tail", partial(client.log_tail, failed[0])) == "":
        probe.skip_reads(f"the forge returned none for {failed[0].name}", "log_tail")
