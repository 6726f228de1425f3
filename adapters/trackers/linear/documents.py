"""Validates an agent's GraphQL document by its syntax tree, and rewrites it to select the author of every text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from graphql import GraphQLError, Undefined, parse, print_ast
from graphql import value_from_ast_untyped as to_value
from graphql.language import (
    FieldNode,
    FragmentDefinitionNode,
    FragmentSpreadNode,
    InlineFragmentNode,
    NameNode,
    OperationDefinitionNode,
    SelectionNode,
    SelectionSetNode,
)

from adapters.trackers.linear.allowlist import AUTHORED_FIELDS, EDITABLE_FIELDS, SCALAR_FIELDS, get_object_fields
from adapters.trackers.linear.payloads import USER
from runtime.api import BoardmateError

MAX_TOKENS = 4000
MAX_FIELDS = 500
"""Counted after fragments are expanded."""
MAX_DEPTH = 20

ALIAS_PREFIX = "boardmate_"
TEXT_PREFIX = f"{ALIAS_PREFIX}text_"
"""The alias prefix of authored text. The key that the agent requested follows it."""
ID, MEMBER, OUTSIDER = (f"{ALIAS_PREFIX}{name}" for name in ("id", "member", "outsider"))
REQUESTER, EXTERNAL_REQUESTER = f"{ALIAS_PREFIX}requester", f"{ALIAS_PREFIX}external_requester"
_ISSUE_FIELDS = f"{ID}: id {REQUESTER}: asksRequester {USER} {EXTERNAL_REQUESTER}: asksExternalUserRequester {{ name }}"


@dataclass(frozen=True)
class MutationTarget:
    issues: tuple[str, ...]
    labels: tuple[str, ...]


def rewrite_document(source: str, variables: Mapping[str, Any], mutations: bool) -> tuple[str, MutationTarget | None]:
    """Return the document to send, printed from the validated tree of `source`, and the target if it is a mutation."""
    try:
        definitions = parse(source, no_location=True, max_tokens=MAX_TOKENS).definitions
    except GraphQLError as error:
        raise BoardmateError(f"The document is not valid GraphQL: {error.message}") from None
    except RecursionError:
        raise BoardmateError("The document is nested too deeply.") from None
    fragments = {each.name.value: each for each in definitions if isinstance(each, FragmentDefinitionNode)}
    operations = [each for each in definitions if isinstance(each, OperationDefinitionNode)]
    if len(operations) != 1 or len(definitions) != 1 + len(fragments):
        raise BoardmateError("The document must hold one operation, and otherwise only fragments with distinct names.")
    (operation,) = operations
    kind = operation.operation.value
    if kind != "query" and not (kind == "mutation" and mutations):
        raise BoardmateError(f"The fleet file allows no {kind} through this tool; use the other linear tools.")
    operation = replace(operation, selection_set=_Rewriter(fragments).rewrite(operation.selection_set, kind, 0))
    return print_ast(operation), _parse_mutation(operation, variables) if kind == "mutation" else None


class _Rewriter:
    def __init__(self, fragments: Mapping[str, FragmentDefinitionNode]) -> None:
        self._fragments = fragments
        self._field_count = 0

    def rewrite(self, node: SelectionSetNode, type_name: str | None, depth: int) -> SelectionSetNode:
        """`type_name` is None inside introspection, which contains no authored text."""
        self._field_count += len(node.selections)
        if self._field_count > MAX_FIELDS or depth > MAX_DEPTH:
            raise BoardmateError(f"The document may have {MAX_FIELDS} fields in {MAX_DEPTH} levels, with fragments.")
        selections = (new for old in node.selections for new in self._rewrite_selection(old, type_name, depth))
        return SelectionSetNode(selections=tuple(selections))

    def _rewrite_selection(self, node: SelectionNode, type_name: str | None, depth: int) -> Iterator[SelectionNode]:
        if isinstance(node, FragmentSpreadNode):
            if (fragment := self._fragments.get(node.name.value)) is None:
                raise BoardmateError(f"The fragment {node.name.value} is not defined.")
            node = InlineFragmentNode(
                type_condition=fragment.type_condition, directives=node.directives, selection_set=fragment.selection_set
            )
        if isinstance(node, InlineFragmentNode):
            # No allowed type is a union or an interface, so a fragment has the type of its parent.
            yield replace(node, selection_set=self.rewrite(node.selection_set, type_name, depth + 1))
        elif isinstance(node, FieldNode):
            yield from self._rewrite_field(node, type_name, depth)

    def _rewrite_field(self, node: FieldNode, type_name: str | None, depth: int) -> Iterator[SelectionNode]:
        name, key = node.name.value, (node.alias or node.name).value
        if key.startswith(ALIAS_PREFIX):
            raise BoardmateError(f"An alias may not start with {ALIAS_PREFIX}.")
        is_introspection = type_name is None or (type_name == "query" and name in ("__schema", "__type"))
        field_type = None if is_introspection else get_object_fields(type_name or "").get(name)
        if node.selection_set and (is_introspection or field_type):
            yield replace(node, selection_set=self.rewrite(node.selection_set, field_type, depth + 1))
        elif authors := AUTHORED_FIELDS.get((type_name or "", name)):
            yield replace(node, alias=NameNode(value=TEXT_PREFIX + key))
            extra = _ISSUE_FIELDS if type_name == "Issue" else ""  # a comment's author can give it an issue's id
            author_query = parse(f"{{ {extra} {MEMBER}: {authors[0]} {USER} {OUTSIDER}: {authors[1]} {{ name }} }}")
            yield from cast(OperationDefinitionNode, author_query.definitions[0]).selection_set.selections
        elif not node.selection_set and (is_introspection or name in SCALAR_FIELDS):
            yield node
        else:
            allowed = ", ".join(get_object_fields(type_name or "")) or "none"
            raise BoardmateError(f"The field {name} is not offered here. These take a selection: {allowed}.")


def _parse_mutation(operation: OperationDefinitionNode, variables: Mapping[str, Any]) -> MutationTarget:
    field, *others = operation.selection_set.selections
    if others or not isinstance(field, FieldNode) or not field.selection_set:
        raise BoardmateError("A mutation must be one field, outside any fragment.")
    declared = operation.variable_definitions or ()
    values = {each.variable.name.value: to_value(each.default_value) for each in declared if each.default_value}
    arguments = {each.name.value: to_value(each.value, values | dict(variables)) for each in field.arguments or ()}
    fields = arguments.get("input", {})
    if not isinstance(fields, dict):
        raise BoardmateError("The input must be an object.")
    if forbidden := sorted(fields.keys() - EDITABLE_FIELDS):
        raise BoardmateError(f"An agent may not set {', '.join(forbidden)}; only {', '.join(sorted(EDITABLE_FIELDS))}.")
    if not isinstance(arguments.get("id"), str):
        raise BoardmateError("The mutation needs the id of an issue.")
    labels = _flatten_ids(arguments.get("labelId"), fields.get("addedLabelIds"), fields.get("removedLabelIds"))
    return MutationTarget(_flatten_ids(arguments["id"], fields.get("parentId")), labels)


def _flatten_ids(*values: Any) -> tuple[str, ...]:
    """GraphQL accepts a single value where a list is expected."""
    flat = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return tuple(str(each) for each in flat if each is not None and each is not Undefined)
