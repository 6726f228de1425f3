"""Owns the interfaces that adapters implement: tracker, forge, executor, workspace, tools. May import `model`."""
