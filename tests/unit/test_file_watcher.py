import os
import shutil
import sys

import anyio
import anyio.to_thread
import pytest
from structlog.testing import capture_logs

from runtime.state import file_watcher
from runtime.state.file_watcher import open_subscription
from tests.support.file_events import drop_events, fail_watches

pytestmark = pytest.mark.anyio
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify's ordered events")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def set_timeouts(monkeypatch):
    monkeypatch.setattr(file_watcher, "FLUSH_TIMEOUT", 60)
    monkeypatch.setattr(file_watcher, "RETRY_DELAY", 0.01)


async def wait_until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.005)


async def subscribe(subscription, directory):
    directory.mkdir(exist_ok=True)
    subscription.set_directories(directory)
    await wait_until(lambda: subscription.is_active)
    assert subscription.take_changes() is None


async def wait_for_name(subscription, name):
    await wait_until(lambda: name in (subscription.take_changes() or ()))


def count_worker_threads():
    return anyio.to_thread.current_default_thread_limiter().borrowed_tokens


@linux_only
async def test_subscriptions_share_one_thread_and_get_only_their_own_names(tmp_path):
    async with open_subscription() as parent, open_subscription() as child:
        await subscribe(parent, tmp_path / "parent")
        await subscribe(child, tmp_path / "parent" / "child")
        assert await parent.flush_events()
        parent.take_changes()
        (tmp_path / "parent" / "one").touch()
        (tmp_path / "parent" / "child" / "two").touch()
        assert await parent.flush_events()
        assert (parent.take_changes(), child.take_changes()) == ({"one"}, {"two"})
        await wait_until(count_worker_threads)
        assert count_worker_threads() == 1
    assert count_worker_threads() == 0


@linux_only
async def test_concurrent_flushes_each_deliver_the_earlier_changes(tmp_path):
    received_names = set()

    async def write_and_flush(index):
        await anyio.sleep(index * 0.003)
        (tmp_path / str(index)).touch()
        assert await subscription.flush_events()
        received_names.update(subscription.take_changes())
        assert str(index) in received_names

    async with open_subscription() as subscription, anyio.create_task_group() as tasks:
        await subscribe(subscription, tmp_path)
        for index in range(40):
            tasks.start_soon(write_and_flush, index)


async def test_a_flush_fails_if_no_event_arrives(tmp_path, monkeypatch):
    drop_events(monkeypatch)
    monkeypatch.setattr(file_watcher, "FLUSH_TIMEOUT", 0.01)
    async with open_subscription() as subscription:
        await subscribe(subscription, tmp_path)
        assert not await subscription.flush_events()
        monkeypatch.setattr(file_watcher, "FLUSH_TIMEOUT", 3600)
        with anyio.fail_after(60):
            assert not await subscription.flush_events()


async def test_the_watch_continues_after_its_first_subscription_is_cancelled(tmp_path):
    async def hold_subscription(task_status):
        async with open_subscription() as first:
            await subscribe(first, tmp_path / "first")
            task_status.started()
            await anyio.sleep_forever()

    async def cancel_first(task_status):
        async with anyio.create_task_group() as first_tasks:
            await first_tasks.start(hold_subscription)
            task_status.started(first_tasks.cancel_scope)
        first_closed.set()

    first_closed = anyio.Event()
    async with anyio.create_task_group() as tasks:
        first_scope = await tasks.start(cancel_first)
        async with open_subscription() as second:
            await subscribe(second, tmp_path / "second")
            first_scope.cancel()
            await first_closed.wait()
            await wait_until(lambda: second.is_active)
            assert second.take_changes() is None
            (tmp_path / "second" / "file").touch()
            await wait_for_name(second, "file")


@linux_only
async def test_a_deleted_directory_does_not_disturb_other_subscriptions(tmp_path):
    async with open_subscription() as stable, open_subscription() as replaced:
        await subscribe(stable, tmp_path / "stable")
        await subscribe(replaced, tmp_path / "replaced")
        shutil.rmtree(tmp_path / "replaced")
        await wait_until(lambda: stable.is_active and not replaced.is_active)
        stable.take_changes()
        stable.set_directories(tmp_path / "stable")
        assert (await stable.flush_events(), stable.take_changes()) == (True, set())
        await subscribe(replaced, tmp_path / "replaced")
        (tmp_path / "replaced" / "file").touch()
        await wait_for_name(replaced, "file")


async def test_a_missing_directory_starts_no_thread(tmp_path):
    async with open_subscription() as subscription:
        subscription.set_directories(tmp_path / "missing")
        await anyio.wait_all_tasks_blocked()
        assert (subscription.is_active, await subscription.flush_events(), count_worker_threads()) == (False, False, 0)


async def test_a_failed_watch_is_logged_once_and_retried(tmp_path, monkeypatch):
    async with open_subscription() as subscription:
        with monkeypatch.context() as patch, capture_logs() as logs:
            fail_watches(patch)
            subscription.set_directories(tmp_path)
            for _ in range(3):
                subscription.take_changes()
                await subscription.wait_for_changes()
            assert not subscription.is_active
        assert ["watch limit" in entry["event"] for entry in logs] == [True]
        await subscribe(subscription, tmp_path)
        (tmp_path / "file").touch()
        await wait_for_name(subscription, "file")


@linux_only
async def test_the_watch_recovers_from_a_name_that_is_not_utf8(tmp_path):
    async with open_subscription() as subscription:
        await subscribe(subscription, tmp_path)
        (tmp_path / os.fsdecode(b"\xff")).touch()
        await subscription.wait_for_changes()
        await wait_until(lambda: subscription.is_active)
        (tmp_path / "file").touch()
        subscription.take_changes()
        await wait_for_name(subscription, "file")


@linux_only
async def test_too_many_pending_names_count_as_lost_events(tmp_path, monkeypatch):
    monkeypatch.setattr(file_watcher, "MAX_PENDING_NAMES", 5)
    async with open_subscription() as subscription:
        await subscribe(subscription, tmp_path)
        for index in range(5):
            (tmp_path / str(index)).touch()
        assert (await subscription.flush_events(), subscription.take_changes()) == (True, None)


async def test_an_error_in_the_body_is_not_wrapped(tmp_path):
    with pytest.raises(KeyError):
        async with open_subscription() as subscription:
            await subscribe(subscription, tmp_path)
            raise KeyError
