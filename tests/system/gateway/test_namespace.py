"""Real processes in the sandbox's network namespace, where the gateway is the only network path."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from runtime.domain.errors import WorkspaceError
from runtime.domain.ports.executor import ProcessContext
from runtime.domain.ports.gateway import NetworkAccess
from tests.support import components, netns
from tests.support.executors import wait_until
from tests.support.gateway import MockServer, RecordingListener, send_model_reply
from tests.support.sandbox import open_launcher, require_bubblewrap
from tests.system.workspace.conftest import git_env as git_env

pytestmark = pytest.mark.anyio

KEY = "dummy-0123456789-not-a-real-key"
PYTHON = os.path.realpath(sys.executable)
BODY = json.dumps({"model": "claude-sonnet-4-5", "stream": True, "max_tokens": 10, "messages": []})
CALL_MODEL = f"curl -sS -o /dev/null -w '%{{http_code}} ' -d '{BODY}' $ANTHROPIC_BASE_URL/v1/messages"


@pytest.fixture
def sandbox():
    return "bubblewrap"


@pytest.fixture
def run_script(tmp_path):
    require_bubblewrap()
    components.find_program("curl")
    workspace = tmp_path / "fleet/state/item/work"
    workspace.mkdir(parents=True)

    async def run(script, access, **settings):
        context = ProcessContext(workspace=workspace, home=workspace.with_name("home"), network=access)
        async with open_launcher(tmp_path / "fleet", **settings) as launcher:
            return (await launcher.run(["sh", "-c", script], context, 60)).output

    return run


@pytest.mark.parametrize("settings", [{}, {"network": "open"}, {"sandbox": "none"}, {"sandbox": ("env",)}])
async def test_every_sandbox_gets_a_placeholder_key_and_is_metered(run_script, monkeypatch, settings):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    listener = RecordingListener(budget_usd=0.1)
    with MockServer(send_model_reply) as model:
        settings = {"env": ("ANTHROPIC_API_KEY",), "set_env": {"ANTHROPIC_BASE_URL": model.url}, **settings}
        output = await run_script(f"{CALL_MODEL}; {CALL_MODEL}; env", NetworkAccess(listener=listener), **settings)
        assert output.startswith("200 403 ") and "ANTHROPIC_API_KEY=" in output and KEY not in output
        assert await run_script(CALL_MODEL, NetworkAccess(), **settings) == "403", "there is no run to charge"
        for access in (None, NetworkAccess(phase="setup", listener=listener)):
            assert "ANTHROPIC_API_KEY" not in await run_script("env", access, **settings)
    assert [request.headers["x-api-key"] for request in model.requests] == [KEY]


@pytest.mark.parametrize("login", [{}, {"CLAUDE_CODE_OAUTH_TOKEN": "dummy"}])
async def test_reserve_call_reports_whether_the_agent_has_a_login(run_script, login):
    listener = RecordingListener()
    with MockServer(send_model_reply) as model:
        variables = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url, **login}
        assert await run_script(CALL_MODEL, NetworkAccess(listener=listener), set_env=variables) == "200"
    assert listener.has_login is bool(login)


async def test_a_proxy_in_set_env_replaces_the_fleet_proxy(run_script, monkeypatch):
    with MockServer(send_model_reply) as ours, MockServer() as inherited:
        monkeypatch.setenv("http_proxy", inherited.url)
        variables = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": "http://model.example", "HTTP_PROXY": ours.url}
        await run_script(CALL_MODEL, NetworkAccess(listener=RecordingListener()), set_env=variables)
    assert (len(ours.requests), len(inherited.requests)) == (1, 0)


async def test_only_listed_loopback_ports_are_reachable(run_script):
    with MockServer() as listed, MockServer() as tools, MockServer() as other:
        options = ("", "--noproxy ''", "--noproxy '' --proxytunnel")
        script = "; ".join(f"curl -sf {option} {{url}} || printf no" for option in options)
        access, allow_hosts = NetworkAccess(tools_url=f"{tools.url}/mcp"), (f"localhost:{listed.port}",)
        outputs = [
            await run_script(script.format(url=each.url), access, allow_hosts=allow_hosts)
            for each in (listed, tools, other)
        ]
        assert outputs == ["hello" * 3, "hello" * 3, "no" * 3]
        assert await run_script(script.format(url=listed.url), None, allow_hosts=allow_hosts) == "no" * 3
        assert not other.requests
        assert await run_script(f"curl -sf {other.url}", access, network="open") == "hello"


async def test_allow_hosts_opens_no_unmetered_route_to_a_model_on_loopback(run_script):
    with MockServer(send_model_reply) as model:
        script = f"{CALL_MODEL}; curl -s {model.url}; curl -s --noproxy '' {model.url}"
        settings = {"set_env": {"ANTHROPIC_BASE_URL": model.url}, "allow_hosts": (f"localhost:{model.port}",)}
        output = await run_script(script, NetworkAccess(listener=RecordingListener()), **settings)
    assert output.startswith("200 ") and "reached only through the gateway" in output
    assert [request.path for request in model.requests] == ["/v1/messages"]


async def test_a_login_reaches_its_base_url_on_loopback(run_script):
    with MockServer() as model:
        variables = {"CLAUDE_CODE_OAUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": model.url}
        assert await run_script("curl -s $ANTHROPIC_BASE_URL", NetworkAccess(), set_env=variables) == "hello"


async def test_a_connection_to_the_unspecified_address_stays_in_the_sandbox(run_script):
    access = NetworkAccess()
    assert await run_script("curl -s http://0.0.0.0:8000/; echo $?", access) == "7", "nothing listens there"
    assert not access.log.refused


async def test_the_bridge_leaks_no_descriptor_signal_mask_or_variable(run_script):
    script = "ls /proc/$$/fd; grep SigIgn /proc/$$/status; env | grep -c LC_CTYPE"
    assert await run_script(script, NetworkAccess()) == await run_script(script, None)


async def test_no_socket_outlives_its_process(run_script):
    with MockServer() as server:
        script, settings = f"curl -s {server.url}", {"allow_hosts": (f"127.0.0.1:{server.port}",)}
        assert await run_script(script, NetworkAccess(), **settings) == "hello"
    descriptor_count = psutil.Process().num_fds()
    for _ in range(3):
        await run_script("curl -s --noproxy '' $HTTP_PROXY", NetworkAccess(), **settings)
    await wait_until(lambda: psutil.Process().num_fds() <= descriptor_count)


async def test_unix_sockets_outside_the_hidden_directories_are_masked(run_script):
    parent = next((path for path in ("/opt", "/srv", "/var/lock") if os.access(path, os.W_OK)), None)
    with (
        tempfile.TemporaryDirectory(
            dir=parent or components.report_missing("a writable system directory")
        ) as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(path := f"{directory}/daemon.sock")
        listener.listen()
        script = f"{PYTHON} -c \"import socket; print(socket.socket(socket.AF_UNIX).connect_ex('{path}') == 0)\""
        readable = (Path(sys.base_prefix),)
        assert await run_script(script, NetworkAccess(), readable=readable) == "False"
        assert await run_script(script, NetworkAccess(), readable=(*readable, Path(path))) == "True"


@netns.private
async def test_the_agent_reaches_the_hosts_that_the_base_branch_setup_used(git_env, monkeypatch):
    addresses = {"registry.example": "192.0.2.1", "other.example": "192.0.2.2"}
    for address in addresses.values():
        if subprocess.run([components.find_program("ip"), "address", "add", address, "dev", "lo"]).returncode:
            components.report_missing("the right to add an address")

    def resolve_name(host, port, *_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (addresses.get(host, host), port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
    git_env.push_as_person("main", "echo 'curl -sSf http://registry.example/ > installed' > install.sh")
    git_env.run_as_person("git push origin main:item")
    git_env.push_as_person("item", "echo 'curl -sSf http://other.example/' > install.sh")
    with ExitStack() as stack:
        registry, other = (stack.enter_context(MockServer(host=host, port=80)) for host in addresses.values())
        settings = {"setup": "sh install.sh", "verify": "sh install.sh"}
        workspace = await git_env.open_workspace(**settings)
        assert (workspace.process_context.workspace / "installed").read_text() == "hello"
        assert "other.example" in (workspace.process_context.workspace / "install.sh").read_text()

        git_env.restart_fleet()
        workspace = await git_env.open_workspace(**settings)
        assert (
            await git_env.run_as_agent(workspace, "curl -sSf --proxytunnel -H 'Host: a' http://registry.example/")
            == "hello"
        )
        assert [request.headers["host"] for request in registry.requests] == ["registry.example"] * 2
        await git_env.run_as_agent(workspace, "! curl -sf --noproxy '*' http://192.0.2.1/")
        with pytest.raises(WorkspaceError, match=r"(?s)verify exited.*gateway refused other\.example:80.*allow_hosts"):
            await workspace.verify()
        assert not other.requests
    await git_env.publish_work(workspace, "echo two > a")
    assert git_env.run_remote_git("diff --name-only main item") == "a\ninstall.sh"
