"""Authenticating to the fake GitHub as an app, with a key that is generated for the test."""

from base64 import b64decode

import anyio
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from runtime.domain.errors import SettingsError, Unauthorized
from runtime.domain.model.items import Change
from tests.support.fakes.github.harness import get_time, with_github
from tests.support.fakes.github.repository import BOT_LOGIN
from tests.support.fakes.github.service import APP_ID
from tests.support.feeds import FeedReader


@pytest.fixture(scope="module")
def key():
    return rsa.generate_private_key(65537, 2048)


def connect_as_app(github, key, transform_key=str, app_id=APP_ID, options=None, **fields):
    github.service.public_key = key.public_key()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    return github.connect(transform_key(pem.decode()), options={"app_id": app_id, **(options or {})}, **fields)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\\n"])
@with_github
async def test_an_app_writes_as_its_bot(github, key, newline):
    item = await github.fetch_item(github.repo.create_issue("reviewer", "One", assignees=["reviewer"]))
    async with connect_as_app(github, key, lambda pem: pem.replace("\n", newline)) as client:
        await client.check()
        assert (await client.comment(item.id, "Hello", "key")).author == await client.whoami() == BOT_LOGIN
        assert await client.can_write(BOT_LOGIN)
        bot_id = github.repo.render_user(BOT_LOGIN)["id"]
        assert (await client.get_commit_identity()).email == f"{bot_id}+{BOT_LOGIN}@users.noreply.github.invalid"
        assert (await client.update(item, Change(assignees=(BOT_LOGIN,)))).assignees == ()
    assert len(github.service.tokens) == 1


@with_github
async def test_a_token_is_replaced_before_it_expires_and_when_it_is_revoked(github, key):
    issue = github.repo.create_issue("reviewer", "One")
    async with connect_as_app(github, key) as client:
        for _ in range(30):
            user, _, token = b64decode((await client.git_authorization()).split()[1]).decode().partition(":")
            assert user == "x-access-token" and github.service.tokens[token] - get_time() > 500
            await anyio.sleep(240)
        assert len(github.service.tokens) == 3
        github.service.tokens.clear()
        await client.comment("1", "Hello", "key")
    assert len(issue.comments) == 1


@with_github
async def test_an_app_needs_the_permission_for_pull_requests(github, key):
    async with connect_as_app(github, key) as client:
        with pytest.raises(Unauthorized, match="lacks the permission Pull requests: write"):
            await client.check_pull_access()
        github.service.app_permissions = {"issues": "write", "pull_requests": "write"}
        await client.check_pull_access()


@with_github
async def test_only_a_fine_grained_token_is_probed_for_the_permission_for_pull_requests(github):
    await github.client.check_pull_access()
    assert {request.method for request in github.server.requests} == {"GET"}
    github.service.scopes = None
    async with github.connect() as client:
        await client.check_pull_access()
        assert 422 in github.server.statuses and not github.repo.issues
        github.service.denied_operations = ("pulls/create",)
        with pytest.raises(Unauthorized, match="lacks the permission Pull requests: write"):
            await client.check_pull_access()


@pytest.mark.parametrize("skew", [-900, 900])
@with_github
async def test_a_wrong_clock_does_not_lock_the_app_out(github, key, skew):
    async with connect_as_app(github, key, now=lambda: get_time() + skew) as client:
        assert await client.whoami() == BOT_LOGIN


@pytest.mark.parametrize(
    ("arguments", "service", "message"),
    [
        ({"app_id": ""}, {}, "app_id is missing"),
        ({"app_id": 1}, {}, "api_key is not accepted"),
        ({"transform_key": lambda pem: pem[:200]}, {}, "api_key is not a whole RSA private key"),
        ({}, {"installed": False}, "api_key .* not installed on acme/app"),
        ({}, {"app_permissions": {"issues": "read"}}, "api_key .* has no write access"),
    ],
)
@with_github
async def test_start_up_names_the_invalid_app_setting(github, key, arguments, service, message):
    vars(github.service).update(service)
    with pytest.raises(SettingsError, match=f"^trackers.main.{message}"):
        async with connect_as_app(github, key, **arguments) as client:
            await client.check()


@with_github
async def test_an_app_serves_the_repositories_of_its_installation_with_one_token(github, key):
    site, docs = github.service.add_repository("acme/site", private=True), github.service.add_repository("acme/docs")
    github.service.add_repository("acme/other").has_app = False
    site.create_issue("reviewer", "One")
    options = {"repo": "acme/*", "coordination_repo": "acme/app"}
    async with connect_as_app(github, key, options=options) as client:
        await client.check()
        feed = FeedReader(client)
        await feed.read_round()
        assert feed.get_identifiers() == {"1@101": "site#1"}
        assert (await client.comment("1@101", "Hello", "key")).author == BOT_LOGIN
        assert {each.name: each.skip_reason for each in client.get_repositories()} == dict.fromkeys(
            ("app", "site", "docs")
        )
        docs.has_app = False  # it is public, so the app can still read it
        await anyio.sleep(61)
        await feed.read_round()
        assert client.get_repositories()[2].skip_reason == "the credential cannot write to it"
    assert len(github.service.tokens) == 1
    async with connect_as_app(github, key, options=options | {"repo": ("acme/*", "globex/site")}) as client:
        with pytest.raises(SettingsError, match="an app's token covers only one"):
            await client.check()
