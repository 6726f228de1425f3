"""Measures the memory of a process tree: its pages, its private tmpfs mounts, and its deleted files."""

import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from runtime.execution.process.table import ProcessEntry

type FileId = tuple[int, int]
"""A device and an inode."""

_INODE_SIZE = 1024
"""The kernel's memory for each file in a tmpfs."""
_TMPFS_MOUNT = re.compile(rb"^\d+ \d+ (\d+):(\d+) \S+ (\S+) .* - tmpfs ", re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_ROLLUP_FIELD = re.compile(rb"^(Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", re.MULTILINE)
_MAPPING = re.compile(rb"^\S+ ...s \S+ (\w+):(\w+) (\d+) .*\n(?:.*\n){1,8}?Pss: +(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class MemoryUsage:
    total: int
    files: int
    """The part of `total` that is in a tmpfs or a memfd."""


def list_tmpfs_mounts(pid: int | str) -> dict[int, bytes]:
    """Return a mount point of each tmpfs that process `pid` sees, by device."""
    mounts: dict[int, bytes] = {}
    for major, minor, path in _TMPFS_MOUNT.findall(_read_proc_file(pid, "mountinfo")):
        mounts.setdefault(os.makedev(int(major), int(minor)), _ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), path))
    return mounts


def measure_memory(members: Sequence[ProcessEntry], host_devices: Collection[int], threshold: int) -> MemoryUsage:
    """Return an upper bound if that is at most `threshold`, and otherwise count each page once.

    The exact figure makes the kernel walk page tables. It leaves out mapped files, which the kernel can evict.
    `host_devices` are the tmpfs mounts that the fleet sees too.
    """
    mounts = _measure_private_mounts(members, host_devices)
    memfds = {
        (status.st_dev, status.st_ino): status.st_blocks * 512
        for target, status in list_deleted_files(members)
        if target.startswith("/memfd:")
    }
    files = sum(mounts.values()) + sum(memfds.values())
    if (upper_bound := files + sum(member.resident_size for member in members)) <= threshold:
        return MemoryUsage(upper_bound, files)
    return MemoryUsage(files + sum(_measure_pages(member, mounts, memfds) for member in members), files)


def list_deleted_files(members: Sequence[ProcessEntry]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the former path and the status of each regular file that only a descriptor keeps."""
    for member in members:
        with suppress(OSError):
            for name in os.listdir(directory := f"/proc/{member.pid}/fd"):
                with suppress(OSError):
                    if (target := os.readlink(f"{directory}/{name}")).endswith(" (deleted)"):
                        status = os.stat(f"{directory}/{name}")
                        if stat.S_ISREG(status.st_mode) and status.st_nlink == 0:
                            yield target, status


def _measure_private_mounts(members: Sequence[ProcessEntry], host_devices: Collection[int]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    namespaces = set()
    for member in members:
        with suppress(OSError):
            if (namespace := os.readlink(f"/proc/{member.pid}/ns/mnt")) not in namespaces:
                namespaces.add(namespace)
                for device, path in list_tmpfs_mounts(member.pid).items():
                    if device not in host_devices and not sizes.get(device):
                        sizes[device] = _measure_mount(b"/proc/%d/root%s" % (member.pid, path), device)
    return sizes


def _measure_mount(path: bytes, device: int) -> int:
    """Return 0 if another mount covers `path`."""
    with suppress(OSError):
        if os.stat(path).st_dev == device:
            status = os.statvfs(path)
            used_size = (status.f_blocks - status.f_bfree) * status.f_frsize
            return used_size + (status.f_files - status.f_ffree) * _INODE_SIZE
    return 0


def _measure_pages(member: ProcessEntry, devices: Collection[int], memfds: Collection[FileId]) -> int:
    """Return the process's share of its pages, without its mappings of `devices` and `memfds`."""
    sizes = {
        name: int(size) * 1024 for name, size in _ROLLUP_FIELD.findall(_read_proc_file(member.pid, "smaps_rollup"))
    }
    if b"Pss_Anon" not in sizes:  # another system, a protected process, or one that has just exited
        try:
            return psutil.Process(member.pid).memory_info().rss
        except psutil.Error:
            return 0
    counted_size = 0
    if sizes.get(b"Pss_Shmem") and (devices or memfds):
        for major, minor, inode, size in _MAPPING.findall(_read_proc_file(member.pid, "smaps")):
            device = os.makedev(int(major, 16), int(minor, 16))
            if device in devices or (device, int(inode)) in memfds:
                counted_size += int(size) * 1024
    return sum(sizes.values()) - min(counted_size, sizes.get(b"Pss_Shmem", 0))


def _read_proc_file(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
