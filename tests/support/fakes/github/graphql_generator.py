"""Generates replies to GraphQL documents from the introspection result that GitHub publishes."""

import os
from functools import cache

from graphql import InlineFragmentNode, parse

from tests.support import components
from tests.support.fakes.openapi import read_document

_VARIABLE = "BOARDMATE_TEST_GITHUB_GRAPHQL_SPEC"
_SCALARS = {"Boolean": False, "Int": 1, "DateTime": "2027-01-02T13:00:00Z"}


@cache
def _load_types():
    document = read_document(os.environ.get(_VARIABLE) or components.report_missing(_VARIABLE))
    return {each["name"]: each for each in document["__schema"]["types"]}


def generate_data(document, null_index, required=()):
    """Return the `data` for `document`, and the paths of its nullable values. A path ends in `[]` for an element.

    The value at `null_index` among those paths is null. A path in `required` never is.
    """
    types, nullable_paths = _load_types(), []

    def generate_value(reference, selections, path):
        if reference["kind"] == "NON_NULL":
            reference = reference["ofType"]
        elif path not in required:
            nullable_paths.append(path)
            if len(nullable_paths) - 1 == null_index:
                return None
        if reference["kind"] == "LIST":
            return [generate_value(reference["ofType"], selections, f"{path}[]")]
        if reference["kind"] == "ENUM":
            return types[reference["name"]]["enumValues"][0]["name"]
        return (
            generate_object(reference["name"], selections, path) if selections else _SCALARS.get(reference["name"], "1")
        )

    def generate_object(type_name, selections, path):
        fields, value = {field["name"]: field for field in types[type_name]["fields"]}, {}
        for node in selections.selections:
            if isinstance(node, InlineFragmentNode):
                value |= generate_object(node.type_condition.name.value, node.selection_set, path)
                continue
            field, key = fields[node.name.value], (node.alias or node.name).value
            assert {each.name.value for each in node.arguments or ()} <= {each["name"] for each in field["args"]}
            value[key] = generate_value(field["type"], node.selection_set, f"{path}.{key}".lstrip("."))
        return value

    (operation,) = parse(document).definitions
    return generate_object(operation.operation.value.title(), operation.selection_set, ""), nullable_paths
