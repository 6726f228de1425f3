"""Runs agents on a pool of hosts. Temporal assigns each run to a runner, which then connects to the coordinator.

Coordinator side: `pool`, `scheduler`, `proxy`. Runner side: `runner`, `session`, `agent`. The rest is shared.
It may import `runtime`, and no other adapter.
"""

from importlib.util import find_spec

from adapters.executors.temporal.options import Options
from runtime.api import Executor, ExecutorProvider, RunnerSetup, SettingsError, Setup
lazy from adapters.executors.temporal.pool import Pool
lazy from adapters.executors.temporal.runner import serve_runner


def _require_extra(name: str) -> None:
    if not all(map(find_spec, ("temporalio", "websockets", "aiohappyeyeballs"))):
        raise SettingsError(f"executors.{name} needs the `temporal` extra; run `pip install 'boardmate[temporal]'`.")


def create_pool(setup: Setup[Options]) -> Executor:
    _require_extra(setup.name)
    return Pool(setup.name, setup.options)


async def run_runner(setup: RunnerSetup) -> None:
    _require_extra(setup.name)
    await serve_runner(setup)


provider = ExecutorProvider(
    kind="temporal", options=Options, create=create_pool, runs=lambda options: options.runs, runner=run_runner
)
