"""Starts, sandboxes and terminates the processes that an agent can influence. It imports only `runtime.domain`."""
