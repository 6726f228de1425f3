import subprocess
import sys

FLEET_FILE = """
[trackers.main]
kind = "local"
path = "board"

[executors.main]
kind = "command"
command = ["sh", "-c", "boardmate tool finish --summary Done."]
sandbox = "none"

[agents.IMP]

[server]
port = 0
"""
PROGRAM = """
import gc, sys
from runtime.cli import app
app(["run", "--once"], standalone_mode=False)
with open("modules", "w") as file:
    print(gc.get_threshold()[0], *sys.modules, file=file)
"""
UNUSED_MODULES = {
    *("acp", "apprise", "cryptography", "genai_prices", "graphql", "httpx", "httpx2", "hypothesis", "markdown_it"),
    *("mcp.client", "mcp.server.mcpserver", "PIL", "temporalio", "trio", "runtime.testing", "runtime.cli.setup"),
}


def test_a_minimal_fleet_loads_no_unused_package_and_resumes_garbage_collection(tmp_path):
    (tmp_path / "fleet.toml").write_text(FLEET_FILE)
    (tmp_path / "board").mkdir()
    (item := tmp_path / "board/BOARD-1.md").write_text("---\nstatus: Todo\nlabels: [agent/ready]\n---\n# Task\n")
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True, timeout=120)
    threshold, *modules = (tmp_path / "modules").read_text().split()
    assert "status: Done" in item.read_text()
    assert UNUSED_MODULES & set(modules) == set()
    assert int(threshold) <= 20_000
