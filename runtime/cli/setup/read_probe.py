"""Runs the doctor's reads on one credential, and reports each that fails or cannot be checked."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio

from runtime.cli.setup.findings import Report, enforce_timeout
from runtime.domain.errors import (
    BoardmateError,
    Rejected,
    Unauthorized,
    UnexpectedReply,
    get_innermost_error,
    is_outage,
)
from runtime.domain.ports.tracker import Client, Connection, Provider, Unobserved
from runtime.state.store.rows import ENCODE_ERRORS, encode_document
from runtime.tracker.pool import open_pool
from runtime.tracker.refusals.verbs import VERBS

CHECK_TIMEOUT = 90
PAGE_LIMIT = 10
"""The pages to read of any list, so that the number of requests does not grow with the board."""
MAX_PROBLEMS_SHOWN = 3
_LISTING_SUBJECTS = ("repositories", "repository")
"""An organisation reports its skipped and moved repositories under these. Its items can still be read."""


class ProbeObserver(Unobserved):
    """An adapter that skips an undecodable item, or works around a refusal, reports it here and raises nothing."""

    def __init__(self) -> None:
        self.on_success: Callable[[], None] | None = None
        self._problems: dict[str, str] = {}
        self._taken: set[str] = set()

    def request(self, method: str, status: int | None) -> None:
        if self.on_success and status and status < 300:
            self.on_success()

    def problem(self, subject: str, message: str | None) -> None:
        if message is None:
            self._problems.pop(subject, None)
        else:
            self._problems[subject] = message if subject in message else f"{subject}: {message}"

    def describe_listing_problems(self) -> str:
        return " ".join(self._problems[subject] for subject in _LISTING_SUBJECTS if subject in self._problems)

    def take_problems(self) -> str:
        """Return the problems that no earlier call has returned."""
        current = [message for subject, message in sorted(self._problems.items()) if subject not in _LISTING_SUBJECTS]
        self._taken.update(messages := [message for message in current if message not in self._taken])
        if len(messages) > MAX_PROBLEMS_SHOWN:
            messages[MAX_PROBLEMS_SHOWN:] = [f"({len(messages)} problems in total.)"]
        return " ".join(messages)


class ReadProbe:
    """`label` ends the subject of each finding: a tracker's name, a repository's, or an agent's prefix."""

    def __init__(self, client: Client, observer: ProbeObserver, kind: str, label: str, report: Report) -> None:
        self.client, self.observer, self.label, self.report, self._kind = client, observer, label, report, kind
        self._passed: set[str] = set()
        self._failed: set[str] = set()
        self._unchecked: dict[str, list[str]] = {}

    async def run_read[T](self, verb: str, read: Callable[[], Awaitable[T]], subject: str = "") -> T | None:
        """Return the result of `read`, or None after reporting its failure.

        With `subject`, the finding has that subject, and a problem that the adapter reports is a failure.
        """
        if verb in self._failed:
            return None
        try:
            with enforce_timeout(CHECK_TIMEOUT):
                result = await read()
        except Exception as group:
            error = get_innermost_error(group)
            cause = str(error) if isinstance(error, BoardmateError) else repr(error)
            is_optional = bool(VERBS[verb].fallback) and isinstance(error, Rejected | Unauthorized)
            self._report_failure(verb, subject, cause, self._suggest_fix(error), is_warning=is_optional)
            return None
        if problems := self.observer.take_problems():
            fix = f"Correct what is named; docs/trackers/{self._kind}.md describes the tracker's set-up."
            self._record_failure(verb)
            add_finding = self.report.add_failure if subject else self.report.add_warning
            add_finding(subject or f"{verb} {self.label}", problems, fix)
            return None if subject else result
        self._passed.add(verb)
        return result

    async def run_listing[T](self, verb: str, read: Callable[[], Awaitable[Sequence[T]]], row: type[T]) -> Sequence[T]:
        """Like `run_read`, for a list that grows with the board. One of more than `PAGE_LIMIT` pages gives no rows."""
        scope, page_count = anyio.CancelScope(), 0

        def count_page() -> None:
            nonlocal page_count
            if (page_count := page_count + 1) > PAGE_LIMIT:
                scope.cancel()

        async def read_first_pages() -> Sequence[T]:
            self.observer.on_success = count_page
            try:
                with scope:
                    return validate_types(await read(), row)
            finally:
                self.observer.on_success = None
            return ()

        return await self.run_read(verb, read_first_pages) or ()

    def skip_reads(self, reason: str, *descriptions: str) -> None:
        """Record what could not be checked. Each of `descriptions` is a verb, or an action such as "read comments"."""
        actions = [VERBS[each].action if each in VERBS else each for each in descriptions if each not in self._failed]
        self._passed.difference_update(descriptions)
        if actions:
            self._unchecked.setdefault(reason, []).extend(actions)

    def report_summary(self, subject: str) -> None:
        if self._passed:
            self.report.add_ok(
                f"{subject} {self.label}", f"{len(self._passed)} of {len(self._passed | self._failed)} passed."
            )
        if self._unchecked:
            detail = "; ".join(f"{', '.join(actions)} ({reason})" for reason, actions in self._unchecked.items())
            self.report.add_skipped(f"other {subject} {self.label}", f"Not checked: {detail}.")

    def _record_failure(self, verb: str) -> None:
        self._passed.discard(verb)
        self._failed.add(verb)

    def _report_failure(self, verb: str, subject: str, cause: str, fix: str, *, is_warning: bool) -> None:
        self._record_failure(verb)
        detail = f"The fleet cannot {VERBS[verb].action}. {cause} {VERBS[verb].fallback if is_warning else ''}"
        add_finding = self.report.add_warning if is_warning else self.report.add_failure
        add_finding(subject or f"{verb} {self.label}", detail.strip(), fix)

    def _suggest_fix(self, error: Exception) -> str:
        if isinstance(error, Rejected | Unauthorized):
            return f"Give the token that permission; docs/trackers/{self._kind}.md lists those that it needs."
        if is_outage(error):
            return "Run this again when the tracker answers."
        address = "Check the address. " if isinstance(error, UnexpectedReply) else ""
        return f"{address}Correct the item if one is named. Otherwise, report a bug of the {self._kind} tracker."


@asynccontextmanager
async def open_probe(
    provider: Provider, connection: Connection[Any], label: str, report: Report
) -> AsyncIterator[ReadProbe]:
    """The client is a separate, read-only one, because a chat's feed otherwise updates reactions while it reads."""
    observer = ProbeObserver()
    async with open_pool(provider) as pool:
        with enforce_timeout(CHECK_TIMEOUT):
            client = await pool.get_client(replace(connection, read_only=True, observer=observer))
        yield ReadProbe(client, observer, provider.kind, label, report)


def validate_types[T](values: Sequence[T], expected_type: type[T]) -> Sequence[T]:
    """Return `values`. A Struct's constructor checks no types, so a wrong one would fail only in the store."""
    try:
        for value in values:
            encode_document(value, expected_type)
    except ENCODE_ERRORS as error:
        raise BoardmateError(f"The adapter returned an invalid {expected_type.__name__}: {error}.") from None
    return values
