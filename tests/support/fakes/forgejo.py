"""Completes the payloads of the small Forgejo fakes from the Swagger file of a real Gitea."""

from types import SimpleNamespace

_ZERO_VALUES = {"string": "", "integer": 0, "number": 0, "boolean": False}


def complete_payload(schema, request, payload):
    """Return `payload` with every property of the reply to `request`. Those that it lacks get Go's zero value.

    The payload of a route that only Forgejo has is returned unchanged.
    """
    path = schema.base + request.url.raw_path.decode().partition("?")[0]
    if (route := schema.find_route(SimpleNamespace(method=request.method, path=path))) is None:
        return payload
    responses = route.operation["responses"]
    response = schema.resolve_reference(responses[min(responses)])
    return _complete_value(schema, response.get("schema", {}), payload)


def _complete_value(schema, node, value):
    node = schema.resolve_reference(node)
    if isinstance(value, list):
        return [_complete_value(schema, node.get("items", {}), element) for element in value]
    if not isinstance(value, dict):
        return value
    return value | {
        name: _complete_value(schema, child, value[name]) if name in value else _get_zero_value(schema, child)
        for name, child in node.get("properties", {}).items()
    }


def _get_zero_value(schema, node):
    node = schema.resolve_reference(node)
    return None if node.get("format") == "date-time" else _ZERO_VALUES.get(node.get("type"))
