"""Owns the built-in trackers and executors. They may import `runtime`, `adapters.chat` and `adapters.forge`."""
