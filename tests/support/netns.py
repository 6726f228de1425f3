"""Runs a test, with its fixtures, in a network namespace that has only loopback.

    @netns.private  # above any `parametrize`
    async def test_real_agent(gitea, tmp_path): ...

The test runs in a second pytest, which gets a scratch home and none of the caller's keys or proxies.
"""

import fcntl
import inspect
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import components

OUTER_NAMESPACE_VARIABLE = "BOARDMATE_TEST_OUTER_NETWORK"
ADDRESSES_VARIABLE = "NETNS_ADDRESSES"
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1
TIMEOUT = 300


def get_current_namespace():
    return os.readlink("/proc/self/ns/net")


def is_in_private_namespace():
    return OUTER_NAMESPACE_VARIABLE in os.environ and os.environ[OUTER_NAMESPACE_VARIABLE] != get_current_namespace()


def private(test, addresses=()):
    """The namespace also gets the IPv4 `addresses`, for mocks that must not be on a loopback address."""
    if is_in_private_namespace():
        return pytest.mark.timeout(TIMEOUT)(test)

    def run_outer_test(request, **_):
        rerun_in_namespace(request, addresses)

    # Only the parameters are kept, so that no fixture starts outside the namespace.
    marks = getattr(test, "pytestmark", [])
    names = [mark.args[0] for mark in marks if mark.name == "parametrize"]
    names = [name.strip() for each in names for name in (each.split(",") if isinstance(each, str) else each)]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    run_outer_test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ("request", *names)])
    run_outer_test.__name__, run_outer_test.__doc__, run_outer_test.pytestmark = test.__name__, test.__doc__, marks
    return pytest.mark.timeout(TIMEOUT + 60)(run_outer_test)


def build_unshare_command():
    """Return the prefix that runs a command in a new network namespace, as the same user."""
    unshare, loopback = components.find_program("unshare"), [sys.executable, "-m", __name__]
    if os.geteuid() == 0:
        return [unshare, "--net", *loopback]
    restore_user = [unshare, f"--map-user={os.geteuid()}", f"--map-group={os.getegid()}"]
    return [unshare, "--map-root-user", "--net", *loopback, *restore_user]


def rerun_in_namespace(request, addresses):
    command, root = build_unshare_command(), request.config.rootpath
    if subprocess.run([*command[: command.index("--net") + 1], "true"], capture_output=True).returncode:
        components.report_missing("a private network namespace")
    with tempfile.TemporaryDirectory(prefix="netns-") as home:
        inherited = {name: value for name, value in os.environ.items() if name.startswith("BOARDMATE_")}
        env = inherited | {"PATH": os.environ["PATH"], "HOME": home, "SHELL": "/bin/sh", "LANG": "C.UTF-8"}
        report, output = Path(home, "report.xml"), Path(home, "output")
        options = ["-q", "-m", "", "-p", "no:cacheprovider", f"--junitxml={report}"]
        with output.open("wb") as file:
            code = subprocess.run(
                [*command, sys.executable, "-m", "pytest", *options, request.node.nodeid],
                cwd=root,
                env=env | {OUTER_NAMESPACE_VARIABLE: get_current_namespace(), ADDRESSES_VARIABLE: " ".join(addresses)},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            ).returncode
        if code:
            pytest.fail(output.read_text(errors="replace"), pytrace=False)
        if (skipped := ElementTree.parse(report).find(".//skipped")) is not None:
            pytest.skip(skipped.get("message"))


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        for index, address in enumerate(os.environ.pop(ADDRESSES_VARIABLE, "").split()):
            request = struct.pack("16sH2x4s16x", b"lo:%d" % index, socket.AF_INET, socket.inet_aton(address))
            fcntl.ioctl(handle, SIOCSIFADDR, request)
    os.execvp(sys.argv[1], sys.argv[1:])
