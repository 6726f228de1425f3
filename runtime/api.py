"""The plugin API. These names are stable, and each is imported only when it is used. Imports `agent` and below."""

lazy from runtime.agent.context import Context, Kind
lazy from runtime.agent.run import Run
lazy from runtime.agent.tools.common import ItemName, named_item, outcome, tool
lazy from runtime.agent.tools.tracker import pack as tracker_pack
lazy from runtime.domain.errors import (
    AgentError,
    AgentRateLimited,
    BoardmateError,
    InterruptIgnored,
    NotFound,
    ProviderOutage,
    QuotaExceeded,
    RateLimited,
    Rejected,
    RepositoryUnavailable,
    SessionOverflow,
    SessionUnusable,
    SettingsError,
    TemporaryFailure,
    TrackerError,
    TrackerReadOnly,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
)
lazy from runtime.domain.model.agent_sessions import Activity, SessionDetails, SessionEvent, SessionStep
lazy from runtime.domain.model.attachments import Image
lazy from runtime.domain.model.expectations import SameHold, SameQuestion, SameText
lazy from runtime.domain.model.items import (
    Anchor,
    Attachment,
    Blocker,
    Change,
    Comment,
    Draft,
    Event,
    Item,
    Outline,
    Project,
    Relation,
    StateType,
    Thread,
    Verdict,
    normalize_name,
)
lazy from runtime.domain.model.labels import Labels, Priority
lazy from runtime.domain.model.messages import (
    AnnouncementsChanged,
    BlockersChanged,
    ItemChanged,
    ItemHeld,
    JobChanged,
    RunEnded,
    SettingsChanged,
    Tick,
    TrackerReachable,
)
lazy from runtime.domain.model.mirror import Announcement, Entry, Note, build_item_key, split_key
lazy from runtime.domain.model.nudges import Nudge
lazy from runtime.domain.model.plans import ChildState, Plan, PlanChild, PlanProgress, PlanStep, StepOrigin
lazy from runtime.domain.model.preconditions import Guard
lazy from runtime.domain.model.pulls import (
    CheckResult,
    Checks,
    CommitIdentity,
    InlineComment,
    Pull,
    PullChange,
    PullReview,
)
lazy from runtime.domain.model.records import (
    CheckFailures,
    Claim,
    Condition,
    Counters,
    Delivered,
    Handover,
    Origin,
    Question,
    Record,
    Spend,
    Status,
    Usage,
)
lazy from runtime.domain.model.repositories import (
    COORDINATION_ID,
    PullNumbering,
    Repository,
    build_item_id,
    get_repository_id,
    split_item_id,
)
lazy from runtime.domain.model.runs import SavedSession
lazy from runtime.domain.model.settings import (
    AgentSettings,
    Duration,
    Limits,
    McpServerSettings,
    ServerSettings,
    Size,
    TrackerSettings,
)
lazy from runtime.domain.model.writes import Call, Urgency, WriteResult
lazy from runtime.domain.ports.executor import (
    AttachedServers,
    Completed,
    Executor,
    HttpMcpEndpoint,
    ImageSession,
    Launcher,
    Listener,
    ProcessContext,
    ResourceLimits,
    RunnerSetup,
    RunSpec,
    Session,
    Setup,
    StdioMcpProgram,
    TurnEnd,
)
lazy from runtime.domain.ports.executor import Provider as ExecutorProvider
lazy from runtime.domain.ports.forge import (
    Forge,
    MergeAccess,
    Merging,
    Organisation,
    PullAccess,
    PullEditing,
    Repositories,
    RequiredChecks,
    Reviewing,
)
lazy from runtime.domain.ports.gateway import GatewayListener, HostLog, ModelCall, NetworkAccess
lazy from runtime.domain.ports.tools import Arguments, Described, Result, Tool, ToolHost
lazy from runtime.domain.ports.tracker import (
    Acknowledge,
    AgentSessions,
    Atomic,
    Attachments,
    BlockerRemoval,
    BoardIdentity,
    ByState,
    Calls,
    Changes,
    Check,
    Client,
    ClosedItems,
    Connection,
    Cost,
    Dependencies,
    Feed,
    Hosted,
    LabelIds,
    LabelSetup,
    Links,
    Members,
    Missed,
    NoOptions,
    Observer,
    Permissions,
    Quota,
    ReadErrors,
    Recognised,
    Recovery,
    SubItems,
    Traits,
    Watch,
    Webhooks,
    Writer,
    bounded,
)
lazy from runtime.domain.ports.tracker import Provider as TrackerProvider
lazy from runtime.domain.rules.status import Cycle
lazy from runtime.domain.rules.write_keys import compute_write_key
lazy from runtime.domain.text.formatting import (
    clean_text,
    format_code_block,
    mask_secrets,
    remove_invisible_characters,
    truncate_text,
    truncate_to_line,
)
lazy from runtime.domain.text.quotations import format_quotation
lazy from runtime.execution.process.agents import (
    OUTPUT_DRAIN_TIMEOUT,
    STREAM_ERRORS,
    OutputReader,
    build_exit_error,
    check_program,
    resolve_command,
    start_agent,
)
lazy from runtime.kernel import Message, Ref, Restart, RetryPolicy
lazy from runtime.kernel.tasks import open_background_tasks
lazy from runtime.telemetry.metrics import Metrics
lazy from runtime.tls import add_trust_advice, get_tls_context
lazy from runtime.tracker.board import FLEET, Board
lazy from runtime.tracker.clock import TrackerClock
lazy from runtime.tracker.http import (
    MAX_PAGES,
    Classifier,
    Http,
    Reply,
    RequestKind,
    Window,
    build_path,
    verify_signature,
)
lazy from runtime.tracker.mirror.reader import Mirror
lazy from runtime.tracker.retry import retry_while_unavailable
lazy from runtime.tracker.tracking import LastState, Notice, Review, Tracking
lazy from runtime.tracker.write_queue import Receipt

__all__ = []
