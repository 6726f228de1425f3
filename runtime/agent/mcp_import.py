"""Imports the MCP SDK without the parts that a fleet does not use."""

import sys
from functools import cache
from importlib import import_module

_REEXPORTING_PACKAGES = frozenset(("mcp", "mcp.server"))


@cache
def import_mcp_server() -> None:
    """Import `mcp.server`, with the re-exports of it and of `mcp` as lazy imports, which load on first use.

    They would load the client, the high-level server, OAuth and a second HTTP library: over half of the SDK's modules.
    """
    mode, previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: importer in _REEXPORTING_PACKAGES)
    sys.set_lazy_imports("all")
    try:
        import_module("mcp.server")
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(previous_filter)
