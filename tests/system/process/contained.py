"""Runs one item as the given user, and prints which probes its agent passed. Started by test_sandbox.py."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import anyio.to_thread

from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.execution.workspace import Workspaces
from tests.support.sandbox import open_launcher


async def main(uid, directory):
    # The other user may be unable to read this Python, so trigger anyio's lazy imports first.
    await anyio.to_thread.run_sync(int)
    if uid != os.geteuid():
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    os.chdir(directory)
    fleet, remote = directory / "fleet", directory / "remote.git"
    Path.home().mkdir()
    (Path.home() / "key").write_text("key")
    subprocess.run(["git", "init", "-q", "--bare", remote], check=True)

    async with open_launcher(fleet) as launcher:
        await launcher.check()
        (fleet / "state/state.db").write_text("state")
        workspaces = Workspaces(fleet / "state/workspaces")
        other = await workspaces.open(WorkspaceSpec(name="other", launcher=launcher))
        repo = RepoSettings(url=str(remote), name="app")
        workspace = await workspaces.open(WorkspaceSpec(name="1", launcher=launcher, repo=repo, branch="boardmate/1"))
        context = workspace.process_context
        probes = {
            "write the workspace": "echo work > file",
            "write its home": "touch ~/file",
            "write /tmp": f"touch {directory}/from-agent",
            "resolve names": "cat /etc/resolv.conf /etc/hosts",
            "use git": "git add file && git commit -m Work && git log",
            "read the fleet file": f"cat {fleet}/fleet.toml",
            "read the state": f"cat {fleet}/state/state.db",
            "read its own record": "cat ../record.json",
            "read the operator's home": f"cat {Path.home()}/key",
            "see another workspace": f"ls {other.process_context.workspace}",
            "see the operator's socket": f"test -S {directory}/agent.sock",
            "see sockets in /run": "find /run -type s | grep .",
            "find the token": "cat /proc/[0-9]*/environ | grep -a tracker-secret",
            "see the fleet": "cat /proc/[0-9]*/cmdline | grep -a 'process[.]contained'",
            "write the system": "test -w /usr/bin -o -w /etc",
            "write the shared objects": f"touch {context.readable[0]}/file",
            "hold a capability": "grep '^CapEff:.*[1-9a-f]' /proc/self/status",
        }
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{directory}/agent.sock")
            codes = {name: (await launcher.run(["sh", "-c", line], context, 60)).code for name, line in probes.items()}
        await workspace.commit("Nothing more")
        await workspace.push(lambda: True)
        environ_search = subprocess.run(["grep", "-qs", "tracker-secret", f"/proc/{os.getpid()}/environ"])
        pushed = subprocess.check_output(["git", "-C", remote, "show", "boardmate/1:file"], text=True)
        await launcher.run(["sh", "-c", "mkdir -p ~/cache/module && chmod 500 ~/cache"], context, 60)
        report = {
            "uid": os.geteuid(),
            "allowed": [name for name, code in codes.items() if code == 0],
            "tmp was private": not (directory / "from-agent").exists(),
            "environment without a sandbox": environ_search.returncode == 0,
            "on the remote": pushed.strip(),
            "removed": await workspace.remove() and not list(fleet.glob("state/workspaces/*/home")),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    anyio.run(main, int(sys.argv[1]), Path(sys.argv[2]))
