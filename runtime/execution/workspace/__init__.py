"""Owns the directories that agents work in: plain ones, and git clones that share one cache per repository.

It may import `runtime.execution.git`, `.layers`, `.publish` and `.process`, and `runtime.domain`.
"""

from runtime.execution.workspace.workspaces import Workspaces, WorkspaceSummary

__all__ = ["WorkspaceSummary", "Workspaces"]
