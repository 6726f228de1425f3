"""A real PostgreSQL for Gitea to run on. Unlike SQLite, it lets comments become visible out of order."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support import components
from tests.support.fleets import wait_until
from tests.support.gitea import prepare_unprivileged_account


def _find_bin_directory():
    debian_binaries = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    binary = (
        os.environ.get(components.get_variable_name("postgres"))
        or shutil.which("postgres")
        or (debian_binaries and debian_binaries[-1])
    )
    return Path(binary or components.report_missing("postgres")).resolve().parent


@contextmanager
def run_postgres():
    """Yield Gitea's `[database]` settings. The server listens only on a socket in its own directory."""
    bin_directory = _find_bin_directory()
    with tempfile.TemporaryDirectory(prefix="postgres-") as home:
        log = Path(home, "output")
        with log.open("w") as output:
            options = {
                "cwd": home,
                "env": {},
                "stdout": output,
                "stderr": output,
                **prepare_unprivileged_account(home)[1],
            }
            create = [bin_directory / "initdb", "-D", "data", "-U", "gitea", "--auth=trust", "-E", "UTF8", "--no-sync"]
            assert subprocess.run(create, **options).returncode == 0, log.read_text()
            server = subprocess.Popen([bin_directory / "postgres", "-D", "data", "-h", "", "-k", home], **options)
        try:
            wait_until(lambda: "ready to accept connections" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield {"DB_TYPE": "postgres", "HOST": home, "NAME": "postgres", "USER": "gitea", "MAX_OPEN_CONNS": 60}
        finally:
            server.send_signal(signal.SIGQUIT)  # the immediate shutdown, which ends its children too
            server.wait()
