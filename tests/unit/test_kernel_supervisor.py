import random

import anyio
import pytest

from runtime.kernel import Escalated, Restart, Spec
from tests.support.actors import Crash, Note, Tree, make_delay_hook, open_tree, virtual_backend  # noqa: F401

pytestmark = pytest.mark.anyio


def make_spawn_hook(tree, *names, **options):
    async def spawn_children(cell):
        for name in names:
            cell.children.spawn(tree.build_spec(name, **options))

    return spawn_children


async def test_children_start_in_order_and_stop_in_reverse_before_their_parent():
    async with open_tree() as tree:
        parent = tree.spawn("p", on_start=make_spawn_hook(tree, *"abcdef", on_stop=make_delay_hook(1)))
        await anyio.sleep(1)
        assert [ref.path for ref in parent.walk_tree()][:3] == ["/p", "/p/a", "/p/b"]
    assert [name for _, name in tree.list_times("start")] == list("pabcdef")
    assert tree.list_times("stop") == [*enumerate("fedcba", 2), (7, "p")]


@pytest.mark.parametrize(
    ("strategy", "stopped", "started"),
    [("one-for-one", "b", "b"), ("rest-for-one", "bdc", "bcd"), ("all", "bdca", "abcd")],
)
async def test_strategies(strategy, stopped, started):
    async with open_tree() as tree:
        parent = await tree.start("p", strategy=strategy, on_start=make_spawn_hook(tree, *"abcd"))
        await anyio.sleep(1)
        parent.cell.children.refs["b"].tell(Crash())
        await anyio.sleep(9)
        assert tree.log[5:] == [(1, name, "stop") for name in stopped] + [(2, name, "start") for name in started]


async def test_a_child_that_waited_for_its_sibling_waits_again_on_a_restart():
    async with open_tree("all") as tree:
        await tree.start("a", on_start=make_delay_hook(3))
        (await tree.start("b")).tell(Crash())
        await anyio.sleep(9)
    assert tree.list_times("start") == [(0, "a"), (3, "b"), (4, "a"), (7, "b")]


@pytest.mark.parametrize("strategy", ["rest-for-one", "all"])
async def test_simultaneous_crashes_cause_one_restart_after_the_longest_backoff(strategy):
    async with open_tree(strategy) as tree:
        refs = [
            tree.spawn("a", restart=Restart(backoff=5), on_stop=make_delay_hook(1)),
            tree.spawn("b", on_stop=make_delay_hook(1)),
        ]
        for ref in refs:
            ref.tell(Crash())
        await anyio.sleep(20)
    assert [ref.restarts for ref in refs] == [1, 1]
    assert tree.list_times("start")[2:] == [(6, "a"), (6, "b")]


async def test_backoff_doubles_up_to_its_cap_and_resets_after_a_window_without_crashes():
    async with open_tree() as tree:
        ref = tree.spawn(restart=Restart(backoff=1, max_backoff=5, window=100))
        for _ in range(5):
            ref.tell(Crash())
        await anyio.sleep(200)
        ref.tell(Crash())
        await anyio.sleep(9)
    assert [at for at, _ in tree.list_times("start")] == [0, 1, 3, 7, 12, 17, 201]


async def test_a_crash_loop_does_not_affect_siblings_or_delay_a_stop():
    async with open_tree() as tree:
        broken = tree.root.spawn(Spec("broken", lambda cell: 1 / 0))
        healthy = tree.spawn()
        await anyio.sleep(1000)
        assert await healthy.ask(Note(1), 1) == 1
    await broken.wait_until_started()
    assert broken.restarts > 10
    assert healthy.restarts == 0


async def test_too_many_crashes_escalate_and_restart_the_parent():
    async with open_tree() as tree:
        parent = await tree.start("p", on_start=make_spawn_hook(tree, "a", "b", restart=Restart(backoff=1, limit=1)))
        for _ in range(2):
            parent.cell.children.refs["a"].tell(Crash())
        await anyio.sleep(9)
    assert tree.crashes == [("/p/a", ValueError), ("/p/a", ValueError), ("/p", Escalated)]
    assert tree.list_times("start")[-3:] == [(2, "p"), (2, "a"), (2, "b")]


async def test_escalation_at_the_root_is_raised():
    with pytest.RaisesGroup(pytest.RaisesExc(Escalated, check=lambda error: isinstance(error.__cause__, ValueError))):
        async with open_tree() as tree:
            tree.spawn(restart=Restart(limit=0)).tell(Crash())
            await anyio.sleep(9)


async def test_a_child_that_is_exiting_is_not_restarted_with_its_siblings():
    async with open_tree("all") as tree:
        a, b = await tree.start("a"), await tree.start("b", on_stop=make_delay_hook(2))
        b.cell.exit()
        a.tell(Crash())
        await anyio.sleep(9)
    assert tree.list_times("start") == [(0, "a"), (0, "b"), (3, "a")]


async def test_a_name_never_runs_twice_and_a_cancelled_stop_still_completes():
    async with open_tree() as tree:
        await tree.start(on_stop=make_delay_hook(5))
        with pytest.raises(ValueError, match="/a is already running"):
            tree.spawn()
        with anyio.move_on_after(1):
            await tree.root.stop("a")
        await tree.start(on_stop=make_delay_hook(5))
        with anyio.move_on_after(1):
            await tree.root.stop("a")
    assert tree.log == [(0, "a", "start"), (5, "a", "stop"), (5, "a", "start"), (10, "a", "stop")]


async def test_a_supervisor_takes_new_children_after_stop_all_but_not_in_its_stop_hook():
    async with open_tree() as tree:
        await tree.root.stop_all()
        await tree.start(on_stop=lambda cell: cell.children.spawn(tree.build_spec("late")).wait_until_started())
    assert (tree.log, tree.crashes) == ([(0, "a", "start"), (0, "a", "stop")], [])


async def test_a_kill_runs_no_stop_hook():
    async with anyio.create_task_group() as tasks:
        tree = Tree(tasks, "one-for-one")
        ref = tree.spawn("p", on_start=make_spawn_hook(tree, "a"))
        await anyio.sleep(1)
        tasks.cancel_scope.cancel()
    assert tree.list_times("stop") == []
    assert not ref.tell(Note())


@pytest.mark.parametrize("strategy", ["one-for-one", "rest-for-one", "all"])
@pytest.mark.parametrize("seed", range(5))
async def test_after_random_crashes_stops_and_spawns_each_child_has_one_instance(strategy, seed):
    rng = random.Random(seed)
    async with open_tree(strategy) as tree:
        for _ in range(200):
            name, sample = rng.choice("abcd"), rng.random()
            if not (ref := tree.root.refs.get(name)):
                hooks = {hook: make_delay_hook(rng.choice([0, 1, 3])) for hook in ("on_start", "on_stop")}
                tree.spawn(name, restart=Restart(backoff=rng.choice([0, 1, 2]), max_backoff=4), **hooks)
            elif sample < 0.2:
                with anyio.move_on_after(rng.choice([0, 1, 9])):
                    await tree.root.stop(name)
            elif sample < 0.3 and ref.cell:
                ref.cell.exit()
            else:
                ref.tell(Crash())
            await anyio.sleep(rng.choice([0, 0, 1, 5]))
        await anyio.sleep(5000)
        assert all([await ref.ask(Note(True), 1) for ref in list(tree.root.refs.values())])
    for name in "abcd":
        events = [event for _, actor_name, event in tree.log if actor_name == name and event is not True]
        assert events == ["start", "stop"] * (len(events) // 2)
