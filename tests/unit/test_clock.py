import anyio
import pytest
from hypothesis import given, settings, strategies

from runtime.testing.clock import run_on_virtual_clock


async def record_task_order():
    order = []

    async def record_number(number):
        await anyio.sleep(3600)
        order.append(number)

    async with anyio.create_task_group() as tasks:
        for number in range(12):
            tasks.start_soon(record_number, number)
    return tuple(order)


def test_the_seed_determines_the_order_of_tasks():
    first, second = ([run_on_virtual_clock(record_task_order, seed) for seed in range(30)] for _ in range(2))
    assert (first, len(set(first))) == (second, 30)


@settings(max_examples=5)
@given(strategies.integers())
def test_the_virtual_clock_runs_inside_a_property_test(seed):
    assert run_on_virtual_clock(record_task_order, seed) == run_on_virtual_clock(record_task_order, seed)


def test_a_failure_is_raised_unchanged_after_one_call():
    calls = []

    async def raise_key_error():
        calls.append(None)
        raise KeyError("missing")

    with pytest.raises(KeyError) as caught:
        run_on_virtual_clock(raise_key_error)
    assert (len(calls), getattr(caught.value, "__notes__", [])) == (1, [])
