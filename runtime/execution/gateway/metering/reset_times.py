"""Finds how long a provider asks its client to wait."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from runtime.execution.gateway.metering.documents import get_text
from runtime.execution.gateway.metering.errors import ProviderError, is_google_quota

MAX_DELAY = 32 * 24 * 3600
"""A monthly limit has the longest real delay. A longer one is ignored."""

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]{1,16}(?:\.[0-9]+)?"
_DURATION_PART = re.compile(rf"({_NUMBER}) ?(ms|[smhd])")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern})+")
_MESSAGE_DURATION = re.compile(rf"(?:[Tt]ry again|[Rr]etry) (?:in|after) ({_DURATION.pattern})")
_MESSAGE_TIME = re.compile(r"regain access on (\S+) at (\S+) UTC")


def find_retry_delay(error: ProviderError, headers: Mapping[str, str], now: float) -> float | None:
    """Return the seconds until the reset time in `error` or `headers`. `now` serves if there is no Date header."""
    now = _parse_time(headers.get("date", "")) or now
    delays = (max(delay, 0.0) for delay in _list_delays(error, headers, now) if delay is not None)
    # With a daily quota, Google may state the seconds to the next minute, when nothing resets.
    min_delay = 61 if is_google_quota(error) else 0
    return next((delay for delay in delays if min_delay <= delay <= MAX_DELAY), None)


def _list_delays(error: ProviderError, headers: Mapping[str, str], now: float) -> Iterator[float | None]:
    """Yield the delay from each source, the most precise first."""
    yield _parse_duration(headers.get("retry-after-ms", "") + "ms")
    yield _parse_delay(headers.get("retry-after", ""), now)
    for detail in error.details:
        yield _parse_duration(get_text(detail, "retryDelay") or "")
    if match := _MESSAGE_TIME.search(error.message):
        yield _parse_delay(f"{match[1]}T{match[2]}Z", now)
    if match := _MESSAGE_DURATION.search(error.message):
        yield _parse_duration(match[1])
    if error.status == 429:
        yield max(_list_exhausted_limit_delays(headers, now), default=None)


def _list_exhausted_limit_delays(headers: Mapping[str, str], now: float) -> Iterator[float]:
    """Yield the delay of each rate limit with nothing remaining. Every reply states the reset times of all limits."""
    for name, value in headers.items():
        is_exhausted = headers.get(name.replace("reset", "remaining")) == "0"
        if "ratelimit" in name and "reset" in name and is_exhausted and (delay := _parse_delay(value, now)) is not None:
            yield delay


def _parse_delay(text: str, now: float) -> float | None:
    """Parse seconds, a Unix time in seconds or milliseconds, a duration such as `6m0s`, or a date."""
    if re.fullmatch(_NUMBER, text):
        number = float(text)
        return number if number < 1e9 else (number if number < 1e12 else number / 1000) - now
    if (timestamp := _parse_time(text)) is not None:
        return timestamp - now
    return _parse_duration(text)


def _parse_duration(text: str) -> float | None:
    if not _DURATION.fullmatch(text):
        return None
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def _parse_time(text: str) -> float | None:
    """Return the Unix time of an RFC 3339 or HTTP date."""
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            time = parse(text)
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        except ValueError, OverflowError:
            continue
    return None
