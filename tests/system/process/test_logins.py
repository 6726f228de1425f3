import json
import os
import shutil
from pathlib import PurePath

import anyio
import pytest

from runtime.domain.errors import SettingsError
from runtime.domain.ports.executor import ProcessContext
from runtime.domain.ports.gateway import NetworkAccess
from runtime.execution.logins.rules import is_renewal, list_login_names
from runtime.execution.logins.sharing import MAX_LOGIN_SIZE, SharedLogins
from runtime.execution.publish.credentials import read_login_credentials
from tests.support.executors import wait_until
from tests.support.sandbox import open_launcher, require_bubblewrap

pytestmark = pytest.mark.anyio
NAME = PurePath(".codex/auth.json")


def build_login(version, **fields):
    return json.dumps({"refresh": f"refresh-token-0123456789-{version}", "account": "me"} | fields).encode()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture(autouse=True)
def original(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    return write_file(tmp_path / "me" / NAME, build_login(1))


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "state/logins/main"


@pytest.fixture
def logins(directory):
    return SharedLogins(directory)


@pytest.fixture
def homes(tmp_path):
    paths = [tmp_path / "state" / name for name in ("first", "second", "third")]
    for path in paths:
        path.mkdir(parents=True)
    return paths


async def read_leased_login(logins, home):
    async with logins.lease_files(home, [NAME]):
        return (home / NAME).read_bytes()


async def renew_login(logins, home, content):
    async with logins.lease_files(home, [NAME]):
        (home / NAME).write_bytes(content)


@pytest.mark.parametrize("is_renamed", [False, True])
async def test_a_renewal_reaches_concurrent_and_later_runs(logins, homes, original, is_renamed):
    async with logins.lease_files(homes[0], [NAME]), logins.lease_files(homes[1], [NAME]):
        if is_renamed:
            write_file(homes[0] / "draft", build_login(2)).rename(homes[0] / NAME)
        else:
            (homes[0] / NAME).write_bytes(build_login(2))
        await wait_until(lambda: (homes[1] / NAME).read_bytes() == build_login(2))
    assert await read_leased_login(logins, homes[2]) == build_login(2)
    assert original.read_bytes() == build_login(1)
    assert not any((home / NAME).exists() for home in homes)


async def test_a_write_in_progress_is_neither_shared_nor_replaced(logins, homes):
    async with logins.lease_files(homes[0], [NAME]):
        with (homes[0] / NAME).open("wb", buffering=0) as file:
            file.write(build_login(2)[:20])
            assert await read_leased_login(logins, homes[1]) == build_login(1)
            file.write(build_login(2)[20:])
    assert await read_leased_login(logins, homes[1]) == build_login(2)


async def test_a_changed_operator_login_replaces_a_renewal_and_a_touched_one_does_not(logins, homes, original):
    await renew_login(logins, homes[0], build_login(2))
    original.touch()
    assert await read_leased_login(logins, homes[1]) == build_login(2)
    async with logins.lease_files(homes[0], [NAME]):
        original.write_bytes(build_login("new"))
        await wait_until(lambda: (homes[0] / NAME).read_bytes() == build_login("new"))


async def test_the_fleets_own_login_replaces_the_one_in_the_operators_home(logins, homes, original, directory):
    await renew_login(logins, homes[0], build_login(2))
    write_file(directory / "home" / NAME, build_login("own"))
    assert await read_leased_login(logins, homes[0]) == build_login("own")
    original.write_bytes(build_login("personal"))
    assert await read_leased_login(logins, homes[0]) == build_login("own")


async def test_after_a_crash_the_last_renewal_is_found_and_stale_copies_are_ignored(logins, homes, directory, tmp_path):
    async with logins.lease_files(homes[0], [NAME]), logins.lease_files(homes[1], [NAME]):
        shutil.copytree(directory, tmp_path / "at-crash", symlinks=True)
    write_file(homes[0] / NAME, build_login(2))
    write_file(homes[1] / NAME, build_login(1))
    assert await read_leased_login(SharedLogins(tmp_path / "at-crash"), homes[2]) == build_login(2)
    await renew_login(SharedLogins(tmp_path / "at-crash"), homes[2], build_login(3))
    for home in homes:
        assert await read_leased_login(SharedLogins(tmp_path / "at-crash"), home) == build_login(3)


async def test_after_a_crash_a_renewal_is_found_in_an_overlay_that_is_not_mounted(logins, homes, directory, tmp_path):
    (home := tmp_path / "workspace/home").mkdir(parents=True)
    async with logins.lease_files(home, [NAME]):
        shutil.copytree(directory, tmp_path / "at-crash", symlinks=True)
    shutil.rmtree(home)
    home.symlink_to("overlay/view/home")
    write_file(home.parent / "overlay/upper/home" / NAME, build_login(2))
    (home.parent / "overlay/result").symlink_to("missing")
    assert await read_leased_login(SharedLogins(tmp_path / "at-crash"), homes[0]) == build_login(2)


async def test_a_renewal_that_the_previous_release_left_in_a_home_is_adopted_once(logins, homes, original):
    os.utime(original, (1, 1))
    write_file(homes[0] / NAME, build_login(2))
    assert await read_leased_login(logins, homes[0]) == build_login(2)
    write_file(homes[1] / NAME, build_login("written-by-setup"))
    assert await read_leased_login(logins, homes[1]) == build_login(2)


@pytest.mark.parametrize("kind", ["link", "linked directory", "fifo", "directory", "oversized", "deleted"])
async def test_only_a_small_regular_file_is_stored(logins, homes, tmp_path, kind):
    secret, copy = write_file(tmp_path / "private/auth.json", build_login("private")), homes[0] / NAME
    async with logins.lease_files(homes[0], [NAME]):
        copy.unlink()
        match kind:
            case "link":
                copy.symlink_to(secret)
            case "linked directory":
                copy.parent.rmdir()
                copy.parent.symlink_to(secret.parent)
            case "fifo":
                os.mkfifo(copy)
            case "directory":
                write_file(copy / "file", b"")
            case "oversized":
                copy.write_bytes(build_login(2, padding="x" * MAX_LOGIN_SIZE))
    assert await read_leased_login(logins, homes[1]) == build_login(1)
    assert secret.read_bytes() == build_login("private")
    assert kind == "linked directory" or not os.path.lexists(copy)


async def test_a_cancelled_run_keeps_its_renewal(logins, homes):
    with anyio.CancelScope() as scope:
        async with logins.lease_files(homes[0], [NAME]):
            (homes[0] / NAME).write_bytes(build_login(2))
            scope.cancel()
    assert await read_leased_login(logins, homes[1]) == build_login(2)


async def test_the_publish_gate_scans_for_every_recent_token(logins, homes, directory):
    for version in (2, 3):
        await renew_login(logins, homes[0], build_login(version))
    expected = {f"refresh-token-0123456789-{version}" for version in (1, 2, 3)}
    assert expected <= read_login_credentials([str(NAME)], homes[0], [directory])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (build_login(3), True),
        (build_login(2, expires=5), True),
        (build_login(1), False),
        (build_login(1, last_used="today"), False),
        (build_login(2, refresh=""), False),
        (b"{}", False),
        (b"", False),
        (build_login(3)[:-1], False),
    ],
)
def test_is_renewal(content, expected):
    assert is_renewal(content, [build_login(1), build_login(2)]) == expected


def test_known_logins_count_wherever_they_are_listed():
    home_files = [PurePath(name) for name in (".claude", ".local/share/opencode/auth.json", ".codex/config.toml")]
    names = list_login_names([PurePath(".toy/login")], home_files)
    assert list(map(str, names)) == [".toy/login", ".claude/.credentials.json", ".local/share/opencode/auth.json"]


async def test_only_the_agents_phase_gets_a_login(tmp_path, original):
    require_bubblewrap()
    write_file(original.with_name("config.toml"), b"")
    (workspace := tmp_path / "fleet/state/item/work").mkdir(parents=True)
    async with open_launcher(tmp_path / "fleet", home_files=(".codex",)) as launcher:
        for network, expected in (
            (NetworkAccess(), ["auth.json", "config.toml"]),
            (NetworkAccess(phase="setup"), ["config.toml"]),
            (None, ["config.toml"]),
        ):
            context = ProcessContext(workspace=workspace, home=workspace.with_name("home"), network=network)
            assert (await launcher.run(["sh", "-c", "ls ~/.codex"], context, 60)).output.split() == expected


async def test_a_directory_is_refused_as_a_login_file(tmp_path):
    async with open_launcher(tmp_path / "fleet", login_files=(".codex",)) as launcher:
        with pytest.raises(SettingsError, match=r"executors\.main\.login_files names the directory \.codex"):
            await launcher.check()
