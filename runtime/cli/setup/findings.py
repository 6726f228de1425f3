"""What `boardmate doctor` reports."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import anyio
from msgspec import Struct

from runtime.domain.errors import BoardmateError, SettingsError, get_innermost_error
from runtime.domain.text.formatting import mask_secrets, truncate_to_line

Status = Literal["ok", "warning", "failed", "skipped"]
_CAUSE_AND_FIX = re.compile(r"(?P<cause>.*)(?:;|(?<=\)):) (?P<fix>(?:[^()]|\([^()]*\))*?)\.?")
"""A `SettingsError` ends with its fix, after a semicolon or a cause in parentheses."""


class Finding(Struct, frozen=True):
    subject: str
    status: Status
    detail: str
    fix: str = ""


@dataclass
class Report:
    on_finding: Callable[[Finding], object]
    """Called with each finding as it is made, since some checks are slow."""
    secrets: Sequence[str] = ()
    show_progress: Callable[[str], object] = lambda _: None
    """Called before a check that may take minutes."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def failure_count(self) -> int:
        return sum(finding.status == "failed" for finding in self.findings)

    def add_finding(self, subject: str, status: Status, detail: str, fix: str = "") -> None:
        detail, fix = (truncate_to_line(mask_secrets(text, self.secrets), 1500) for text in (detail, fix))
        self.findings.append(finding := Finding(subject, status, detail, fix))
        self.on_finding(finding)

    def add_ok(self, subject: str, detail: str) -> None:
        self.add_finding(subject, "ok", detail)

    def add_warning(self, subject: str, detail: str, fix: str = "") -> None:
        self.add_finding(subject, "warning", detail, fix)

    def add_failure(self, subject: str, detail: str, fix: str) -> None:
        self.add_finding(subject, "failed", detail, fix)

    def add_skipped(self, subject: str, detail: str, fix: str = "") -> None:
        self.add_finding(subject, "skipped", detail, fix)

    @contextmanager
    def catch_failure(self, subject: str, fix: str, timeout: float | None = None) -> Iterator[None]:
        """Report an exception in the block as a failure of `subject`. `fix` is used unless the error names its own."""
        try:
            with enforce_timeout(timeout) if timeout else nullcontext():
                yield
        except Exception as error:
            error = get_innermost_error(error)
            detail = str(error) if isinstance(error, BoardmateError) else repr(error)
            if isinstance(error, SettingsError) and (parts := _CAUSE_AND_FIX.fullmatch(detail)):
                detail, fix = f"{parts['cause']}.", f"{parts['fix'][:1].upper()}{parts['fix'][1:]}."
            self.add_finding(subject, "failed", detail, fix)


@contextmanager
def enforce_timeout(seconds: float) -> Iterator[None]:
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise BoardmateError(f"Timed out after {seconds:g} s.")
