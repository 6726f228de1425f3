"""Reduces the log of a CI job to the part that explains its failure."""

import re

from adapters.forge.logs import MAX_LOG_CHARACTERS

_MAX_SEARCHED_BYTES = 32 * MAX_LOG_CHARACTERS
_SCRIPT_END = re.compile(rb"section_end:\d+:(?:step_script|build_script)\r")
_CONTINUATION = re.compile(r"\n\d{4}-\d\d-\d\dT[\d:.]+Z [0-9a-f]{2}[EO]\+")
_MARKUP = re.compile(
    r"^\d{4}-\d\d-\d\dT[\d:.]+Z [0-9a-f]{2}[EO][ +]"
    r"|section_(?:start|end):\d+:[\w.-]+(?:\[[^\]\n]*\])?\r"
    r"|\x1b\[[\d;?]*[A-Za-z]",
    re.MULTILINE,
)


def extract_job_log_tail(log: bytes) -> str:
    """Return the end of the script's output, and the runner's later errors. The rest is uploads and cleanup."""
    end = max((match.start() for match in _SCRIPT_END.finditer(log)), default=len(log))
    script_lines = _list_visible_lines(log[max(0, end - _MAX_SEARCHED_BYTES) : end])
    later_lines = _list_visible_lines(log[max(end, len(log) - _MAX_SEARCHED_BYTES) :])
    errors = [line[:500] for line in later_lines if line.startswith(("ERROR: ", "FATAL: "))][-3:]
    return "\n".join([*script_lines, *errors]).strip()[-MAX_LOG_CHARACTERS:]


def _list_visible_lines(log: bytes) -> list[str]:
    """Remove timestamps, section markers, colours, and the text that a carriage return has overwritten."""
    text = _MARKUP.sub("", _CONTINUATION.sub("", log.decode(errors="replace"))).rstrip()
    return [line.rstrip().rpartition("\r")[2] for line in text.split("\n")]
