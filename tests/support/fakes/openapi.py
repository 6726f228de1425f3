"""Checks requests and replies against a vendor's OpenAPI 2, 3.0 or 3.1 file, compiling only what is used."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from jsonschema import Draft4Validator, Draft202012Validator
from jsonschema.exceptions import best_match

from tests.support import components

_SUBSCHEMA_KEYS = ("items", "additionalProperties", "not", "if", "then", "else")
_SUBSCHEMA_LIST_KEYS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_MINIMAL_VALUES = {"string": "", "integer": 0, "number": 0, "boolean": False, "null": None}


def find_spec_file(name):
    """Return the path of the file `name` in the directory $BOARDMATE_TEST_SPECS."""
    directory = os.environ.get("BOARDMATE_TEST_SPECS")
    if not directory or not Path(directory, name).is_file():
        components.report_missing(f"{name} (set BOARDMATE_TEST_SPECS)")
    return Path(directory, name)


def read_document(path):
    return msgspec.json.decode(Path(path).read_bytes())


class Route(NamedTuple):
    template: str
    arguments: dict[str, str]
    operation: dict
    parameters: list[dict]


class Schema:
    def __init__(self, document, base=None):
        """`base` is the prefix of every path. It defaults to the one in `document`."""
        self.document = document
        server = (document.get("servers") or [{}])[0].get("url", "")
        self.base = (document.get("basePath", urlsplit(server).path) if base is None else base).rstrip("/")
        self._dialect = Draft202012Validator if document.get("openapi", "").startswith("3.1") else Draft4Validator
        # If two paths match, the one with the earlier literal segment wins.
        paths = sorted(document["paths"], key=lambda path: ["{" in segment for segment in path.split("/")])
        self._paths = [(path, path.split("/")) for path in paths]
        self._compiled = {}

    def find_route(self, request):
        """Return the `Route` that serves `request`, or None."""
        if not request.path.startswith(self.base + "/"):
            return None
        request_segments, method = request.path.removeprefix(self.base).split("/"), request.method.lower()
        for template, segments in self._paths:
            if len(segments) == len(request_segments) and method in (item := self.document["paths"][template]):
                pairs = list(zip(segments, request_segments, strict=True))
                if all(text if "{" in segment else segment == text for segment, text in pairs):
                    arguments = {segment.strip("{}"): unquote(text) for segment, text in pairs if "{" in segment}
                    parameters = [*item.get("parameters", ()), *item[method].get("parameters", ())]
                    return Route(template, arguments, item[method], list(map(self.resolve_reference, parameters)))
        return None

    def check_request(self, request):
        """Return the schema violations of `request`. The fake itself checks headers and credentials."""
        route = self.find_route(request)
        if route is None:
            return [f"{request.method} {request.path} is not in the schema"]
        fields = {
            location: {parameter["name"]: parameter for parameter in route.parameters if parameter["in"] == location}
            for location in ("path", "query", "formData", "body")
        }
        errors = self._check_fields(fields["path"], route.arguments) + self._check_fields(
            fields["query"], request.query
        )
        if fields["formData"]:
            errors += self._check_fields(fields["formData"], request.data or {})
        else:
            errors += self._check_body(request, route, *fields["body"].values())
        return [f"{request.method} {request.path}: {error}" for error in errors]

    def check_response(self, request, response):
        """Return the schema violations of `response`. Unlisted error statuses pass: vendors document them in prose."""
        if (route := self.find_route(request)) is None:
            return []
        replies, status = route.operation["responses"], response.status
        reply = replies.get(str(status)) or replies.get(f"{status // 100}XX") or replies.get("default")
        if reply is None:
            errors = ["the status is not in the schema"] if status < 400 and status != 304 else []
        else:
            reply = self.resolve_reference(reply)
            schema = reply.get("schema") or reply.get("content", {}).get("application/json", {}).get("schema")
            is_not_json = isinstance(response.data, bytes) or (response.data is None and status in (204, 304))
            errors = self.check_value(schema, response.data) if schema and not is_not_json else []
        return [f"{status} to {request.method} {request.path}: {error}" for error in errors]

    def check_value(self, schema, value):
        """Return the violations of `value`. `schema` is a part of the document, or a `{"$ref": ...}` to one."""
        error = best_match(self._dialect(self._compile_schema(schema)).iter_errors(value))
        return [] if error is None else [f"{error.json_path}: {error.message[:300]}"]

    def build_minimal_value(self, schema):
        """Return the smallest valid value of `schema`, as a default for the fields that a fake does not model."""
        schema = self.resolve_reference(schema)
        kind = schema.get("type", "object")
        if schema.get("nullable") or (isinstance(kind, list) and "null" in kind):
            return None
        if "const" in schema or "enum" in schema:
            return schema["const"] if "const" in schema else schema["enum"][0]
        if choices := schema.get("oneOf") or schema.get("anyOf"):
            return self.build_minimal_value(choices[0])
        if "allOf" in schema:
            return {key: value for part in schema["allOf"] for key, value in self.build_minimal_value(part).items()}
        if kind == "object":
            return {
                key: self.build_minimal_value(schema.get("properties", {}).get(key, {}))
                for key in schema.get("required", ())
            }
        return [] if kind == "array" else _MINIMAL_VALUES[kind if isinstance(kind, str) else kind[0]]

    def _check_fields(self, parameters, values):
        errors = [
            f"{name} is missing"
            for name, parameter in parameters.items()
            if parameter.get("required") and name not in values
        ]
        for name, value in values.items():
            if name not in parameters:
                errors.append(f"{name} is not a parameter")
                continue
            parameter = parameters[name]
            schema = parameter.get("schema") or {
                key: parameter[key] for key in ("type", "enum", "items") if key in parameter
            }
            errors += [f"{name}: {error}" for error in self._check_text(schema, value)]
        return errors

    def _check_text(self, schema, value):
        """A parameter is sent as text, so it passes if any interpretation of that text is valid."""
        errors = self.check_value(schema, value)
        if not isinstance(value, str):
            candidates = [json.dumps(value)]
        elif re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?|true|false", value):
            candidates = [json.loads(value), [json.loads(value)], [value]]
        else:
            candidates = [value.split(","), [int(part) if part.isdecimal() else part for part in value.split(",")]]
        return errors if errors and all(self.check_value(schema, candidate) for candidate in candidates) else []

    def _check_body(self, request, route, parameter=None):
        body = parameter or self.resolve_reference(route.operation.get("requestBody", {}))
        if not request.body:
            return ["the body is missing"] if body.get("required") else []
        content = {"application/json": body} if parameter else body.get("content", {})
        if request.media_type not in content:
            return [f"it takes no body of the type {request.media_type!r}"]
        return self.check_value(content[request.media_type].get("schema", {}), request.data)

    def resolve_reference(self, node):
        """Return the part of the document that `node` refers to, or `node` if it is not a reference."""
        while "$ref" in node:
            steps, node = node["$ref"].split("/")[1:], self.document
            for step in steps:
                node = node[step.replace("~1", "/").replace("~0", "~")]
        return node

    def _compile_schema(self, schema):
        """Convert `schema` to plain JSON Schema: inline its references, and replace `nullable` with `anyOf`."""
        if not isinstance(schema, dict):
            return schema
        reference = schema.get("$ref")
        if schema.get("nullable") or schema.get("x-nullable"):
            inner = self._compile_schema({key: value for key, value in schema.items() if not key.endswith("nullable")})
            return {"anyOf": [{"type": "null"}, inner]}
        if reference and len(schema) > 1 and self._dialect is Draft202012Validator:
            siblings = {key: value for key, value in schema.items() if key != "$ref"}
            return {"allOf": [self._compile_schema({"$ref": reference}), self._compile_schema(siblings)]}
        if reference:
            if reference not in self._compiled:
                self._compiled[reference] = {}  # filled in place, so that a schema can contain itself
                self._compiled[reference].update(self._compile_schema(self.resolve_reference(schema)))
            return self._compiled[reference]
        compiled = dict(schema)
        for key, value in schema.items():
            if key in ("properties", "patternProperties"):
                compiled[key] = {name: self._compile_schema(part) for name, part in value.items()}
            elif key in _SUBSCHEMA_LIST_KEYS and isinstance(value, list):
                compiled[key] = list(map(self._compile_schema, value))
            elif key in _SUBSCHEMA_KEYS:
                compiled[key] = self._compile_schema(value)
        return compiled
