"""Reports how a workspace starts from a prepared result with one executor, and why."""

from runtime.agent.services import ExecutorBinding
from runtime.cli.setup.findings import Report
from runtime.domain.model.settings import Settings
from runtime.execution.layers import Support, detect_support


async def check_workspace_mode(settings: Settings, binding: ExecutorBinding, report: Report) -> None:
    if not any(repo.setup and repo.setup_overlay for repo in settings.repos.values()):
        return
    subject = f"workspaces {binding.settings.name}"
    with report.catch_failure(subject, "Make the state directory writable, or name another as `state_dir`."):
        # The result depends on the file system, and the state directory may not exist yet.
        root = settings.state_dir / "workspaces"
        parent = next(path for path in (root, *root.parents) if path.is_dir())
        report.add_ok(subject, describe_support(await detect_support(parent.resolve(), binding.launcher)))


def describe_support(support: Support) -> str:
    if support.mode == "overlay":
        limitation = "" if support.can_rename_directories else " Directories in it are moved with `mv`, not `git mv`."
        return f"A prepared workspace starts as an overlay.{limitation}"
    start = "by reflinks" if support.mode == "reflink" else "as a full copy, since the file system has no reflinks"
    return f"A prepared workspace starts {start}. Overlays cannot be used: {support.overlay_error}."
