"""Changes an overlay as the given user, and flattens a copy of it. Started by test_layers.py."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import anyio.to_thread

from runtime.execution import layers
from runtime.execution.disk import delete_tree
from tests.support.layers import LARGE_FILE, LayerHost, read_trees
from tests.support.sandbox import open_launcher

SETUP = f"""
{LARGE_FILE}
for name in kept replaced renamed moved/inner removed type ~/module; do mkdir -p $name/sub; echo old > $name/sub/f; done
echo old | tee edited deleted unreadable > script
chmod 0 unreadable; mkfifo ~/module/fifo; chmod -R a-w ~/module
ln -s /etc outside; ln -s $PWD/kept absolute
"""
CHANGES = """
echo new >> edited; rm deleted; chmod +x script; echo new > absolute/added; mkfifo fifo
rm -r replaced removed type; mkdir replaced; echo new > replaced/new; echo file > type
mv renamed renamed-again; echo new > renamed-again/sub/new; mkdir parent; mv moved/inner parent/
rm outside; mkdir outside; chmod u+w ~/module/sub; echo new > ~/module/sub/new; chmod u-w ~/module/sub
"""


async def main(uid, directory):
    # The other user may be unable to read this Python, so trigger anyio's lazy imports first.
    await anyio.to_thread.run_sync(int)
    if uid != os.geteuid():
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    async with open_launcher(directory / "fleet") as launcher:
        host = LayerHost(directory / "fleet/state/workspaces", launcher)
        result = await host.prepare_result(SETUP)
        original = read_trees(result.path / "files")
        first, second = [await host.start_workspace(result, name) for name in ("first", "second")]
        assert layers.is_overlay(first)
        assert layers.can_rename_directories(first) == (uid == 0)
        assert await host.run_script(first, f"{CHANGES}\nid -u; grep CapEff /proc/self/status") == (
            f"{uid}\nCapEff:\t{0:016}"
        )
        async with layers.use_files(first), layers.use_files(second):
            changed = read_trees(first)
            assert read_trees(second) == read_trees(result.path / "files") == original != changed

            subprocess.run(["cp", "-a", host.root, directory / "copy"], check=True)
            copy = directory / "copy/first"
            async with layers.use_files(copy):
                (copy / "work/only-in-copy").touch()
                assert read_trees(first) == changed, "the copy must have a mount of its own"
                (copy / "work/only-in-copy").unlink()
                assert read_trees(copy) == changed
        await layers.flatten_overlay(copy)
        delete_tree(directory / "copy/.results")
        assert read_trees(copy) == changed
        assert sorted(os.listdir(copy)) == ["home", "origin", "work"]


if __name__ == "__main__":
    anyio.run(main, int(sys.argv[1]), Path(sys.argv[2]))
