"""The link, the guard on pushes and the pool's settings, without Temporal."""

import ssl
import subprocess
from contextlib import asynccontextmanager
from typing import get_args

import anyio
import pytest
from websockets.asyncio.client import connect

from adapters.executors.temporal import link as link_module
from adapters.executors.temporal import messages, timeouts, transport
from adapters.executors.temporal.agent import mask_and_split
from adapters.executors.temporal.link import LINK_ERRORS, MAX_MESSAGE_BYTES
from adapters.executors.temporal.options import LinkOptions, load_link_token
from adapters.executors.temporal.relay import GitRelay, ObjectSender
from adapters.executors.temporal.transport import LinkEndpoint
from runtime.app.fleet import get_inner_executor
from runtime.domain import errors
from runtime.domain.errors import HostLost, PublishRefused, SettingsError, WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import DiffSource, PublishPolicy, Workspace, WorkspaceSpec
from runtime.execution.git.remote import Proposal
from runtime.execution.workspace import Workspaces
from runtime.settings.load import parse_settings
from tests.adapters.pool.cluster import create_certificate, find_free_port

FLEET = """
trackers.main = {{ kind = "forgejo", endpoint = "http://127.0.0.1:1", repo = "a/b", api_key = "$TRACKER_TOKEN" }}
agents.IMP.executor = "pool"
executors.agent = {{ kind = "command", command = ["true"], set_env = {{ KEY = "$MODEL_KEY" }} }}
[executors.pool]
kind = "temporal"
{}
"""
ENVIRON = {"TRACKER_TOKEN": "tracker-token", "MODEL_KEY": "model-key-0123456789", "POOL_TOKEN": "p" * 20}
TOKEN, DEFAULTS = b"token-0123456789", LinkOptions()


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
def tls_options(tmp_path):
    return LinkOptions(**create_certificate(tmp_path, "127.0.0.1"))


@asynccontextmanager
async def run_coordinator(endpoint=None):
    """Yield the address of a link server, and the links that it has accepted."""
    address, links, stopped = f"127.0.0.1:{find_free_port()}", [], anyio.Event()

    async def hold_link(link):
        links.append(link)
        await stopped.wait()

    endpoint = endpoint or LinkEndpoint("pool", DEFAULTS, TOKEN, is_server=True)
    async with await endpoint.start_server(address, hold_link):
        try:
            yield address, links
        finally:
            stopped.set()


async def connect_runner(address, options=DEFAULTS, token=TOKEN):
    return await LinkEndpoint("pool", options, token, is_server=False).connect(address)


@pytest.fixture
async def link_pair():
    async with run_coordinator() as (address, links), await connect_runner(address) as runner:
        yield links[0], runner


@asynccontextmanager
async def serve_links(*links_and_handlers):
    async with anyio.create_task_group() as tasks:
        for link, handle_request in links_and_handlers:
            tasks.start_soon(link.serve, handle_request, lambda: None)
        yield
        tasks.cancel_scope.cancel()


@pytest.mark.anyio
@pytest.mark.parametrize("has_cert_file", [False, True])
async def test_the_coordinator_accepts_only_a_runner_with_its_token(tls_options, has_cert_file, monkeypatch, caplog):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")  # the link ignores it
    options = tls_options if has_cert_file else DEFAULTS
    async with run_coordinator(LinkEndpoint("pool", options, TOKEN, is_server=True)) as (address, links):
        with pytest.raises(ConnectionError, match=r"same link\.token"):
            await connect_runner(address, options, b"another-token")
        assert not links
        async with await connect_runner(address, options) as runner:
            await runner.send("hello")
            assert await links[0].receive(str) == "hello"
    assert not caplog.records


@pytest.mark.anyio
async def test_a_runner_refuses_a_valid_certificate_without_the_token(tls_options, monkeypatch):
    endpoint = LinkEndpoint("pool", tls_options, TOKEN, is_server=True)
    monkeypatch.setattr(endpoint, "_token", b"another-token")  # it still accepts the runner's certificate
    async with run_coordinator(endpoint) as (address, _):
        with pytest.raises(ConnectionError, match=r"different link\.token"):
            await connect_runner(address, tls_options)


@pytest.mark.anyio
@pytest.mark.parametrize("fault", ["host name", "authority", "no cert_file"])
async def test_a_runner_verifies_the_configured_certificate(tmp_path, tls_options, fault):
    other = LinkOptions(**create_certificate(tmp_path / "other", "127.0.0.2"))
    server_options, runner_options = {
        "host name": (other, other),
        "authority": (tls_options, other),
        "no cert_file": (DEFAULTS, tls_options),
    }[fault]
    async with run_coordinator(LinkEndpoint("pool", server_options, TOKEN, is_server=True)) as (address, links):
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            await connect_runner(address, runner_options)
        assert not links


@pytest.mark.anyio
async def test_a_client_without_a_certificate_is_refused_before_it_can_send_a_message(tls_options):
    context = ssl.create_default_context(cafile=tls_options.ca_file)
    async with run_coordinator(LinkEndpoint("pool", tls_options, TOKEN, is_server=True)) as (address, links):
        with pytest.raises(LINK_ERRORS):
            await connect(f"wss://{address}", ssl=context, proxy=None, subprotocols=[transport.SUBPROTOCOL])
        assert not links


@pytest.mark.anyio
async def test_another_version_is_refused(monkeypatch):
    async with run_coordinator() as (address, links):
        monkeypatch.setattr(transport, "SUBPROTOCOL", "boardmate-link-99")
        with pytest.raises(ConnectionError, match="version of Boardmate without boardmate-link-99"):
            await connect_runner(address)
        assert not links


@pytest.mark.anyio
async def test_the_message_size_is_limited_by_sender_and_receiver(link_pair, monkeypatch):
    coordinator, runner = link_pair

    async def return_bytes(request):
        return bytes(int(request.text))

    async with serve_links((coordinator, None), (runner, return_bytes)):
        assert len(await coordinator.call(messages.Prompt(str(2 << 20)), bytes)) == 2 << 20
        with pytest.raises(errors.BoardmateError, match="the limit is 32 MB"):
            await coordinator.call(messages.Prompt(str(MAX_MESSAGE_BYTES)), bytes)
        monkeypatch.setattr(link_module, "MAX_MESSAGE_BYTES", 2 * MAX_MESSAGE_BYTES)
        with pytest.raises(HostLost):
            await coordinator.call(messages.Prompt(str(MAX_MESSAGE_BYTES)), bytes)


@pytest.mark.anyio
@pytest.mark.parametrize("prompt_length", [1, 30 << 20], ids=["keepalive", "full write buffer"])
async def test_a_link_to_an_unresponsive_peer_times_out(link_pair, prompt_length):
    coordinator, runner = link_pair
    runner._connection.transport.pause_reading()
    paused_at = anyio.current_time()
    async with serve_links((coordinator, None)):
        with pytest.raises(HostLost), anyio.fail_after(timeouts.RUNNER_TIMEOUT):
            await coordinator.call(messages.Prompt("x" * prompt_length), object)
    assert coordinator.last_seen_at == pytest.approx(paused_at, abs=timeouts.HEARTBEAT_INTERVAL)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "error",
    [
        errors.AgentRateLimited("slow down \udc80"),
        errors.QuotaExceeded("slow down", 1_800_000_000),
        errors.ProviderOutage("slow down"),
        errors.TemporaryFailure("slow down"),
        errors.SessionOverflow("slow down"),
        errors.SessionUnusable("slow down"),
    ],
)
async def test_errors_keep_their_class_and_a_closed_link_fails_its_calls(link_pair, error):
    coordinator, runner = link_pair

    async def handle_request(request):
        if isinstance(request, messages.StopAgent):
            coordinator.close()
            await anyio.sleep_forever()
        raise type(error)(str(error))  # as a runner does when it masks the message

    async with serve_links((coordinator, None), (runner, handle_request)):
        with pytest.raises(errors.AgentError, match="slow down") as caught:
            await coordinator.call(messages.Prompt("hello"), object)
        assert type(caught.value) is type(error)
        assert not isinstance(error, errors.QuotaExceeded) or caught.value.reset_at == 1_800_000_000
        for _ in range(2):
            with pytest.raises(HostLost):
                await coordinator.call(messages.StopAgent(), object)


@pytest.mark.anyio
async def test_a_runner_publishes_only_when_asked_and_allowed_and_never_to_the_base(link_pair, tmp_path):
    def run_git(directory, *arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.invalid"]
        return subprocess.check_output(["git", "-C", tmp_path / directory, *identity, *arguments], text=True).strip()

    run_git(".", "init", "-q", "-b", "main", "origin")
    run_git("origin", "commit", "-q", "--allow-empty", "-m", "First")
    run_git(".", "clone", "-q", "origin", "runner")
    run_git("runner", "commit", "-q", "--allow-empty", "-m", "Work")
    run_git("runner", "commit", "-q", "--allow-empty", "-m", "The key is known-only-here")
    head, leaking_head, sender = (
        run_git("runner", "rev-parse", "HEAD^"),
        run_git("runner", "rev-parse", "HEAD"),
        ObjectSender(),
    )
    repo, (coordinator, runner) = RepoSettings(url=str(tmp_path / "origin"), name="app"), link_pair

    async def handle_as_runner(request):
        if request == messages.ReadChunk():
            return sender.read_chunk()
        return await sender.prepare_pack(tmp_path / "runner/.git", request.head, request.known)

    async def push_branch(branch, allowed, head=head):
        spec = WorkspaceSpec(
            name="1", launcher=None, repo=repo, branch=branch, policy=PublishPolicy(secrets=["known-only-here"])
        )
        git_relay = GitRelay(coordinator, spec, Workspaces(tmp_path / "state").get_cache(repo))
        git_relay.allowed = allowed
        expected = run_git("origin", "for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")
        return await git_relay.handle_request(messages.Push(Proposal(head=head, expected=expected)))

    async with serve_links((coordinator, None), (runner, handle_as_runner)):
        assert await push_branch("boardmate/1", None) is False
        assert await push_branch("boardmate/1", lambda: False) is False
        with pytest.raises(PublishRefused, match="credential"):
            await push_branch("boardmate/1", lambda: True, leaking_head)
        with pytest.raises(WorkspaceError, match="never pushed to"):
            await push_branch("main", lambda: True)
        with pytest.raises(WorkspaceError, match="not an object id"):
            await push_branch("boardmate/1", lambda: True, f"+{head}")
        assert run_git("origin", "branch", "--format=%(refname:short) %(subject)") == "main First"
        assert await push_branch("boardmate/1", lambda: True)
    assert run_git("origin", "rev-parse", "boardmate/1") == head


def test_a_secret_is_masked_wherever_it_is_split():
    text = "a secret-value, and secret- alone."
    for index in range(len(text)):
        first, withheld = mask_and_split(text[:index], ["secret-value"])
        assert (
            first + "".join(mask_and_split(withheld + text[index:], ["secret-value"]))
            == mask_and_split(text, ["secret-value"])[0]
        )
        assert "value" not in first


def test_the_timeouts_move_work_within_30_seconds_and_stop_the_old_agent_first():
    assert timeouts.LINK_TIMEOUT < timeouts.ISOLATION_TIMEOUT < timeouts.RUNNER_TIMEOUT
    assert (
        timeouts.RUNNER_TIMEOUT
        + max(timeouts.HOST_TIMEOUT, timeouts.HEARTBEAT_TIMEOUT)
        + timeouts.HEARTBEAT_TIMEOUT
        + 1
        < 30
    )


@pytest.mark.parametrize(
    ("lines", "expected_error"),
    [
        ('link.listen = "10.0.0.1:9465"', "link.cert_file is needed off loopback"),
        ('link.address = "fleet.example.org:9465"', "link.cert_file is needed off loopback"),
        ('link = { listen = "0.0.0.0:9465", plaintext = true }', "link.address must say where"),
        ('link = { listen = "10.0.0.1:9465", plaintext = true }', "link.token must be a secret"),
        ('link = { listen = "0.0.0.0:9465", address = "127.0.0.1:9465" }', "link.cert_file is needed off loopback"),
        ('link.token = "short"', "link.token must be a secret"),
        ('link.token = "$MODEL_KEY"', "gives agents"),
        ('link.cert_file = "none.pem"', "link.cert_file or key_file cannot be read"),
        ('address = "http://temporal:7233"', "pool.address must be a host and a port"),
        ('link.listen = "9465"', "link.listen must be a host and a port"),
        ('sandbox = "none"', "move it to executors.agent"),
        ('runs = "pool"', "no executor that starts agents"),
    ],
)
def test_invalid_pool_settings_are_refused(tmp_path, lines, expected_error):
    lines += "" if lines.startswith("runs") else '\nruns = "agent"'
    with pytest.raises(SettingsError, match=expected_error):
        settings = parse_settings(FLEET.format(lines), tmp_path / "fleet.toml", ENVIRON)
        get_inner_executor(settings, settings.executors["pool"])
        token = load_link_token(settings, "pool")
        LinkEndpoint("pool", settings.executors["pool"].options.link, token, is_server=True)


def test_on_loopback_the_token_is_generated_once(tmp_path):
    settings = parse_settings(FLEET.format('runs = "agent"'), tmp_path / "fleet.toml", ENVIRON)
    assert load_link_token(settings, "pool") == load_link_token(settings, "pool") != b""
    assert (settings.state_dir / "pool-token").stat().st_mode & 0o077 == 0


def test_a_runner_reads_its_own_credentials_and_not_the_trackers(tmp_path):
    text = FLEET.format('runs = "agent"\nlink.token = "$POOL_TOKEN"')
    settings = parse_settings(text, tmp_path / "fleet.toml", ENVIRON, secrets=False, except_keys=("executors.",))
    assert settings.trackers["main"].api_key == ""
    assert set(settings.secrets) == {ENVIRON["MODEL_KEY"], ENVIRON["POOL_TOKEN"]}


def test_every_workspace_method_can_be_called_over_the_link():
    members = {**vars(Workspace), **vars(DiffSource)}
    methods = {name for name, member in members.items() if callable(member) and not name.startswith("_")}
    assert set(get_args(messages.WorkspaceMethod)) == methods
