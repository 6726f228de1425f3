"""The API of an actor kind, for built-in actors and plugins alike."""

from collections.abc import Callable, Coroutine, Hashable, MutableMapping
from dataclasses import fields
from typing import Any, ClassVar, Literal

import structlog
from msgspec import Struct

from runtime import plugins
from runtime.agent.services import Services
from runtime.domain.model.settings import AgentSettings
from runtime.domain.ports.tracker import NoOptions
from runtime.kernel import Actor, Cell, Message, Ref, Restart, Spec
from runtime.tracker.board import Board

Scope = Literal["fleet", "tracker", "agent"]
_MAILBOX_CAPACITY = 10_000
_SERVICE_NAMES = [field.name for field in fields(Services)]


class Context(Services):
    """The services, and one actor's timers, tasks and children. `tracker`, `prefix` and `key` depend on its scope."""

    def __init__(self, services: Services, cell: Cell, options: Any, tracker: str, prefix: str, key: str) -> None:
        super().__init__(**{name: getattr(services, name) for name in _SERVICE_NAMES})
        self.cell, self.options, self.tracker, self.prefix, self.key = cell, options, tracker, prefix, key

    @property
    def agent(self) -> AgentSettings:
        return self.settings.agents[self.prefix]

    @property
    def board(self) -> Board:
        """Its tracker: `board.mirror` to read, and `board.say`, `update` and `create` to write through the outbox."""
        return self.boards[self.tracker or next(iter(self.settings.trackers))]

    @property
    def log(self) -> Any:
        return structlog.get_logger(**({"agent": self.prefix} if self.prefix else {}))

    @property
    def values(self) -> MutableMapping[str, Any]:
        """This actor's own JSON values, which persist across restarts."""
        return self.storage.open_values(f"actor {self.cell.ref.path}")

    def after(self, delay: float, message: Message) -> None:
        self.cell.after(delay, message)

    def every(self, interval: float, message: Message) -> None:
        self.cell.every(interval, message)

    def background(self, work: Callable[..., Coroutine[Any, Any, object]], *args: object) -> None:
        self.cell.background(work, *args)

    def subscribe(self, kind: type[Message], topic: Hashable = None) -> None:
        self.cell.subscribe(kind, topic)

    def spawn(
        self, kind: str, name: str = "", options: Any = None, *, tracker: str = "", prefix: str = "", key: str = ""
    ) -> Ref:
        """Start a child by its entry-point name. It inherits this actor's tracker and prefix."""
        spec = build_spec(self, kind, name, options, tracker or self.tracker, prefix or self.prefix, key)
        return self.cell.children.spawn(spec)

    def spawn_plugins(self, scope: Scope, tracker: str = "") -> None:
        """Start the fleet file's `[[actors]]` whose kind has `scope`."""
        for number, actor in enumerate(self.settings.actors, 1):
            if plugins.load_kind("actors", actor.kind).scope == scope:
                ordinal = sum(other.kind == actor.kind for other in self.settings.actors[:number])
                name = " ".join(filter(None, [tracker, str(ordinal) if ordinal > 1 else ""]))
                self.spawn(actor.kind, name, actor.options, tracker=tracker)


class Kind(Actor):
    """The base class of what a `boardmate.actors` entry point names."""

    Options: ClassVar[type[Struct]] = NoOptions
    scope: ClassVar[Scope] = "fleet"
    restart: ClassVar[Restart] = Restart()

    def __init__(self, context: Context) -> None:
        self.context = context


def format_child_name(kind: str, name: str) -> str:
    return f"{kind} {name}" if name else kind


def get_actor_kind(ref: Ref) -> str:
    return ref.spec.name.partition(" ")[0]


def build_spec(
    services: Services,
    kind: str,
    name: str = "",
    options: Any = None,
    tracker: str = "",
    prefix: str = "",
    key: str = "",
) -> Spec:
    actor_class: type[Kind] = plugins.load_kind("actors", kind)
    options = actor_class.Options() if options is None else options

    def build_actor(cell: Cell) -> Actor:
        return actor_class(Context(services, cell, options, tracker, prefix, key))

    return Spec(format_child_name(kind, name), build_actor, actor_class.restart, _MAILBOX_CAPACITY)
