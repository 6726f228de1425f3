"""Reduces the log of an Actions job to the part that explains its failure."""

import re

MAX_LOG_CHARACTERS = 8000
_TIMESTAMPS_AND_ESCAPES = re.compile(r"^\ufeff?\d{4}-\d\d-\d\dT[\d:.]+Z ?|\x1b\[[\d;]*[A-Za-z]|\r", re.MULTILINE)


def extract_log_tail(log: bytes, error_marker: bytes = b"##[error]") -> str:
    """Return the part of `log` that ends with the last line with `error_marker`. The rest is the runner's cleanup."""
    error_index = log.rfind(error_marker)
    end = len(log) if error_index < 0 else log.find(b"\n", error_index) + 1 or len(log)
    text = log[max(0, end - 8 * MAX_LOG_CHARACTERS) : end].decode(errors="replace")
    return _TIMESTAMPS_AND_ESCAPES.sub("", text).strip()[-MAX_LOG_CHARACTERS:]
