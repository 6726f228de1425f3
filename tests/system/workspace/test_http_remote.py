"""Workspaces whose remote is `git http-backend` on loopback."""

import base64
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import psutil
import pytest

from runtime.domain.errors import PushForbidden, RemoteUnavailable, SettingsError, Unavailable, WorkspaceError
from runtime.execution.git.failures import classify_failure, is_access_refused

pytestmark = pytest.mark.anyio

SECRET = base64.b64encode(b"fleet:p@ssword").decode()


async def get_credential():
    return f"Basic {SECRET}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.path, body))
        server.commands += [" ".join(each.cmdline()) for each in self.list_git_processes()]
        status = server.status if server.failing_path in self.path else 200
        status = status if self.headers["Authorization"] == f"Basic {SECRET}" else 401
        self.send_response(status)
        if status != 200:
            self.send_header("Location", f"/elsewhere{self.path}")
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(f"you sent {self.headers['Authorization']}\n".encode())
            return
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "fleet",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        self.flush_headers()
        self.wfile.write(subprocess.check_output(["git", "http-backend"], input=body, env=variables))

    do_POST = do_GET

    def list_git_processes(self):
        """Return the git clients, which are still running because they wait for this response."""
        return psutil.Process().children(recursive=True) if self.server.records_commands else []

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            root=tmp_path, status=200, failing_path="", requests=[], commands=[], records_commands=False
        )
        server.url = f"http://127.0.0.1:{server.server_port}/remote.git"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("source", ["by the forge", "in the address"])
async def test_the_credential_is_in_no_file_or_command_line(git_env, server, source):
    server.records_commands = True
    if source == "by the forge":
        workspace = await git_env.open_workspace(url=server.url, authorization=get_credential)
    else:
        workspace = await git_env.open_workspace(url=server.url.replace("//", "//fleet:p%40ssword@"))
    await git_env.publish_work(workspace, "env > a")
    assert "GIT_AUTHOR_NAME" in git_env.run_remote_git("show item:a")
    files = [path.read_bytes().decode("latin-1") for path in git_env.directory.rglob("*") if path.is_file()]
    assert server.commands
    assert not [text for text in files + server.commands if SECRET in text or "40ssword" in text]


async def test_the_operators_configuration_cannot_divert_the_credential(git_env, server):
    git_env.run_as_person(f"git config --global url.{server.url}/diverted.insteadOf {server.url}")
    await git_env.open_workspace(url=server.url, authorization=get_credential)
    assert not [path for path, _ in server.requests if "diverted" in path]


async def test_workspaces_share_one_fetch(git_env, server):
    async def open_named_workspace(name):
        await git_env.open_workspace(name, url=server.url, authorization=get_credential)

    async with anyio.create_task_group() as tasks:
        for name in "1234":
            tasks.start_soon(open_named_workspace, name)
    git_env.restart_fleet()
    await open_named_workspace("5")
    assert len([body for _, body in server.requests if b"command=fetch" in body]) == 1


@pytest.mark.parametrize(
    ("status", "error"),
    [*[(code, RemoteUnavailable) for code in (301, 401, 429, 503)], (403, None), (404, WorkspaceError)],
)
@pytest.mark.parametrize("failing_path", ["", "receive-pack"])
async def test_http_errors_are_classified_and_lose_no_work(git_env, server, status, error, failing_path):
    workspace = await git_env.open_workspace(url=server.url, authorization=get_credential)
    await git_env.run_as_agent(workspace, "echo two > a")
    await workspace.commit("Ours")
    server.status, server.failing_path = status, failing_path
    with pytest.raises(
        {"": WorkspaceError, "receive-pack": PushForbidden}[failing_path] if status == 403 else error
    ) as raised:
        await workspace.push(lambda: True)
    assert SECRET not in str(raised.value)
    assert not [path for path, _ in server.requests if "elsewhere" in path]
    server.status = 200
    assert await workspace.push(lambda: True)
    assert git_env.run_remote_git("show item:a") == "two"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("remote: TF401027: You need the Git 'GenericContribute' permission to perform this action.", True),
        ("fatal: remote error: access denied or repository not exported: /app.git", True),
        ("ERROR: The key you are authenticating with has been marked as read only.", True),
        ("fatal: unable to access 'https://git.test/app.git/': gnutls_handshake() failed: Error in the pull", False),
        ("fatal: unable to access 'https://git.test/app.git/': Error in the HTTP2 framing layer", False),
        ("fatal: Could not read from remote repository. Please make sure you have the correct access rights", False),
        ("remote: Git push is not allowed because this instance is currently in (read-only) maintenance mode.", False),
    ],
)
def test_only_an_explicit_refusal_counts_as_no_permission_to_push(output, expected):
    assert is_access_refused(classify_failure("push", output)) is expected


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, PushForbidden), (403, PushForbidden), (407, RemoteUnavailable), (503, RemoteUnavailable)],
)
async def test_the_permission_to_push_is_tested_with_reads_only(git_env, server, status, error):
    repo = git_env.build_spec(url=server.url).repo
    await git_env.workspaces.check_push_access(repo, get_credential)
    assert server.requests == [("/remote.git/info/refs?service=git-receive-pack", b"")]
    server.status, server.failing_path = status, "receive-pack"
    await git_env.workspaces.check(repo, get_credential)
    with pytest.raises(error) as raised:
        await git_env.workspaces.check_push_access(repo, get_credential)
    assert type(raised.value) is error and SECRET not in str(raised.value)


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
async def test_an_empty_remote_accepts_the_test_of_pushing(git_env, server, object_format):
    subprocess.run(["git", "init", "-q", "--bare", f"--object-format={object_format}", server.root / "new"], check=True)
    for url in (str(server.root / "new"), server.url.replace("remote.git", "new")):
        await git_env.workspaces.check_push_access(git_env.build_spec(url=url).repo, get_credential)


async def test_an_unreachable_server_or_forge_raises_remote_unavailable(git_env, server):
    async def raise_unavailable():
        raise Unavailable("down")

    with pytest.raises(RemoteUnavailable):
        await git_env.open_workspace(url=server.url, authorization=raise_unavailable)
    with pytest.raises(SettingsError, match=r"repos\.app\.url.*credential is missing or was not accepted"):
        await git_env.workspaces.check(git_env.build_spec(url=server.url).repo, None)
    server.shutdown()
    server.server_close()
    with pytest.raises(RemoteUnavailable):
        await git_env.open_workspace(url=server.url, authorization=get_credential)
