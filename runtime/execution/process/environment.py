"""The allow-list of the fleet's environment variables that a process inherits."""

import os

from runtime.domain.model.settings import ExecutorSettings
from runtime.tls import CERTIFICATE_VARIABLES

PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_ALLOW_LIST = ("PATH", "HOME", "LANG", "LANGUAGE", "TERM", "NO_COLOR", "TZ", "SHELL", "USER", "LOGNAME", "TMPDIR")


def get_inherited_variables(settings: ExecutorSettings) -> dict[str, str]:
    names = {*_ALLOW_LIST, *CERTIFICATE_VARIABLES, *settings.env}
    return {"PATH": os.defpath} | {
        name: value
        for name, value in os.environ.items()
        # A proxy's address may hold a password.
        if name in names or name.startswith("LC_") or (name.lower() in PROXY_VARIABLES and "@" not in value)
    }
