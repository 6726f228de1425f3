"""Runs git, and owns the fleet's cache and remote of each repository.

It may import `runtime.execution.process` and `runtime.domain`, and no workspace code.
"""
