from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import pytest
from msgspec import Meta, Struct

from runtime import plugins
from runtime.domain.model.labels import Labels
from runtime.domain.model.settings import Duration
from runtime.domain.ports import executor, tracker


class HubOptions(Struct, frozen=True):
    project: str = "acme/app"
    cache: Path = Path("cache")
    app_token: str = ""
    project_key: str = ""

    def __post_init__(self):
        if "/" not in self.project:
            raise ValueError(f"project must be owner/name, not {self.project!r}")


class ShellOptions(Struct, frozen=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]


class Sweeper:
    class Options(Struct, frozen=True, rename="kebab"):
        older_than: Duration = Duration(60)
        report: Path | None = None


HUB = tracker.Provider(
    kind="hub",
    connect=None,
    options=HubOptions,
    aliases={"token": "api_key", "slug": "project"},
    env={"api_key": "HUB_TOKEN", "project": "HUB_PROJECT"},
    required=("endpoint", "api_key"),
    endpoint="https://hub.example.org",
    labels=Labels(hold="needs-feedback"),
    traits=tracker.Traits(poll_interval=20),
)


@pytest.fixture(autouse=True)
def kinds():
    with ExitStack() as stack:
        for kind in [
            ("trackers", "hub", HUB),
            ("trackers", "plain", tracker.Provider(kind="plain", connect=None)),
            ("executors", "shell", executor.Provider(kind="shell", options=ShellOptions, create=None)),
            ("actors", "sweeper", Sweeper),
            ("tools", "hub", object()),
        ]:
            stack.enter_context(plugins.registered(*kind))
        yield
