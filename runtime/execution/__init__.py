"""Owns what runs an agent: processes, the sandbox, resource limits, logins, the gateway, workspaces and publishing.

It may import `runtime.settings`, `runtime.telemetry`, `runtime.plugins`, `runtime.domain` and `runtime.kernel`.
"""
