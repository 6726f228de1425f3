"""A real Gitea on loopback, and helpers that act on it as a user.

This pytest plugin provides the fixtures `gitea`, `gitea_schema`, `repo` and `proxy`.
Importing them would start one server for each module. PYTEST_DONT_REWRITE
"""

import base64
import itertools
import os
import pwd
import secrets
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest

from adapters.trackers.forgejo import provider
from runtime.domain.ports.tracker import Connection
from tests.support.components import find_program
from tests.support.fakes.openapi import Schema
from tests.support.fleets import wait_until
from tests.support.proxy import Proxy

WRITERS = ("bot", "reviewer", "teammate")
SCOPES = ("write:issue", "write:repository", "read:user", "read:organization")


def prepare_unprivileged_account(*paths):
    """Return a non-root account and the `Popen` options that switch to it, and make it the owner of `paths`."""
    if os.getuid():
        return pwd.getpwuid(os.getuid()), {}
    account = pwd.getpwnam("nobody")
    for path in paths:
        os.chown(path, account.pw_uid, account.pw_gid)
    return account, {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": ()}


class Gitea:
    """`tokens` maps admin, outsider and each of `WRITERS` to a token. `database` replaces the SQLite settings."""

    def __init__(self, binary, home, database=None, settings=None):
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            self.port = probe_socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.tokens = {}
        self.serial = itertools.count(1)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self._binary, self._home, self._password = binary, home, secrets.token_hex(10)
        self._database = database or {"DB_TYPE": "sqlite3", "SQLITE_JOURNAL_MODE": "WAL", "SQLITE_TIMEOUT": 30000}
        self._settings, self._process = settings or {}, None

    def start(self):
        sections = {
            "server": {"HTTP_ADDR": "127.0.0.1", "HTTP_PORT": self.port, "ROOT_URL": self.url, "DISABLE_SSH": True},
            "database": self._database,
            "security": {"INSTALL_LOCK": True, "PASSWORD_HASH_ALGO": "pbkdf2_v1", "DISABLE_GIT_HOOKS": True},
            "webhook": {"ALLOWED_HOST_LIST": "loopback"},
            "log": {"LEVEL": "Error"},
            "queue": {"TYPE": "channel"},
            **{name: {"ENABLED": False} for name in ("cron.update_checker", "oauth2", "packages")},
        }
        sections["server"] |= {"OFFLINE_MODE": True, "LFS_START_SERVER": True}
        for name, keys in self._settings.items():
            sections[name] = sections.get(name, {}) | keys
        lines = []
        for name, keys in sections.items():
            lines += [f"[{name}]", *(f"{key} = {value}" for key, value in keys.items())]
        (self._home / "app.ini").write_text("\n".join(lines))
        self._run_command("migrate")
        login = ("--username=admin", f"--password={self._password}", "--email=admin@example.invalid")
        self._run_command("admin", "user", "create", "--admin", "--must-change-password=false", *login)
        self._process = self._spawn_command("web")
        wait_until(self._is_listening)
        self.tokens["admin"] = self.create_token("admin", ["all"])
        for name in (*WRITERS, "outsider"):
            self.add_user(name)

    def stop(self):
        self.http.close()
        if self._process:
            self._process.kill()
            self._process.wait()

    @contextmanager
    def pause_server(self):
        """Stop the server, yield its directory, then restart it."""
        self._process.kill()
        self._process.wait()
        yield self._home
        prepare_unprivileged_account(*self._home.rglob("*"))
        self._process = self._spawn_command("web")
        wait_until(self._is_listening)

    def revoke_token(self, user, token):
        url, login = f"/api/v1/users/{user}/tokens", (user, self._password)
        tokens = self.http.get(url, params={"limit": 50}, auth=login).json()
        (token_id,) = (entry["id"] for entry in tokens if token.endswith(entry["token_last_eight"]))
        self.http.delete(f"{url}/{token_id}", auth=login).raise_for_status()

    def _spawn_command(self, *arguments):
        account, popen_options = prepare_unprivileged_account(self._home, self._home / "app.ini")
        env = {"HOME": str(self._home), "USER": account.pw_name, "PATH": os.environ["PATH"], "GOGC": "800"}
        command = [self._binary, "--work-path", self._home, "--config", self._home / "app.ini", *arguments]
        with (self._home / "output").open("a") as log:
            return subprocess.Popen(command, cwd=self._home, env=env, stdout=log, stderr=log, **popen_options)

    def _run_command(self, *arguments):
        assert self._spawn_command(*arguments).wait() == 0, (self._home / "output").read_text()

    def _is_listening(self):
        assert self._process.poll() is None, (self._home / "output").read_text()
        with suppress(httpx.TransportError):
            return self.http.get("/api/healthz").is_success

    def send_request(self, method, path, body, by):
        headers = {"Authorization": f"token {self.tokens[by]}"}
        return self.http.request(method, f"/api/v1/{path}".rstrip("/"), json=body, headers=headers)

    def call_api(self, method, path, body=None, by="admin"):
        reply = self.send_request(method, path, body, by)
        assert reply.is_success, f"{method} {path} gave {reply.status_code}: {reply.text}"
        return reply.json() if reply.content else None

    def add_user(self, name):
        fields = {"email": f"{name}@example.invalid", "password": self._password, "must_change_password": False}
        self.call_api("POST", "admin/users", {"username": name, **fields})
        self.tokens[name] = self.create_token(name)

    def create_token(self, user, scopes=SCOPES):
        body = {"name": f"token-{next(self.serial)}", "scopes": list(scopes)}
        reply = self.http.post(f"/api/v1/users/{user}/tokens", json=body, auth=(user, self._password))
        return reply.raise_for_status().json()["sha1"]


class Repo:
    """A new repository with a `main` branch, in `owner` or a new organisation. `by` names the acting user."""

    def __init__(self, gitea, private=False, owner=None, name="app", writers=WRITERS):
        self.gitea, self.tokens, self.endpoint = gitea, gitea.tokens, gitea.url
        self.owner = owner or f"org{next(gitea.serial)}"
        self.name = f"{self.owner}/{name}"
        self.clone_url = f"{gitea.url}/{self.name}.git"
        self._label_ids = {}
        if owner is None:
            gitea.call_api("POST", "orgs", {"username": self.owner})
        fields = {"name": name, "auto_init": True, "default_branch": "main", "private": private}
        self.id = gitea.call_api("POST", f"orgs/{self.owner}/repos", fields)["id"]
        for user in writers:
            self.add_writer(user)

    def add_writer(self, user):
        self.call_api("PUT", f"collaborators/{user}", {"permission": "write"}, by="admin")

    def edit_repository(self, **fields):
        self.name = self.call_api("PATCH", "", fields, by="admin")["full_name"]

    def call_api(self, method, path, body=None, by="reviewer"):
        return self.gitea.call_api(method, f"repos/{self.name}/{path}", body, by)

    def connect(self, by="bot", **fields):
        """Return the adapter's client as an async context manager. `fields` override those of its `Connection`."""
        defaults = {"endpoint": self.endpoint, "api_key": self.tokens[by], "options": provider.options(self.name)}
        return provider.connect(Connection(name="main", **defaults | fields))

    def _list_all(self, path):
        pages = (self.call_api("GET", f"{path}&limit=50&page={page}") for page in itertools.count(1))
        return [row for page in itertools.takewhile(bool, pages) for row in page]

    def create_label(self, name, org=False, exclusive=False):
        """Create a label, even if one has the same `name`, and return its id."""
        path = f"orgs/{self.owner}/labels" if org else f"repos/{self.name}/labels"
        label = self.gitea.call_api("POST", path, {"name": name, "color": "#cccccc", "exclusive": exclusive})
        self._label_ids[name] = label["id"]
        return label["id"]

    def get_label_id(self, name):
        if name not in self._label_ids:
            self._label_ids |= {label["name"]: label["id"] for label in self._list_all("labels?")}
        return self._label_ids.get(name) or self.create_label(name)

    def create_issue(self, title="A task", labels=(), by="reviewer", **fields):
        """Return the new issue's number. `fields` may have `body`, `assignees` and `closed`."""
        body = {"title": title, "labels": [self.get_label_id(name) for name in labels], **fields}
        return self.call_api("POST", "issues", body, by)["number"]

    def create_ready_issue(self, title="A task", labels=(), **fields):
        return self.create_issue(title, ["agent/ready", *labels], **fields)

    def edit_issue(self, number, by="reviewer", **fields):
        self.call_api("PATCH", f"issues/{number}", fields, by)

    def close_issue(self, number):
        self.edit_issue(number, state="closed")

    def reopen_issue(self, number):
        self.edit_issue(number, state="open")

    def assign_issue(self, number, *users, by="reviewer"):
        self.edit_issue(number, by, assignees=users)

    def delete_issue(self, number):
        self.call_api("DELETE", f"issues/{number}", by="admin")

    def add_labels(self, number, *names, by="reviewer"):
        self.call_api("POST", f"issues/{number}/labels", {"labels": [self.get_label_id(name) for name in names]}, by)

    def remove_label(self, number, name, by="reviewer"):
        self.call_api("DELETE", f"issues/{number}/labels/{self.get_label_id(name)}", by=by)

    def add_blocker(self, number, blocker):
        body = {"owner": self.owner, "repo": self.name.partition("/")[2], "index": int(blocker)}
        self.call_api("POST", f"issues/{number}/dependencies", body)

    def add_comment(self, number, text, by="reviewer"):
        """Return the new comment's id."""
        return self.call_api("POST", f"issues/{number}/comments", {"body": text}, by)["id"]

    def get_issue(self, number):
        return self.call_api("GET", f"issues/{number}")

    def list_issues(self, state="open", title=""):
        return [issue for issue in self._list_all(f"issues?type=issues&state={state}") if title in issue["title"]]

    def get_labels(self, number):
        return {label["name"] for label in self.get_issue(number)["labels"]}

    def get_assignees(self, number):
        return {user["login"] for user in self.get_issue(number)["assignees"] or ()}

    def is_closed(self, number):
        return self.get_issue(number)["state"] == "closed"

    def list_comments(self, number, containing=""):
        """Return the comment bodies that contain `containing`, oldest first."""
        texts = (comment["body"] for comment in self.call_api("GET", f"issues/{number}/comments"))
        return [text for text in texts if containing in text]

    def list_branches(self):
        return {branch["name"] for branch in self._list_all("branches?")}

    def get_head(self, branch="main"):
        return self.call_api("GET", f"git/refs/heads/{branch}")[0]["object"]["sha"]

    def read_file(self, path, ref="main"):
        return base64.b64decode(self.call_api("GET", f"contents/{path}?ref={quote(ref)}")["content"]).decode()

    def commit_file(self, path, text, branch="main", start=None):
        """Commit a top-level file to `branch`, which is created from `start` if given. Return the commit's id."""
        source = start or branch
        blob_ids = {entry["path"]: entry["sha"] for entry in self.call_api("GET", f"contents?ref={quote(source)}")}
        body = {"content": base64.b64encode(text.encode()).decode(), "branch": source, "new_branch": branch}
        method, replaces = ("PUT", {"sha": blob_ids[path]}) if path in blob_ids else ("POST", {})
        return self.call_api(method, f"contents/{quote(path)}", body | replaces)["commit"]["sha"]

    def set_status(self, commit, state, context="ci", description="", url=""):
        body = {"state": state, "context": context, "description": description, "target_url": url}
        self.call_api("POST", f"statuses/{commit}", body)

    def open_pull(self, branch, title="A change", by="teammate", base="main"):
        return self.call_api("POST", "pulls", {"head": branch, "base": base, "title": title}, by)["number"]

    def list_pulls(self, state="open"):
        return self._list_all(f"pulls?state={state}")

    def submit_review(self, number, event="REQUEST_CHANGES", text="Please look again", inline=(), by="reviewer"):
        """Return the review's id. `event` may also be APPROVED, COMMENT or PENDING. `inline` has (path, line, body)."""
        comments = [{"path": path, "new_position": line, "body": body} for path, line, body in inline]
        body = {"event": event, "body": text, "comments": comments}
        return self.call_api("POST", f"pulls/{number}/reviews", body, by)["id"]

    def merge_pull(self, number, delete_branch=False):
        """Retry until Gitea merges. It rechecks a pull request some time after a push, so `mergeable` can be stale."""
        body = {"Do": "merge", "delete_branch_after_merge": delete_branch}

        def try_merge():
            reply = self.gitea.send_request("POST", f"repos/{self.name}/pulls/{number}/merge", body, "reviewer")
            assert reply.is_success or "try again later" in reply.text, f"{reply.status_code}: {reply.text}"
            return reply.is_success

        wait_until(try_merge)


@contextmanager
def run_gitea(database=None, settings=None):
    """`settings` has further keys for `app.ini`, by section."""
    binary = find_program("gitea")
    with tempfile.TemporaryDirectory(prefix="gitea-", ignore_cleanup_errors=True) as home:
        server = Gitea(binary, Path(home), database, settings)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def gitea():
    with run_gitea() as server:
        yield server


@pytest.fixture(scope="session")
def gitea_schema(gitea):
    return Schema(gitea.http.get("/swagger.v1.json").json(), base="/api/v1")


@pytest.fixture
def repo(gitea):
    return Repo(gitea)


@pytest.fixture
def proxy(gitea):
    with Proxy(gitea.port) as running:
        yield running
