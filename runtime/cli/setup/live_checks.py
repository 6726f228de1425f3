"""`boardmate doctor --live`: the conformance suite, on a real project."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import anyio

from runtime import plugins
from runtime.cli.setup.findings import Report, Status
from runtime.domain.errors import BoardmateError, RateLimited
from runtime.domain.model.settings import Settings, TrackerSettings
from runtime.domain.ports.tracker import Client, Provider
from runtime.domain.text.hints import describe_choices
from runtime.testing import conformance
from runtime.tracker.connect import build_connection
from runtime.tracker.pool import open_pool

CHECK_TIMEOUT = 60
MAX_RATE_LIMIT_RETRIES = 10
"""Per request. After that, its check fails."""
_STATUS_BY_OUTCOME: dict[str, Status] = {"passed": "ok", "failed": "failed", "skipped": "skipped"}


def select_tracker(settings: Settings, name: str) -> TrackerSettings:
    if name not in settings.trackers and (name or len(settings.trackers) > 1):
        raise BoardmateError(
            f"Name the tracker to write to with --tracker; {describe_choices(name, settings.trackers)}."
        )
    return settings.trackers[name or next(iter(settings.trackers))]


def format_warning(settings: Settings, tracker: TrackerSettings) -> str:
    provider: Provider = plugins.load_kind("trackers", tracker.kind)
    url = provider.project_url(build_connection(settings, tracker)) if provider.project_url else tracker.endpoint
    return (
        f"This runs {len(conformance.CHECKS)} checks that write to {url or tracker.name}. They create the fleet's "
        "labels and about 30 items titled “Conformance …”, which they comment on, label, link and close. Nothing is "
        "deleted afterwards, and whoever watches the project is notified. Use a scratch project, with no fleet on it."
    )


async def run_conformance(
    settings: Settings, tracker: TrackerSettings, report: Report, show_progress: Callable[[str], object]
) -> None:
    provider: Provider = plugins.load_kind("trackers", tracker.kind)
    with report.catch_failure(f"tracker {tracker.name}", "`boardmate doctor` says more."):
        async with open_pool(provider) as pool:
            client = await _retry_rate_limited(show_progress, pool.get_client, build_connection(settings, tracker))
            subject = conformance.Subject(
                wrap_with_retries(client, show_progress), provider.traits, tracker.labels, timeout=CHECK_TIMEOUT
            )
            fix = f"If the token has the scopes that it needs, report this as a fault of the {tracker.kind} tracker."
            for name in conformance.CHECKS:
                with report.catch_failure(name, fix):
                    result = await conformance.run(name, subject)
                    report.add_finding(
                        name, _STATUS_BY_OUTCOME[result.outcome], result.detail, fix * (result.outcome == "failed")
                    )


def wrap_with_retries(client: Client, show_progress: Callable[[str], object]) -> Client:
    """Return a proxy that retries each method of `client` after `RateLimited`. Such a request had no effect."""
    names = [name for name in dir(client) if inspect.iscoroutinefunction(inspect.getattr_static(client, name))]
    return cast(
        Client,
        SimpleNamespace(**{name: partial(_retry_rate_limited, show_progress, getattr(client, name)) for name in names}),
    )


async def _retry_rate_limited(
    show_progress: Callable[[str], object], method: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any
) -> Any:
    for _ in range(MAX_RATE_LIMIT_RETRIES):
        try:
            return await method(*args, **kwargs)
        except RateLimited as error:
            show_progress(f"The tracker's rate limit was reached; retrying in {max(error.retry_after, 1):.0f} s.")
            await anyio.sleep(max(error.retry_after, 1))
    return await method(*args, **kwargs)
