import subprocess
import sys

PROGRAM = """
import asyncio, sys
from pathlib import Path

import adapters.executors.temporal.runner, runtime.cli.setup.executor_checks, runtime.web.server
from adapters.executors.acp import provider
from tests.support.executors import open_executor_harness

def print_loaded_sdks():
    print(*sorted({"acp", "mcp", "mcp_types"} & sys.modules.keys()), sep=",")

async def main():
    print_loaded_sdks()
    async with open_executor_harness(Path(sys.argv[1])) as executor_harness:
        executor = executor_harness.create_executor({"kind": "acp", "sandbox": "none", "command": ["sh"]})
        print_loaded_sdks()
        await executor.check()
        print_loaded_sdks()

asyncio.run(main())
"""


def test_each_sdk_is_imported_by_the_start_up_step_that_needs_it(tmp_path, pytestconfig):
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert output.splitlines() == ["", "mcp,mcp_types", "acp,mcp,mcp_types"]
