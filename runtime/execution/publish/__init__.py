"""Owns the publish gate, which every push passes.

It may import `runtime.execution.git`, `.logins` and `.process`, and never opens a workspace.
"""
