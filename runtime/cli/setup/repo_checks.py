"""The doctor's run of a repository's `setup` and `verify`, on a temporary clone of the base branch."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress

import anyio
import anyio.to_thread

from runtime.agent.services import ExecutorBinding
from runtime.cli.setup.findings import Report
from runtime.cli.setup.network_checks import RefusalCollector, describe_refusals
from runtime.cli.setup.repository import read_commands
from runtime.domain.errors import BoardmateError, WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.executor import ResourceLimits
from runtime.domain.ports.gateway import NetworkAccess
from runtime.domain.ports.workspace import Workspace, WorkspaceSpec
from runtime.domain.rules.setup_inputs import list_unmatched_patterns
from runtime.domain.text.durations import format_duration
from runtime.domain.text.formatting import mask_secrets
from runtime.execution.git.remote import Authorization, DirectRemote
from runtime.execution.names import build_branch_name, format_names
from runtime.execution.workspace import Workspaces
from runtime.execution.workspace.setup_cache.inputs import read_build_step, read_inputs

OUTPUT_LENGTH = 900
"""How many characters from the end of a failed command's output are shown."""
_LOOPBACK_HOST = re.compile(r"\blocalhost\b|\b127\.0\.0\.1\b|::1\b")


class RepoCommandsCheck:
    """One repository with one executor. `label` follows "setup" and "verify" in the subjects of the findings."""

    def __init__(
        self, repo: RepoSettings, binding: ExecutorBinding, workspaces: Workspaces, report: Report, label: str
    ) -> None:
        self._repo, self._binding, self._workspaces, self._report = repo, binding, workspaces, report
        self._setup_subject, self._verify_subject = f"setup {label}", f"verify {label}"
        self._refusals = RefusalCollector()

    async def run(self, authorization: Authorization, limits: ResourceLimits) -> None:
        repo = self._repo
        with self._report.catch_failure(
            self._setup_subject, f"Check repos.{repo.name}.url, and the free space in TMPDIR."
        ):
            has_setup = bool(repo.setup or repo.hooks.after_create)
            if not has_setup:
                await self._suggest_setup(authorization)
            if (has_setup or repo.verify) and (workspace := await self._open_workspace(authorization, limits)):
                try:
                    if has_setup:
                        await self._report_setup(workspace)
                    if repo.verify:
                        await self._run_verify(workspace)
                finally:
                    with anyio.CancelScope(shield=True), suppress(BoardmateError):
                        await workspace.remove(force=True)  # `before_remove` may undo what `after_create` did

    async def _suggest_setup(self, authorization: Authorization) -> None:
        repo, cache = self._repo, self._workspaces.get_cache(self._repo)
        tips = await cache.sync(DirectRemote(repo.url, authorization, cache.path), repo)
        commands = await anyio.to_thread.run_sync(read_commands, cache.path, *filter(None, [tips.base_commit]))
        if commands.setup and self._binding.settings.is_network_restricted:
            sources = ", ".join(toolchain.source for toolchain in commands.toolchains)
            detail = (
                f"The repository has {sources} but no `setup`, so agents reach only the registries in `allow_hosts`."
            )
            self._report.add_warning(self._setup_subject, detail, f"Set repos.{repo.name}.setup to: {commands.setup}")
        else:
            self._report.add_skipped(self._setup_subject, "The repository has no `setup`.")

    async def _open_workspace(self, authorization: Authorization, limits: ResourceLimits) -> Workspace | None:
        spec = WorkspaceSpec(
            name=self._setup_subject,
            launcher=self._binding.launcher,
            executor=self._binding.settings.name,
            variables={"BOARDMATE_AGENT": "doctor", "BOARDMATE_ITEM": ""},
            repo=self._repo,
            branch=build_branch_name("doctor", secrets.token_hex(8).upper()),
            authorization=authorization,
            network=NetworkAccess(listener=self._refusals),
            limits=limits,
        )
        self._report.show_progress(f"Cloning and setting up {self._repo.name}…")
        try:
            return await self._workspaces.open(spec)
        except WorkspaceError as error:
            self._report_failure(self._setup_subject, "setup", error)
            if self._repo.verify:
                self._report.add_skipped(self._verify_subject, "It needs a clone that is set up.")
            return None

    async def _report_setup(self, workspace: Workspace) -> None:
        network = workspace.process_context.network
        detail = "It passes on a clean clone."
        if network and network.setup_hosts:
            detail += f" It used {format_names(network.setup_hosts)}, which agents may reach too."
        elif self._binding.settings.is_network_restricted:
            detail += " It used no host."
        repo, commits = self._repo, await workspace.read_commits()
        if repo.setup and commits and commits.base_commit:
            cache = self._workspaces.get_cache(repo)
            inputs = list(entries := await read_inputs(cache, repo, commits.base_commit))
            if unmatched := list_unmatched_patterns(repo.setup_inputs or (), inputs):
                detail += (
                    f" No file on {commits.base} matches {format_names(unmatched)}, so a stale result may be used."
                )
                return self._report.add_warning(self._setup_subject, detail, f"Correct repos.{repo.name}.setup_inputs.")
            changes = f", or until one of these changes: {format_names(inputs)}." if inputs else "; it has no inputs."
            if repo.setup_inputs is None and (step := await read_build_step(cache, repo.setup, entries)):
                changes = f", or until any file changes, since it builds the repository's sources: {step}."
            detail += f" Its result is reused for {format_duration(repo.setup_max_age)}{changes}"
        self._report_success(self._setup_subject, detail)

    async def _run_verify(self, workspace: Workspace) -> None:
        self._report.show_progress(f"Running verify in {self._repo.name}…")
        try:
            await workspace.run_hook("before_run")
            await workspace.verify()
        except WorkspaceError as error:
            self._report_failure(self._verify_subject, "verify", error)
        else:
            self._report_success(self._verify_subject, f"It passes on {workspace.base}.")

    def _report_success(self, subject: str, detail: str) -> None:
        self._report.add_ok(subject, detail + describe_refusals(self._refusals.take_refused_hosts()))

    def _report_failure(self, subject: str, command: str, error: WorkspaceError) -> None:
        refused = self._refusals.take_refused_hosts()
        summary, _, output = mask_secrets(str(error), self._report.secrets).partition("\n")
        tail = output if len(output) <= OUTPUT_LENGTH else f"…{output[-OUTPUT_LENGTH:]}"
        executor_key = f"executors.{self._binding.settings.name}"
        fix = suggest_fix(command, summary, refused, f"repos.{self._repo.name}", executor_key)
        if self._binding.settings.is_network_restricted and _LOOPBACK_HOST.search(output):
            # The gateway does not see such a connection, so it is not among `refused`.
            fix += f' If it needs a server on this machine, add "127.0.0.1:PORT" to {executor_key}.allow_hosts.'
        self._report.add_failure(subject, f"{summary} {tail}", fix)


def suggest_fix(command: str, summary: str, refused: Sequence[str], repo_key: str, executor_key: str) -> str:
    """`command` is "setup" or "verify", and `summary` is the first line of its error."""
    is_hook = " hook " in summary
    command_key, timeout_key = ("hooks", "hooks.timeout") if is_hook else (command, f"{command}_timeout")
    if re.search(r"exited with 12[67]\b", summary):
        return (
            f"Install the missing program on PATH, or have {repo_key}.setup install it. If it needs files in your home "
            f"directory, add them to {executor_key}.readable."
        )
    if refused and command == "verify":
        return (
            f"If it needs {format_names(refused)}, download that in {repo_key}.setup, or add the host to "
            f"{executor_key}.allow_hosts."
        )
    if refused:
        return f"Set-up was refused {format_names(refused)}. Add a loopback HOST:PORT to {executor_key}.allow_hosts."
    if "did not finish" in summary:
        return f"Raise {repo_key}.{timeout_key}, or keep the command from waiting for input."
    if command == "verify":
        return f"Correct {repo_key}.{command_key} or the base branch: until it passes, no work can be published."
    return (
        f"Correct {repo_key}.{command_key}. In the sandbox, only the clone and an empty HOME are writable; "
        f"give it a registry's settings with `set_env` or `home_files` in {executor_key}."
    )
