"""What every tracker client must do, as checks that need one account and no test runner.

Each check creates its own items, so run them on a scratch project. With pytest:

    @pytest.mark.parametrize("name", conformance.CHECKS)
    async def test_conforms(name, client):
        result = await conformance.run(name, conformance.Subject(client, provider.traits, provider.labels))
        assert result.outcome != "failed", result.detail
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from runtime.domain.errors import TrackerError
from runtime.domain.model.items import Change
from runtime.domain.ports import tracker as port
from runtime.testing.conformance import comments, feed, identity, items, labels, relations
from runtime.testing.conformance.subject import NotApplicable, Result, Subject, expect

__all__ = ["CHECKS", "NotApplicable", "Result", "Subject", "expect", "run", "run_check"]

CHECKS: dict[str, Callable[[Subject], Awaitable[None]]] = {
    check.__name__: check for module in (items, comments, labels, feed, relations, identity) for check in module.CHECKS
}


async def run(name: str, subject: Subject) -> Result:
    """Runs one check, then closes the items that it made."""
    return await run_check(name, CHECKS[name], subject)


async def run_check[S: Subject](name: str, check: Callable[[S], Awaitable[None]], subject: S) -> Result:
    try:
        if isinstance(subject.client, port.LabelSetup):
            await subject.client.prepare_labels((), create=True)
        await check(subject)
    except NotApplicable as reason:
        return Result(name, "skipped", str(reason))
    except (AssertionError, TrackerError) as error:
        return Result(name, "failed", f"{type(error).__name__}: {error}")
    finally:
        while subject.created:
            with suppress(TrackerError):
                await subject.writer.update(subject.created.pop(), Change(state_type="completed"))
    return Result(name, "passed")
