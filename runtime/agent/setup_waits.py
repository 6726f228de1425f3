"""The runs that have no workspace yet, because a repository's `setup` has not ended."""

from runtime.agent.services import Services
from runtime.domain.model.setup_cache import SetupStage, SetupWait
from runtime.domain.ports.workspace import Workspace, WorkspaceSource, WorkspaceSpec
from runtime.domain.rules.setup_cache import describe_wait


async def record_setup_stage(
    services: Services, name: str, item_key: str, prefix: str, repo: str, stage: SetupStage
) -> None:
    """Show that the workspace `name` is at `stage`, until `open_workspace` ends."""
    since = previous.since if (previous := services.setup_waits.get(name)) else services.now()
    wait = services.setup_waits[name] = SetupWait(item_key=item_key, agent=prefix, repo=repo, stage=stage, since=since)
    services.log_decision("set-up", f"{prefix} {describe_wait(wait)}", item_key, prefix)


async def open_workspace(services: Services, source: WorkspaceSource, spec: WorkspaceSpec) -> Workspace:
    try:
        return await source.open(spec)
    finally:
        services.setup_waits.pop(spec.name, None)
