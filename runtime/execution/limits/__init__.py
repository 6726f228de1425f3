"""Enforces `run_memory`, `run_disk` and `run_processes` by sampling, which needs no cgroup and no privilege.

It may import `runtime.execution.process` and `runtime.domain`.
"""
