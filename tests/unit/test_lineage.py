"""A state directory is distinguished from its copies, wherever it is mounted."""

import shutil
import socket
import time

import msgspec
import pytest
from msgspec.structs import replace

from runtime.state.store.directory import lock_directory
from runtime.state.store.lineage import FILE_NAME, register_process


def start_process(directory):
    with lock_directory(directory) as instance:
        return register_process(directory, instance)


@pytest.fixture
def original(tmp_path):
    lineage = start_process(tmp_path / "state")
    time.sleep(0.02)  # so that a copy's ctime differs
    return lineage


def test_volume_with_a_new_host_name_and_inode_is_not_a_copy(tmp_path, original):
    earlier = replace(original, host="previous-container", inode=original.inode + 1)
    (tmp_path / "state" / FILE_NAME).write_bytes(msgspec.json.encode(earlier))
    lineage = start_process(tmp_path / "state")
    assert (lineage.tag, lineage.process_ids[:-1]) == (original.tag, original.process_ids)


@pytest.mark.parametrize("difference", ["path", "host", "instance"])
def test_copy_shares_no_tag_or_process_with_its_original(tmp_path, original, monkeypatch, difference):
    copy = shutil.copytree(tmp_path / "state", tmp_path / "copy")
    if difference == "host":
        monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
    elif difference == "instance":
        (copy / "instance").unlink()
    lineage = start_process(copy)
    assert lineage.tag != original.tag and len(lineage.process_ids) == 1
    assert start_process(copy).tag == lineage.tag
