"""Workspaces that start from a prepared result, with the real kernel and sandbox."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
import pytest

from runtime.domain.errors import WorkspaceError
from runtime.execution import layers
from runtime.execution.disk import delete_tree
from runtime.execution.layers import mounts
from tests.support.layers import LARGE_FILE, LayerHost, read_trees
from tests.support.sandbox import open_launcher, require_overlays

pytestmark = pytest.mark.anyio

NOBODY = 65534
INSTALL = f"""
{os.path.realpath(sys.executable)} -m venv --without-pip .venv
echo $PWD/src > "$(echo .venv/lib/*/site-packages)/app.pth"
mkdir -p src node_modules/.bin node_modules/tool; echo 'value = 1' > src/app.py
echo "#!$PWD/.venv/bin/python" > .venv/bin/app
echo 'import app, sys; print(app.value, open(sys.prefix + "/marker").read())' >> .venv/bin/app
printf original > .venv/marker; chmod +x .venv/bin/app
ln -s $PWD/.venv/bin/app node_modules/tool/cli; ln -s ../tool/cli node_modules/.bin/tool; chmod a-w node_modules/tool
"""


@pytest.fixture
def sandbox():
    return "bubblewrap"


@pytest.fixture
async def host(tmp_path, sandbox):
    if sandbox == "bubblewrap":
        require_overlays()
    async with open_launcher(tmp_path / "fleet", sandbox=sandbox, readable=(Path(sys.base_prefix),)) as launcher:
        yield LayerHost(tmp_path / "fleet/state/workspaces", launcher)


def get_holder_pid(directory):
    return int((directory / "overlay/view").readlink().parts[2])


async def wait_until_unmounted(directory):
    with anyio.fail_after(60):
        while (directory / "work").exists():
            await anyio.sleep(0.01)


@pytest.mark.parametrize(("sandbox", "is_overlay"), [("bubblewrap", True), ("bubblewrap", False), ("none", False)])
async def test_absolute_paths_refer_to_the_workspaces_own_files(host, is_overlay):
    result = await host.prepare_result(INSTALL + LARGE_FILE)
    original = read_trees(result.path / "files")
    first, second = [await host.start_workspace(result, name, allow_overlay=is_overlay) for name in ("a", "b")]

    script = "echo 'value = 22' > src/app.py; printf changed > .venv/marker; node_modules/.bin/tool"
    assert await host.run_script(first, script) == "22 changed"
    assert await host.run_script(second, "node_modules/.bin/tool") == "1 original"
    assert read_trees(result.path / "files") == original
    assert layers.list_required_results(host.root) == ({result.path} if is_overlay else set())


async def test_a_sandbox_shows_the_workspace_where_setup_ran_and_nothing_beside_it(host):
    result = await host.prepare_result(f"{LARGE_FILE}; pwd -P | sha1sum > hash; printf '\\0%s' $HOME > binary")
    directory = await host.start_workspace(result, "a")

    assert result.is_usable_with(host.launcher)
    checks = f"""
        cd {directory}/work; pwd -P | sha1sum | cmp - hash; printf '\\0%s' $HOME | cmp - binary
        if touch ../beside || touch {directory}/beside || test -e {result.path}; then exit 1; fi 2> /dev/null
        ls {directory}
    """
    assert (await host.run_script(directory, checks)).split() == ["home", "work"]


@pytest.mark.parametrize("sandbox", ["none"])
@pytest.mark.parametrize(
    ("script", "is_usable"),
    [
        ("printf '\\0%s' $PWD > library.so", False),
        ("printf '\\0%s' $PWD > module.pyc", True),
        ("touch poetry.lock", False),
        ("touch poetry.lock; mkdir .venv", True),
    ],
)
async def test_without_bubblewrap_a_result_is_usable_only_if_its_paths_can_be_rewritten(host, script, is_usable):
    assert (await host.prepare_result(script)).is_usable_with(host.launcher) == is_usable


@pytest.mark.parametrize("sandbox", ["none"])
async def test_links_are_not_followed(host, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    result = await host.prepare_result(
        f"echo $PWD > {outside}/file; mkfifo {outside}/fifo; ln -s {outside} directory; ln -s {outside}/file file"
    )
    directory = await host.start_workspace(result, "a")

    assert (directory / "work/file").is_symlink()
    assert (outside / "file").read_text() == f"{result.manifest.origin}/work\n"
    assert (outside / "fifo").is_fifo()
    with pytest.raises(WorkspaceError, match="set-up replaced the directory"):
        await host.prepare_result(f"cd ..; rmdir work; ln -s {outside} work")


@pytest.mark.parametrize("sandbox", ["none"])
async def test_a_result_shares_no_inode_with_a_package_cache(host, tmp_path):
    (cached := tmp_path / "cached").write_text("original")
    result = await host.prepare_result(f"mkdir deps; ln {cached} deps/a; ln {cached} deps/b; chmod a-w deps")
    mtime = cached.stat().st_mtime_ns
    cached.write_text("changed by an agent")

    deps = await host.start_workspace(result, "a") / "work/deps"
    assert (deps / "a").read_text() == "original" and (deps / "a").stat().st_mtime_ns == mtime
    assert (deps / "a").samefile(deps / "b")


@pytest.mark.parametrize("sandbox", ["none"])
async def test_the_bytecode_of_a_rewritten_module_is_not_used(host):
    python = f"{sys.executable} -I -c"
    result = await host.prepare_result(
        f"""echo "path = '$PWD'" > finder.py; {python} 'import py_compile; py_compile.compile("finder.py")'"""
    )
    directory = await host.start_workspace(result, "a" * len(Path(result.manifest.origin).name))  # the same file size

    script = f"""{python} 'import sys; sys.path.append("."); import finder; print(finder.path)'"""
    assert await host.run_script(directory, script) == str(directory / "work")


@pytest.mark.parametrize("uid", sorted({os.geteuid(), os.geteuid() or NOBODY}))
def test_an_overlay_is_private_and_survives_a_copy_and_flattening(uid):
    require_overlays(uid)
    directory = Path(tempfile.mkdtemp(prefix="boardmate-test-"))  # the other user cannot enter `tmp_path`
    try:
        os.chown(directory, uid, uid if uid != os.geteuid() else -1)
        command = [sys.executable, "-m", "tests.system.workspace.overlay_as_user", str(uid), directory]
        result = subprocess.run(command, env=os.environ | {"HOME": f"{directory}/me"}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    finally:
        delete_tree(directory)


@pytest.mark.parametrize("limit", ["IDLE_TIMEOUT", "MAX_IDLE_COUNT"])
async def test_an_idle_overlay_is_unmounted_and_shows_no_partial_tree(host, monkeypatch, limit):
    monkeypatch.setattr(mounts, "IDLE_TIMEOUT", 3600)
    monkeypatch.setattr(mounts, limit, 0)
    directory = await host.start_workspace(await host.prepare_result(LARGE_FILE), "a")
    await host.run_script(directory, "echo work > file")

    await wait_until_unmounted(directory)
    assert "--flatten" in (directory / "README.txt").read_text()
    assert await host.run_script(directory, "cat file") == "work"


async def test_processes_share_one_mount_which_ends_with_the_last_of_them(host, monkeypatch):
    monkeypatch.setattr(mounts, "IDLE_TIMEOUT", 0)
    directory = await host.start_workspace(await host.prepare_result(LARGE_FILE), "a")
    other_fleet = ["flock", "--shared", "--no-fork", directory / "overlay/users.lock", "sh", "-c", "echo; read line"]
    async with layers.use_files(directory):
        pid, other = get_holder_pid(directory), await anyio.open_process(other_fleet)
        await other.stdout.receive()
    async with other:
        layers.release_mount(directory)
        await host.run_script(directory, "touch file")
        assert get_holder_pid(directory) == pid
        monkeypatch.setattr(mounts, "LOCK_TIMEOUT", 0.1)
        with pytest.raises(WorkspaceError, match="kept using"):
            await layers.flatten_overlay(directory)
        other.kill()
    await wait_until_unmounted(directory)


async def test_a_killed_holder_is_replaced_only_after_its_users_have_ended(host):
    directory = await host.start_workspace(await host.prepare_result(LARGE_FILE), "a")
    with pytest.raises(WorkspaceError, match="was killed"):
        async with layers.use_files(directory):
            await host.run_script(directory, "echo work > file")
            os.kill(get_holder_pid(directory), signal.SIGKILL)
            await wait_until_unmounted(directory)
            with pytest.raises(WorkspaceError, match="was killed"):
                await host.run_script(directory, ":")
    assert await host.run_script(directory, "cat file") == "work"


async def test_an_overlay_whose_holder_was_killed_is_left_to_the_process_that_uses_it(host, monkeypatch):
    directory = await host.start_workspace(await host.prepare_result(LARGE_FILE), "a")
    with (directory / "overlay/users.lock").open() as other_fleet:
        fcntl.flock(other_fleet, fcntl.LOCK_SH)
        os.kill(get_holder_pid(directory), signal.SIGKILL)
        layers.release_mount(directory)
        await wait_until_unmounted(directory)
        with monkeypatch.context() as patch:
            patch.setattr(mounts, "LOCK_TIMEOUT", 0.2)
            with pytest.raises(WorkspaceError, match="kept using"):
                await layers.flatten_overlay(directory)
            with pytest.raises(WorkspaceError, match="kept using"):
                await host.run_script(directory, ":")
    assert await host.run_script(directory, "ls") == "large"


async def test_flattening_waits_for_an_unmount_that_exceeds_the_lock_timeout(host, monkeypatch):
    directory = await host.start_workspace(await host.prepare_result(LARGE_FILE), "a")
    layers.release_mount(directory)
    script = "flock 3; flock 4; echo; exec sleep 0.3"  # an exiting holder has both locks
    command = ["sh", "-c", f"exec 3< users.lock 4< mount.lock; {script}"]
    await wait_until_unmounted(directory)
    async with await anyio.open_process(command, cwd=directory / "overlay") as holder:
        await holder.stdout.receive()
        monkeypatch.setattr(mounts, "LOCK_TIMEOUT", 0.2)
        await layers.flatten_overlay(directory)
    assert not layers.is_overlay(directory)


async def test_a_host_without_overlays_copies_new_workspaces_and_flattens_old_ones(host, tmp_path, monkeypatch):
    result = await host.prepare_result(f"{LARGE_FILE}; touch old")
    old = await host.start_workspace(result, "old")
    await host.run_script(old, "mv old new")
    layers.release_mount(old)
    await wait_until_unmounted(old)
    (tmp_path / "mount").write_text("#!/bin/sh\necho 'mount: permission denied.'; exit 32")
    (tmp_path / "mount").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    assert (await layers.detect_support(host.root, host.launcher)).overlay_error == "mount: permission denied"
    assert sorted(os.listdir(await host.start_workspace(result, "new"))) == ["home", "origin", "work"]
    async with layers.recover_files(old, host.launcher):
        assert sorted(os.listdir(old / "work")) == ["large", "new"]
    assert not layers.list_required_results(host.root)


async def test_an_interrupted_flattening_is_completed(host, monkeypatch):
    directory = await host.start_workspace(await host.prepare_result(LARGE_FILE), "a")
    await host.run_script(directory, "touch file ~/file")
    rename = Path.rename
    with monkeypatch.context() as patch, pytest.raises(WorkspaceError):
        patch.setattr(Path, "rename", lambda path, target: rename(path, "" if path.name == "home" else target))
        await layers.flatten_overlay(directory)

    async with layers.recover_files(directory, host.launcher):
        assert sorted(read_trees(directory)) == ["home/file", "work/file", "work/large"]


@pytest.mark.parametrize("loss", ["file", "result", "attributes", "devices"])
async def test_an_incomplete_overlay_is_neither_mounted_nor_flattened(host, tmp_path, loss):
    result = await host.prepare_result(f"{LARGE_FILE}; mkdir src; touch src/file")
    await host.run_script(await host.start_workspace(result, "a"), "echo work > file")
    options = ["--no-preserve=xattr"] if loss == "attributes" else []
    subprocess.run(["cp", "-a", *options, host.root, copy := tmp_path / "copy"], check=True)
    match loss:
        case "file":
            next(copy.glob(".results/*/files/work/src/file")).unlink()
        case "result":
            shutil.rmtree(copy / ".results")
        case "devices":
            (copy / "a/overlay/marker").unlink()

    with pytest.raises(layers.FilesMissing, match="added or changed are in"):
        async with layers.recover_files(copy / "a", host.launcher):
            pass
    with pytest.raises(layers.FilesMissing):
        await layers.flatten_overlay(copy / "a")
    assert (copy / "a/overlay/upper/work/file").read_text() == "work\n"
