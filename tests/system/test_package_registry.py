"""Real npm and pip install from a mock registry with the `setup` that `init` wrote, and no host is listed by hand."""

import io
import json
import shlex
import subprocess
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import components, netns
from tests.support.fleets import wait_until
from tests.support.sandbox import GIT_ENVIRONMENT, require_bubblewrap
from tests.support.scripted_agent import ScriptedAgent, call_finish, call_tool, run_shell

REGISTRY_ADDRESS, OTHER_ADDRESS = "192.0.2.10", "192.0.2.11"


@contextmanager
def serve_files(address, files):
    """Serve `files` on `address`. Yield the server's URL and the list of requested paths."""
    requested = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            body = files.get(self.path, b"")
            self.send_response(200 if self.path in files else 404)
            self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "application/octet-stream")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{address}:{server.server_port}", requested
        finally:
            server.shutdown()


def build_registry_files():
    tarball, wheel = io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, data in {"package.json": b'{"name": "tiny", "version": "1.0.0"}', "index.js": b""}.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    return {
        "/tiny/-/tiny-1.0.0.tgz": tarball.getvalue(),
        "/simple/tiny/": b'<!DOCTYPE html><a href="/tiny-1.0-py3-none-any.whl">tiny-1.0-py3-none-any.whl</a>',
        "/tiny-1.0-py3-none-any.whl": wheel.getvalue(),
    }


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=T", "-c", "user.email=t@example.org", *arguments]
    return subprocess.run(
        command, cwd=directory, env=GIT_ENVIRONMENT, check=True, capture_output=True, text=True
    ).stdout


def create_project(directory, registry_url):
    """Create a git repository whose tests need both the npm and the Python package."""
    dependencies = {"dependencies": {"tiny": "1.0.0"}}
    package = {"version": "1.0.0", "resolved": f"{registry_url}/tiny/-/tiny-1.0.0.tgz"}
    files = {
        "package.json": json.dumps({"scripts": {"test": "node -e 'require(\"tiny\")'"}} | dependencies),
        "package-lock.json": json.dumps(
            {"lockfileVersion": 3, "packages": {"": dependencies, "node_modules/tiny": package}}
        ),
        ".npmrc": f"registry={registry_url}\naudit=false\nupdate-notifier=false\n",
        "requirements.txt": f"--index-url {registry_url}/simple\n--trusted-host {REGISTRY_ADDRESS}\ntiny\n",
        "manage.py": "import tiny\n",
        "test_app.py": "",
    }
    directory.mkdir()
    for name, text in files.items():
        (directory / name).write_text(text)
    for arguments in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Start"]):
        run_git(directory, *arguments)


def fetch_status(url):
    """Return a step that prints the HTTP status of `url`."""
    script = (
        f"from urllib.request import urlopen\ntry: print(urlopen({url!r}).code)\nexcept OSError as e: print(e.code)"
    )
    return run_shell(f".venv/bin/python -c {shlex.quote(script)}")


@partial(netns.private, addresses=(REGISTRY_ADDRESS, OTHER_ADDRESS))
def test_new_project_installs_and_its_agent_reaches_only_the_registry(fleets, tmp_path):
    require_bubblewrap()
    components.find_program("npm")
    with (
        serve_files(REGISTRY_ADDRESS, build_registry_files()) as (registry_url, _),
        serve_files(OTHER_ADDRESS, {"/": b"docs"}) as (other_url, other_requests),
    ):
        create_project(project := tmp_path / "project", registry_url)
        fleet = fleets({}, {})
        (fleet_file := fleet.directory / "fleet.toml").unlink()
        agent = ScriptedAgent(tmp_path / "agent", log_directory=fleet.directory)
        fleet.run_command("init", project, "--command", shlex.join(agent.command)).check_returncode()
        readable = json.dumps(agent.build_executor_table("bubblewrap")["readable"])
        text = fleet_file.read_text().replace("[executors.agent]", f"[executors.agent]\nreadable = {readable}")
        fleet_file.write_text(f"{text}[server]\nport = 0\n")

        doctor = fleet.run_command("doctor", "--json")
        assert doctor.returncode == 0, doctor.stdout + doctor.stderr
        findings = {finding["subject"]: finding for finding in json.loads(doctor.stdout)["findings"]}
        for subject in ("setup app", "verify app", "network agent", "agent agent"):
            assert findings[subject]["status"] == "ok"
        assert f"It used {registry_url.removeprefix('http://')}, which" in findings["setup app"]["detail"]

        other_host = other_url.removeprefix("http://")
        request = call_tool("request_host", host=other_host, reason="It has the docs.")
        agent.set_plan(
            "*",
            [fetch_status(f"{registry_url}/simple/tiny/"), fetch_status(other_url), request],
            [fetch_status(other_url), run_shell("echo new > new.txt"), call_finish()],
        )
        fleet.run_command("add", "Use the packages").check_returncode()
        fleet.start()

        def read_item():
            return json.loads(fleet.run_command("why", "BOARD-1", "--json").stdout)

        wait_until(lambda: agent.list_tool_results(name="request_host"))
        wait_until(lambda: read_item()["item"]["state"] == "parked")
        assert [event["output"].strip() for event in agent.list_events(event="shell")] == [
            "200",
            "403",
        ] and not other_requests
        assert [host["address"] for host in read_item()["refused_hosts"]] == [other_host]
        assert "python3 -m venv .venv" in agent.list_prompts()[0]["text"]

        fleet.run_command("answer", "BOARD-1", "allow").check_returncode()
        branch = wait_until(lambda: run_git(project, "branch", "--list", "boardmate/*").strip())
        assert other_requests == ["/"]
        assert run_git(project, "diff", "--name-only", "main", branch).split() == ["new.txt"]
