"""Stores each login file once per executor, so that a token that one run renews reaches the others.

It may import `runtime.execution.process` and `runtime.domain`.
"""
