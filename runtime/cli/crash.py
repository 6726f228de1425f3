"""Reports an unexpected exception in a few lines."""

import os
import traceback
from pathlib import Path

from runtime.domain.errors import get_innermost_error
from runtime.domain.text.formatting import truncate_to_line
from runtime.telemetry import logs

TRACEBACK_VARIABLE = "BOARDMATE_TRACEBACK"


def describe_crash(error: Exception) -> str:
    """Return the cause of `error` and where it was raised, with configured secrets masked."""
    if os.environ.get(TRACEBACK_VARIABLE):
        return logs.mask_configured_secrets("".join(traceback.format_exception(error)).rstrip())
    cause = get_innermost_error(error)
    summary = truncate_to_line(logs.mask_configured_secrets(f"{type(cause).__name__}: {cause}"), 500)
    frames = traceback.extract_tb(cause.__traceback__)[-1:]
    location = "".join(f" (in {each.name}, {Path(*Path(each.filename).parts[-3:])}:{each.lineno})" for each in frames)
    return f"Boardmate crashed: {summary}{location}\nSet {TRACEBACK_VARIABLE}=1 to print the whole traceback."
