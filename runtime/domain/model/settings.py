"""Every key of the fleet file, with its default.

`load_settings` fills in the omitted values: names, inherited limits, the tracker of an agent that names none. A field
marked "Derived" is not a key.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from runtime.domain.model.items import normalize_name
from runtime.domain.model.labels import Labels, Priority

Count = Annotated[int, Meta(ge=1)]
Dollars = Annotated[float, Meta(ge=0)]
Stage = Literal["intake", "execution"]
LadderAction = Literal["proceed-silently", "proceed-with-trail", "stop-and-ask"]


_CI_DEFINITIONS = (
    *(".github/workflows/", ".github/actions/", ".gitea/workflows/", ".forgejo/workflows/", "*.gitlab-ci.yml"),
    *(".woodpecker/", ".woodpecker.y*ml", ".drone.yml", ".circleci/", ".buildkite/", "Jenkinsfile", ".travis.yml"),
    *(".gitlab/ci/", "azure-pipelines.yml", "bitbucket-pipelines.yml"),
)
AGENT_SETTINGS_PATHS = (
    ".claude/",
    ".codex/",
    ".gemini/",
    ".opencode/",
    "opencode.json",
    "opencode.jsonc",
    ".mcp.json",
    "fleet.toml",
)
FLEET_MCP_SERVER = "boardmate"
"""The name under which an agent gets the fleet's own tools."""


class Duration(float):
    """Seconds, written like `500ms`, `30s`, `15m` or `4h`."""


class Size(int):
    """Bytes, written like `512MB` or `8GB`."""


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Limits(Table, frozen=True, kw_only=True):
    retry_backoff: Duration = Duration(10)
    lease: Duration = Duration(15 * 60)
    stall: Duration = Duration(10 * 60)
    tool_stall: Duration = Duration(60 * 60)
    max_turns: Count = 8
    agent_exchanges: Count = 6
    item_attempts: Count = 8
    item_usd: Annotated[float, Meta(gt=0)] = 25
    item_tokens: Count = 5_000_000
    item_runs: Count = 30
    item_time: Duration = Duration(4 * 3600)
    item_created_items: Count = 20
    daily_usd: Annotated[float, Meta(gt=0)] = 200
    daily_tokens: Count = 50_000_000
    daily_runs: Count = 2000
    daily_time: Duration = Duration(48 * 3600)
    run_memory: Size = Size(8 * 2**30)
    run_disk: Size = Size(50 * 2**30)
    run_processes: Count = 2048


class ServerSettings(Table, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 9464
    """0 selects any free port."""
    names: tuple[str, ...] = ()
    """The host names under which the dashboard is opened, besides `localhost` and IP addresses."""
    metrics_name_private: bool = False
    """`/metrics`, which needs no token, may name an organisation's private repositories."""


class TrackerSettings(Table, frozen=True, kw_only=True):
    kind: str
    endpoint: str = ""
    api_key: str = ""
    reviewer: str = ""
    trusted: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()
    poll_interval: Duration = Duration(5)
    """By default, the provider's `traits.poll_interval`."""
    sweep_interval: Duration = Duration(30 * 60)
    active_states: tuple[str, ...] = ()
    labels: Labels = Labels()
    """Omitted ones default to the provider's names."""
    create_labels: bool = True
    coordination: str = ""
    """By default, this tracker's own name."""
    share_private: bool = False
    """Its private repositories have the same readers, so that text may pass from one to another."""
    webhook_secret: str = ""
    tools: tuple[str, ...] = ()
    """By default, the provider's packs."""
    name: str = ""
    """Derived."""
    options: Any = None
    """Derived: the table's other keys, as the provider's `options`."""


class Hooks(Table, frozen=True, kw_only=True):
    """Shell commands, run in the workspace with the agent's sandbox and environment."""

    after_create: str = ""
    before_run: str = ""
    after_run: str = ""
    before_remove: str = ""
    timeout: Duration = Duration(5 * 60)


class CommitSettings(Table, frozen=True, kw_only=True):
    """How the fleet's and its agents' commits are attributed."""

    name: str = ""
    email: str = ""
    """By default, these two are those of the fleet's account on the forge."""
    sign_off: bool = False
    """Adds a `Signed-off-by` trailer."""
    signing_key: str = ""
    """The text of an SSH or OpenPGP private key with no passphrase."""


class RepoSettings(Table, frozen=True, kw_only=True):
    url: str = ""
    """A relative path is made absolute. Without it, the table is for every repository of `forge`."""
    forge: str = ""
    routes: dict[str, str] = {}
    """For a table with no `url`: the repository that a label, component or project means. Keys are normalized."""
    base: str = ""
    """By default, the remote's default branch."""
    setup: str = ""
    """Installs dependencies. It runs on the base branch's code, may reach almost any host, and its result is cached."""
    setup_inputs: tuple[str, ...] | None = None
    """Patterns as in `.gitignore`: `setup` runs again when one changes. By default, manifests and lock files."""
    setup_max_age: Duration = Duration(86400)
    """After this long, `setup` runs again although its inputs are the same."""
    setup_overlay: bool = True
    """Whether a workspace may be an overlay on the result of `setup`. If not, it gets reflinks or a copy."""
    setup_timeout: Duration = Duration(30 * 60)
    verify: str = ""
    verify_timeout: Duration = Duration(30 * 60)
    hooks: Hooks = Hooks()
    protected_paths: tuple[str, ...] = (*_CI_DEFINITIONS, *AGENT_SETTINGS_PATHS)
    """Patterns as in `.gitignore`. A change to a matching path is pushed only after a person has approved it."""
    required_checks: tuple[str, ...] | None = None
    """Patterns for the checks that count. By default, those that branch protection requires, or else those that a
    push or a pull request started."""
    merge: Literal["manual", "approved"] = "manual"
    forge_verdicts: tuple[Literal["approve", "request_changes"], ...] = ("request_changes",)
    """The agents' verdicts that the forge records as such. It counts an approval towards those that it requires."""
    commit: CommitSettings = CommitSettings()
    require_push: bool = True
    """Whether start-up, and the first run in each repository, verify the permission to push and open pull requests."""
    watch_ci: bool = True
    ci_interval: Duration = Duration(30)
    """By default, six of the forge's polls."""
    name: str = ""
    """Derived."""
    repository_id: str = ""
    """Derived for each item: which of the repositories of `forge` this is."""
    full_name: str = ""
    """Derived for each item, if `forge` has several repositories: the current name of this one, such as `acme/site`."""

    @property
    def display_name(self) -> str:
        return self.full_name or self.name


class ModelPrice(Table, frozen=True, kw_only=True):
    """Dollars per million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    """By default, these two cost as much as `input`."""


class ExecutorSettings(Table, frozen=True, kw_only=True):
    kind: str
    models: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    set_env: dict[str, str] = {}
    sandbox: Literal["bubblewrap", "none"] | tuple[str, ...] = "bubblewrap"
    readable: tuple[Path, ...] = ()
    """Hidden paths that the sandbox shows read-only."""
    home_files: tuple[str, ...] = ()
    """Files and directories copied from the operator's home into the item's, such as the agent's settings."""
    login_files: tuple[str, ...] = ()
    """Like `home_files`, but kept once per executor, so that a token which one run renews reaches the others."""
    network: Literal["restricted", "open"] | None = None
    """By default, `restricted` under bubblewrap and otherwise `open`."""
    allow_hosts: tuple[str, ...] = ()
    prices: dict[str, ModelPrice] = {}
    """By model, in place of the built-in prices."""
    fallback: str | None = None
    """The executor that takes this one's runs while its quota is spent."""
    name: str = ""
    """Derived."""
    options: Any = None
    """Derived: the table's other keys, as the provider's `options`."""

    @property
    def is_network_restricted(self) -> bool:
        return self.sandbox == "bubblewrap" and self.network != "open"


class McpServerSettings(Table, frozen=True, kw_only=True):
    """One of the team's MCP servers. It has either `url` or `command`."""

    url: str = ""
    headers: dict[str, str] = {}
    api_key: str = ""
    """Loading moves it, and a login in `url`, into `headers`, whose names become lower case."""
    timeout: Duration = Duration(5 * 60)
    """For one request to `url`."""
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    allow_untrusted: bool | None = None
    """Whether a run on a fork's or an outsider's pull request gets it. By default, only if it has no credential."""
    name: str = ""
    """Derived."""
    secrets: tuple[str, ...] = ()
    """Derived: the credentials among its values."""


class AgentSettings(Table, frozen=True, kw_only=True):
    handle: str = ""
    """By default, the prefix in lower case."""
    role: str = "Agent"
    tracker: str = ""
    executor: str = ""
    repo: str = ""
    """These three may be omitted where there is only one. An explicit `repo = ""` means none."""
    prompt: Path | None = None
    labels: tuple[str, ...] = ()
    stage: Stage = "execution"
    concurrency: Count = 2
    cycle_interval: Duration | None = None
    """By default, four hours, and a cycle with no run is extended."""
    listens: dict[str, Priority] = field(default_factory=lambda: {"*": "Critical"})
    ambiguous_bias: Literal["ignore", "engage"] = "ignore"
    api_key: str = ""
    schedule: str = ""
    """A cron line, in UTC. Such an agent runs on that schedule and claims no items."""
    hands_to: tuple[str, ...] = ()
    """Labels that it may hand an item on with."""
    mcp_servers: tuple[str, ...] = ()
    limits: Limits = Limits()
    """Omitted ones default to the fleet's. A key of `Limits` may also stand in the agent's own table."""
    prefix: str = ""
    """Derived."""


class LadderSettings(Table, frozen=True, kw_only=True):
    floor: tuple[str, ...] = ("irreversible-or-destructive", "outward-facing", "secrets-or-spend", "scope-change")
    intake: LadderAction = "stop-and-ask"
    execution: LadderAction = "proceed-with-trail"
    """What each stage does with a reversible choice that it is not confident of."""


class MemorySettings(Table, frozen=True, kw_only=True):
    path: Path = Path("decisions")


class NudgeSettings(Table, frozen=True, kw_only=True):
    urls: tuple[str, ...] = ()
    """Apprise addresses."""
    repeat: Duration = Duration(60 * 60)
    """How often a blocker that nobody is fixing is notified again."""
    digest: Annotated[str, Meta(examples=["08:30", "08:30 Europe/Berlin"])] = ""
    """The time of the daily digest, such as `08:30` or `08:30 Europe/Berlin`. Empty means no digest."""


class ActorSettings(Table, frozen=True, kw_only=True):
    kind: str
    options: Any = None
    """Derived: the table's other keys, as the kind's `Options`."""


class Settings(Table, frozen=True, kw_only=True):
    state_dir: Path = Path(".boardmate")
    concurrency: Count = 8
    keep: Duration = Duration(14 * 86400)
    """How long finished runs, decisions and closed items stay in the state directory."""
    setup_cache_size: Size = Size(20 * 2**30)
    """For the prepared results of all repositories on one host."""
    server: ServerSettings = ServerSettings()
    trackers: dict[str, TrackerSettings] = {}
    repos: dict[str, RepoSettings] = {}
    executors: dict[str, ExecutorSettings] = {}
    mcp_servers: dict[str, McpServerSettings] = {}
    agents: dict[str, AgentSettings] = {}
    limits: Limits = Limits()
    ladder: LadderSettings = LadderSettings()
    memory: MemorySettings = MemorySettings()
    nudge: NudgeSettings = NudgeSettings()
    actors: tuple[ActorSettings, ...] = ()
    file: Path = Path("fleet.toml")
    """Derived, and absolute, as is every other path."""
    secrets: tuple[str, ...] = ()
    """Derived: every credential's value, to be masked wherever text leaves the fleet."""

    @property
    def hidden_paths(self) -> tuple[Path, ...]:
        """The fleet's own files, which a sandbox hides."""
        return self.file, self.file.parent, self.state_dir

    def find_agent(self, name: str) -> AgentSettings | None:
        """Return the agent whose prefix or handle is `name`, ignoring letter case and a leading slash."""
        name = normalize_name(name).removeprefix("/")
        agents = self.agents.values()
        return next((agent for agent in agents if name in map(normalize_name, (agent.prefix, agent.handle))), None)

    def get_executor_chain(self, executor: str) -> list[str]:
        """Return `executor`, its `fallback`, that one's, and so on. No name is repeated."""
        chain = [executor]
        while (fallback := self.executors[chain[-1]].fallback) is not None and fallback not in chain:
            chain.append(fallback)
        return chain

    def list_used_executors(self) -> list[str]:
        """Return the executors that agents name and their fallbacks, sorted."""
        return sorted({name for agent in self.agents.values() for name in self.get_executor_chain(agent.executor)})
