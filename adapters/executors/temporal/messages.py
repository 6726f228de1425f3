"""The requests and responses that cross a link."""

from typing import Any, Literal

from msgspec import Struct

from runtime.api import Image, ModelCall, ResourceLimits, SavedSession, Spend, TurnEnd
from runtime.domain.model.pulls import PullSource
from runtime.domain.model.setup_cache import SetupStage
from runtime.execution.git.remote import Proposal


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    """The runner's first message on each connection."""

    assignment_id: str
    host_id: str
    """Constant for as long as the runner keeps its state directory."""
    session_id: str
    """Distinguishes this `RunnerSession` from any other for the same assignment."""
    agent_id: str | None
    """The agent whose last turn can be rejoined."""


Admission = Literal["accepted", "retry", "taken", "unknown"]
"""The response to `Hello`."""


# From the coordinator.


class AttachWorkspace(Message, frozen=True):
    """The response is a `WorkspaceInfo`, or None if the workspace does not exist."""

    mode: Literal["existing", "open", "recreate"]
    name: str
    variables: dict[str, str]
    repo: dict[str, Any] | None
    branch: str
    author: str
    item_identity: str
    limits: ResourceLimits
    references: list[str]
    approved: list[str]
    """This and `references` are from the `PublishPolicy`. The coordinator's secrets are not sent."""
    pull: PullSource | None = None
    is_append_only: bool = False
    is_signed: bool = False


class WorkspaceInfo(Struct, frozen=True):
    path: str
    base: str
    setup_hosts: tuple[str, ...]


WorkspaceMethod = Literal[
    "run_hook",
    "refresh",
    "read_commits",
    "read_diff",
    "add_files",
    "add_attachment",
    "prune_attachments",
    "check",
    "commit",
    "verify",
    "push",
    "remove",
]
METHODS_DURING_TURN: tuple[WorkspaceMethod, ...] = (
    "read_commits",
    "read_diff",
    "add_attachment",
    "prune_attachments",
    "check",
)
"""Any other method stops the agent first."""


class CallWorkspace(Message, frozen=True):
    """A call of a `Workspace` method."""

    method: WorkspaceMethod
    arguments: tuple[Any, ...]


class ToolDescription(Struct, frozen=True):
    description: str
    arguments: bytes
    """A JSON schema."""


class StartAgent(Message, frozen=True):
    agent_id: str
    model: str | None
    resume: SavedSession | None
    tools: dict[str, ToolDescription]
    mcp_servers: list[dict[str, Any]] = []
    """Their `McpServerSettings`, with the credentials, which the runner keeps in memory for this agent."""


class Prompt(Message, frozen=True):
    text: str
    images: tuple[Image, ...] = ()


class TurnResult(Struct, frozen=True):
    """The response to `StartAgent` and `Prompt`."""

    end: TurnEnd
    remembers: bool
    accepts_images: bool = False


class Interrupt(Message, frozen=True):
    pass


class StopAgent(Message, frozen=True):
    pass


class EndSession(Message, frozen=True):
    pass


# From the runner.


class AgentReport(Message, frozen=True):
    """The calls of the agent's `Listener` since the previous report."""

    agent_id: str
    transcript: list[tuple[Literal["message", "thought", "tool", "stderr"], str]]
    usd: float
    tokens: int
    tool_call_count: int
    session: SavedSession | None


class CallTool(Message, frozen=True):
    agent_id: str
    tool: str
    arguments: dict[str, Any]


class ReserveCall(Message, frozen=True):
    """This and the next three are the methods of the run's `GatewayListener`."""

    call_id: str
    estimate: Spend
    has_login: bool


class SettleCall(Message, frozen=True):
    call_id: str
    call: ModelCall


class CheckHost(Message, frozen=True):
    host: str
    port: int


class ReportRefusal(Message, frozen=True):
    address: str
    reason: str


class ReportSetup(Message, frozen=True):
    """The call of `WorkspaceSpec.report_setup`."""

    stage: SetupStage


class ListRefs(Message, frozen=True):
    pass


class FetchBranch(Message, frozen=True):
    branch: str
    known: list[str]


class FetchCommit(Message, frozen=True):
    submodule: str
    """Its path on the base branch."""
    commit: str
    known: list[str]


class FetchLfs(Message, frozen=True):
    """The response lists the ids of the commit's Git LFS objects."""

    submodule: str
    commit: str


class Push(Message, frozen=True):
    proposal: Proposal


class SignCommit(Message, frozen=True):
    """The response is the signature of the raw object `commit`. The key stays on the coordinator."""

    commit: bytes


# From either end.


class PreparePack(Message, frozen=True):
    """Prepares the objects of the commit `head` for `ReadChunk`."""

    head: str
    known: list[str]


class PrepareLfsObject(Message, frozen=True):
    """Prepares a Git LFS object for `ReadChunk`."""

    oid: str
    submodule: str = ""


class ReadChunk(Message, frozen=True):
    pass


TrafficRequest = ReserveCall | SettleCall | CheckHost | ReportRefusal
GitRequest = ListRefs | FetchBranch | FetchCommit | FetchLfs | Push | PrepareLfsObject | ReadChunk
AgentRequest = StartAgent | Prompt | Interrupt | StopAgent | AgentReport | CallTool
WorkspaceRequest = AttachWorkspace | CallWorkspace | SignCommit | ReportSetup
Request = WorkspaceRequest | EndSession | PreparePack | AgentRequest | GitRequest | TrafficRequest
