"""`boardmate tool`."""

from typing import Annotated

import typer

lazy from runtime.agent import tool_client

CONTEXT_SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}
"""The command's `context_settings`: everything after the name belongs to the tool."""


def tool(
    name: Annotated[str, typer.Argument(help="Leave it out to list the tools.")] = "",
    arguments: Annotated[
        list[str] | None, typer.Argument(help="--key value or key=value pairs, a JSON object, or - for JSON on stdin.")
    ] = None,
) -> None:
    """Call one of a run's tools. For agents that the fleet started."""
    raise typer.Exit(tool_client.run_command([name, *(arguments or ())] if name else []))
