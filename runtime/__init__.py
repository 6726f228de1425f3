"""Owns all that actors and adapters build on, in layers. This module imports nothing, so the CLI starts quickly."""
