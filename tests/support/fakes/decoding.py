"""Tests that an adapter decodes every reply that its vendor's OpenAPI file allows.

1. Record what the adapter decodes while a scenario drives it against its fake or a real server:

    with record_decoding(schema) as recording:
        await call_every_verb(client)
    recording.assert_reached(fake_routes)  # operation ids or `METHOD /template`; a route that was not requested fails

   With a real server, assert on `recording.list_unreached_functions(adapter_package)` instead.

2. Generate replies for each recorded route, decode them as each recorded type, and translate them:

    REQUIRED = {"Note": ["id"]}  # a note without an id cannot be edited
    TRANSLATORS = {RawNote: RawNote.to_comment, RawUser: None, "GET /notes/{id}/events": decode_events}
    recording.check_generated_replies(TRANSLATORS, REQUIRED)

3. Make the fake send whole payloads:

    Server(fake, schema=schema, complete=PayloadCompleter(schema).complete_response)

A new request reaches step 2 by itself, and a new type fails there until it has an entry in `TRANSLATORS`.
"""

import ast
import re
import sys
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from traceback import walk_stack
from typing import get_args, get_origin
from unittest.mock import patch

import msgspec

from runtime.tracker.http.client import Http
from runtime.tracker.http.reply import Reply
from tests.support.fakes.generator import PayloadGenerator
from tests.support.fakes.server import Request

_DECODING_CALL = re.compile(r"(^|\.)(decode_\w+|list_rows|collect_pages|http\.get|http\.send)$|(reply|\))\.json$")
_ZERO_VALUES = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": []}
_FORMATTED_STRINGS = {"date-time": "2020-01-01T00:00:00Z", "date": "2020-01-01", "uri": "https://example.org"}


def list_profiles(seed_count, max_depth):
    """Yield a name, a seed and `PayloadGenerator` options. A null object hides its properties, hence the depths."""
    yield "all present", 0, {"presence": 1, "null_rate": 0}
    for depth in range(max_depth + 1):
        yield f"all absent at depth {depth}", depth, {"presence": 0, "null_rate": 0, "whole_depth": depth}
        yield f"all null at depth {depth}", depth, {"presence": 1, "null_rate": 1, "whole_depth": depth}
    for seed in range(seed_count):
        yield f"mixed, seed {seed}", seed, {"presence": 0.7}


def get_body_schema(schema, operation, status):
    """Return the schema of the JSON body that `operation` sends with `status`, or None."""
    responses = operation["responses"]
    response = schema.resolve_reference(responses.get(str(status)) or responses.get(f"{status // 100}XX") or {})
    return response.get("schema") or response.get("content", {}).get("application/json", {}).get("schema")


def _list_structs(shape):
    """Return the outermost struct types in a type such as `list[Note] | None`."""
    if isinstance(origin := get_origin(shape) or shape, type) and issubclass(origin, msgspec.Struct):
        return [origin]
    return [struct for argument in get_args(shape) for struct in _list_structs(argument)]


def _translate_value(value, translators):
    if isinstance(value, msgspec.Struct):
        if translate := translators.get(type(value)):
            translate(value)
        value = msgspec.structs.astuple(value)
    if isinstance(value, list | tuple | dict):
        for child in value.values() if isinstance(value, dict) else value:
            _translate_value(child, translators)


class Recording:
    def __init__(self, schema):
        self.schema = schema
        self.operations = {}
        """Maps each requested route, as `METHOD /template`, to its operation."""
        self.shapes = defaultdict(dict)
        """Maps a route and a success status to each type that was decoded, and that type to a `Reply`."""
        self.unknown_routes = set()
        """The decoded requests that the schema does not have."""
        self.executed_lines = set()
        """The file and line of each call that led to decoding a successful reply."""

    def list_unreached_functions(self, *packages):
        """Name the functions of `packages` with a decoding call that never ran. A real server has no list of routes."""
        names = set()
        for path in (path for package in packages for path in Path(package.__file__).parent.glob("*.py")):
            for function in ast.walk(ast.parse(path.read_text())):
                if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
                    for call in (call for call in calls if _DECODING_CALL.search(ast.unparse(call.func))):
                        lines = range(call.lineno, call.end_lineno + 1)
                        if self.executed_lines.isdisjoint((str(path), line) for line in lines):
                            names.add(f"{path.stem}.{function.name}")
        return names

    def assert_reached(self, routes):
        """Fail unless each of `routes`, an operation id or `METHOD /template`, was requested."""
        reached = {*self.operations, *(operation.get("operationId") for operation in self.operations.values())}
        assert not (missing := sorted(set(routes) - reached)), f"The scenario never requested {missing}"

    def check_generated_replies(
        self,
        translators,
        required=None,
        *,
        seed_count=3,
        max_depth=2,
        exempt=(),
        is_nullable=None,
        format_timestamp=datetime.isoformat,
    ):
        """Decode and translate generated replies, and return their number. One assertion lists all failures.

        `translators` maps each struct type that a reply is decoded as to a function of one instance, or to None if the
        adapter only reads its attributes. Nested instances are translated too. A route as a key maps to a function of
        the `Reply`, for an adapter that decodes `Raw` parts later.
        `required` maps a component's name, or a route whose schema is inline, to the properties without which a reply
        is unusable. They are never absent or null. `author.id` names a property of an inline object.
        `exempt` holds the routes, or the `METHOD /path` of requests, that have no schema and are tested elsewhere.
        `is_nullable(node)` tells whether an optional property may be null, for a file that does not mark those.
        """
        failures = {(route, None): "it is not in the schema" for route in self.unknown_routes if route not in exempt}
        reply_count = 0
        for (route, status), replies in self.shapes.items():
            if route in exempt:
                continue
            if (node := get_body_schema(self.schema, self.operations[route], status)) is None:
                failures[route, None] = f"the schema has no body for the status {status}"
                continue
            for struct in (struct for shape in replies for struct in _list_structs(shape)):
                if struct not in translators:
                    failures[None, struct] = "it has no entry in `translators`"
            for profile, seed, options in list_profiles(seed_count, max_depth):
                generator = PayloadGenerator(
                    self.schema,
                    seed,
                    required=required,
                    is_nullable=is_nullable,
                    format_timestamp=format_timestamp,
                    **options,
                )
                body = msgspec.json.encode(generator.generate_value(node, required=(required or {}).get(route, ())))
                reply_count += 1
                for shape, recorded_reply in replies.items():
                    try:
                        self.translate_reply(route, replace(recorded_reply, body=body), shape, translators)
                    except Exception as error:
                        failures.setdefault((route, shape), f"{profile}: {error!r}")
        assert not failures, "\n".join(f"{route} as {shape}: {text}" for (route, shape), text in failures.items())
        assert reply_count, "The scenario decoded no reply."
        return reply_count

    @staticmethod
    def translate_reply(route, reply, shape, translators):
        _translate_value(reply.json(shape), translators)
        if route in translators:
            translators[route](reply)


@contextmanager
def record_decoding(schema):
    """Yield a `Recording` of what every `Http` client requests, and decodes through `Reply.json`, inside the block."""
    recording, routes = Recording(schema), {}
    send_once, decode = Http._send_once, Reply.json

    async def record_request(http, request, *arguments, **options):
        result = await send_once(http, request, *arguments, **options)
        path = request.url.raw_path.decode().partition("?")[0]
        route = schema.find_route(Request(request.method, path))
        routes[result[0].subject] = name = f"{request.method} {route.template if route else path}"
        if route:
            recording.operations[name] = route.operation
        return result

    def record_shape(reply, shape):
        if reply.status < 300 and (name := routes.get(reply.subject)):
            frames = walk_stack(sys._getframe())
            recording.executed_lines.update((frame.f_code.co_filename, line) for frame, line in frames)
            if name in recording.operations:
                recording.shapes[name, reply.status][shape] = reply
            else:
                recording.unknown_routes.add(name)
        return decode(reply, shape)

    with patch.object(Http, "_send_once", record_request), patch.object(Reply, "json", record_shape):
        yield recording


class PayloadCompleter:
    """Adds each property that a fake does not model: null if it is nullable, else the zero value of its type."""

    def __init__(self, schema, omit=()):
        """`omit` holds the properties whose presence has a meaning, as `name` or `Component.name`."""
        self._schema, self._omit = schema, set(omit)
        self._defaults = {}

    def complete_response(self, request, response):
        route = self._schema.find_route(request) if response.status < 300 and response.checked else None
        node = route and get_body_schema(self._schema, route.operation, response.status)
        return replace(response, data=self.complete_value(node, response.data)) if node else response

    def complete_value(self, node, value, component=""):
        """Return a completed copy of `value`, which is valid for `node`. The added values are shared between copies."""
        if not isinstance(value, dict | list):
            return value
        if "$ref" in node:
            return self.complete_value(self._schema.resolve_reference(node), value, node["$ref"].rpartition("/")[2])
        if alternatives := node.get("oneOf") or node.get("anyOf"):
            return self.complete_value(max(alternatives, key=lambda part: self._rate_match(part, value)), value)
        for part in node.get("allOf", ()):
            value = self.complete_value(part, value, component)
        if isinstance(value, list):
            return [self.complete_value(node.get("items", {}), row) for row in value]
        properties = node.get("properties", {})
        value = {name: self.complete_value(properties.get(name, {}), child) for name, child in value.items()}
        return self._get_defaults(node, component) | value if properties else value

    def _rate_match(self, node, value):
        node = self._schema.resolve_reference(node)
        if isinstance(value, list):
            return node.get("type") == "array", 0, 0
        properties = node.get("properties", {})
        is_valid = all(name in value for name in node.get("required", ())) and all(
            value[name] in child["enum"] for name, child in properties.items() if "enum" in child and name in value
        )
        return is_valid and node.get("type", "object") != "array", len(properties.keys() & value), -len(properties)

    def _get_defaults(self, node, component):
        if id(node) not in self._defaults:
            self._defaults[id(node)] = {}  # ends the recursion of a component that contains itself
            self._defaults[id(node)] = {
                name: self._build_default(child)
                for name, child in node["properties"].items()
                if not {name, f"{component}.{name}"} & self._omit
            }
        return self._defaults[id(node)]

    def _build_default(self, node):
        target = self._schema.resolve_reference(node)
        types = target.get("type", "object")
        types = [types] if isinstance(types, str) else types
        if "null" in types or any(part.get("nullable") or part.get("x-nullable") for part in (node, target)):
            return None
        if "const" in target or "enum" in target:
            return target["const"] if "const" in target else target["enum"][0]
        if alternatives := target.get("oneOf") or target.get("anyOf"):
            return self._build_default(alternatives[0])
        if types[0] == "object":
            return self.complete_value(node, {})
        return _FORMATTED_STRINGS.get(target.get("format"), _ZERO_VALUES.get(types[0]))
