"""The commands that show a change in review, accept it, or send it back."""

from typing import Annotated

import typer

from runtime.cli.actions import Key, Words, read_text, send_action
from runtime.cli.options import AsJson, FleetFile, ItemName
from runtime.domain.errors import BoardmateError
lazy from runtime.cli import review_renderers
lazy from runtime.cli.client import FleetClient
lazy from runtime.cli.terminal import print_json, print_parts, render_line
lazy from runtime.control import requests
lazy from runtime.control.review_views import Diff
lazy from runtime.control.views import ItemDetail

Commit = Annotated[str, typer.Argument(help="The commit that you reviewed, as `boardmate review` shows it.")]


def review(
    item: ItemName,
    stat: Annotated[bool, typer.Option("--stat", help="List the files without their diff.")] = False,
    as_json: AsJson = False,
    *,
    fleet: FleetFile,
) -> None:
    """Show the diff, checks and mergeability of an item in review, or the protected changes of a held one."""
    client = FleetClient(fleet)
    detail = client.send_request(requests.GetItem(item), ItemDetail)
    if (subject := detail.needs.review or detail.needs.protected) is None:
        raise BoardmateError(f"{detail.item.name} is not in review, and has no protected changes to approve.")
    if not as_json:
        print_parts(*review_renderers.render_heading(detail))
    diff = client.send_request(requests.GetDiff(detail.item.key, subject.head), Diff)
    if as_json:
        protected = detail.needs.protected
        return print_json({"item": detail.item, "review": detail.review, "protected": protected, "diff": diff})
    print_parts(*review_renderers.render_file_list(diff))
    if not stat:
        review_renderers.print_patch(diff.patch)
    print_parts("", *(render_line(line, max_bytes=2000) for line in review_renderers.list_next_steps(detail)))


def accept(item: ItemName, commit: Commit, key: Key = "", *, fleet: FleetFile) -> None:
    """Accept a change in review: merge its pull request, or with no forge complete the item."""
    send_action(fleet, requests.Accept(item, commit, idempotency_key=key))


def request_changes(item: ItemName, commit: Commit, words: Words, key: Key = "", *, fleet: FleetFile) -> None:
    """Send a change in review back to its agent."""
    send_action(fleet, requests.RequestChanges(item, commit, read_text(words), idempotency_key=key))


COMMANDS = (review, accept, request_changes)
