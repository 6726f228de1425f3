"""The logic of `init` (`fleet_template`), `doctor` (`doctor` and the `*_checks` modules) and `workspaces`
(`inventory`).

It may import `runtime.testing` and the layers below that.
"""
