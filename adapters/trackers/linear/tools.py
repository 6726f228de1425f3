"""Linear's tool pack: the common tracker tools and `linear_graphql`."""

from collections.abc import Sequence
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta

from adapters.trackers.linear import LinearClient, documents
from adapters.trackers.linear.allowlist import EDITABLE_FIELDS
from adapters.trackers.linear.options import Options
from adapters.trackers.linear.payloads import Named, User, get_author
from runtime.api import (
    Arguments,
    BoardmateError,
    Call,
    Item,
    Result,
    Run,
    SettingsError,
    Tool,
    TrackerSettings,
    clean_text,
    outcome,
    tracker_pack,
)

MAX_RESULT_BYTES = 200_000
WITHHELD = "[withheld: its author is not trusted]"


class Document(Arguments, frozen=True):
    query: Annotated[str, Meta(max_length=20_000, description="One GraphQL operation, with any fragments.")]
    variables: Annotated[dict[str, Any] | None, Meta(description="The values of its variables.")] = None


def pack(name: str, settings: TrackerSettings) -> Sequence[Tool]:
    if not isinstance(settings.options, Options):
        raise SettingsError(f"trackers.{settings.name}.tools names {name}, which needs a tracker of that kind.")
    mode = settings.options.graphql
    return [*tracker_pack(name, settings), *([] if mode == "off" else [create_graphql_tool(name, mode == "mutations")])]


def create_graphql_tool(name: str, allows_mutations: bool) -> Tool:
    description = (
        "Runs a GraphQL query on Linear: issues, comments, projects, milestones, cycles, documents, teams, users, "
        "labels and states. Give every list a small `first`."
    )
    if allows_mutations:
        fields = ", ".join(sorted(EDITABLE_FIELDS))
        description += f" Also issueAddLabel, issueRemoveLabel, and issueUpdate of {fields}."
    return Tool(f"{name}_graphql", description, Document, _run_document, writes=allows_mutations)


async def _run_document(run: Run, arguments: Document) -> Result:
    client, variables = cast(LinearClient, run.board.get_client(run.agent.prefix)), arguments.variables or {}
    allows_mutations = client.connection.options.graphql == "mutations"
    document, target = documents.rewrite_document(arguments.query, variables, allows_mutations)
    if client.is_quota_low:
        raise BoardmateError("Linear's quota is nearly exhausted, and the rest is reserved; try again later.")
    if target:
        item = await _authorize_mutation(run, client, target)
        call = Call(msgspec.json.encode((document, variables)).decode())
        receipt = run.board.queue(run.agent.prefix, item.id, call, guard=run.guard())
        pending_result = await outcome(run, receipt)
        if receipt.outcome is None:
            return pending_result
        raw = msgspec.Raw(receipt.outcome.answer)
    else:
        raw = await client.send(document, variables, msgspec.Raw)
    if len(raw) > MAX_RESULT_BYTES:
        raise BoardmateError(f"The result has more than {MAX_RESULT_BYTES:,} bytes; ask for less.")
    return {"data": await _redact_untrusted(run, msgspec.json.decode(raw))}


async def _authorize_mutation(run: Run, client: LinearClient, target: documents.MutationTarget) -> Item:
    """Return the item that the mutation changes. Raise `BoardmateError` if it touches a protected label or item."""
    if target.labels:
        index = await client.get_label_index(refresh=True)
        for label in target.labels:
            if not index.is_assignable(label):
                raise BoardmateError(f"The label {label} is not one of the team's, or is reserved by the fleet.")
    labels = client.connection.labels
    items = [await client.require_item(await client.fetch_issue(reference)) for reference in target.issues]
    for item in items:
        is_own_item = run.item is not None and run.item.id == item.id
        for name in (labels.hold, labels.tracking, *(() if is_own_item else (labels.claimed,))):
            if item.has(name):
                raise BoardmateError(f"{item.identifier} carries `{name}`, so it may not be changed.")
    return items[0]


async def _redact_untrusted(run: Run, value: Any) -> Any:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, list):
        return [await _redact_untrusted(run, element) for element in value]
    if not isinstance(value, dict):
        return value
    redacted = {}
    for alias, field in value.items():
        key = alias.removeprefix(documents.TEXT_PREFIX)
        if key != alias and field and not await _is_author_trusted(run, value):
            redacted[key] = WITHHELD
        elif not key.startswith(documents.ALIAS_PREFIX):
            redacted[key] = await _redact_untrusted(run, field)
    return redacted


async def _is_author_trusted(run: Run, entity: dict[str, Any]) -> bool:
    if run.item is not None and entity.get(documents.ID) == run.item.id:
        return True  # its description is in the prompt already
    member = msgspec.convert(entity.get(documents.REQUESTER) or entity.get(documents.MEMBER), User | None)
    outsider = msgspec.convert(entity.get(documents.EXTERNAL_REQUESTER) or entity.get(documents.OUTSIDER), Named | None)
    author = get_author(member, outsider, None)
    return await run.board.trusts(author.name, author.can_write)
