"""Generates payloads from a vendor's OpenAPI file, to test that an adapter decodes all that the vendor may send."""

from datetime import datetime, timedelta, timezone
from random import Random

_STRINGS = ("10001", "ENG-7", "two words", "Größe 日本語")
_UNTYPED_VALUES = ("text", 7, 1.5, True, None, [], [1, "two"], {}, {"id": "1", "name": "Done"})


class PayloadGenerator:
    def __init__(
        self,
        schema,
        seed,
        *,
        presence=0.5,
        null_rate=0.3,
        whole_depth=0,
        required=None,
        is_nullable=None,
        format_timestamp=datetime.isoformat,
    ):
        """
        `schema` is an `openapi.Schema`. The same `seed` gives the same payloads.
        `presence` is the probability that an optional property is present. At 1, no array is empty either.
        `null_rate` is the probability that a nullable value is null.
        `whole_depth` is the number of outer levels of objects in which every property is present and not null.
        `required` maps a component's name to properties that are never absent or null. `a.b` is a nested property.
        `is_nullable(node)` tells whether an optional property may be null although the file does not say so.
        `format_timestamp` writes a `datetime` as the vendor does.
        """
        self._schema, self._random = schema, Random(seed)
        self._presence, self._null_rate = presence, null_rate
        self._required, self._format_timestamp = required or {}, format_timestamp
        self._whole_depth, self._is_nullable = whole_depth, is_nullable
        self._depth = 0

    def generate_response(self, operation):
        """Return the first success status of `operation`, and a JSON body for it or None."""
        status = min(status for status in operation["responses"] if status.startswith("2"))
        response = self._schema.resolve_reference(operation["responses"][status])
        body = response.get("schema") or response.get("content", {}).get("application/json", {}).get("schema")
        return int(status), self.generate_value(body) if body else None

    def generate_value(self, node, ancestors=(), required=(), allow_null=True):
        """Return a value that is valid for `node`. `ancestors` are the names of the enclosing components.

        `required` names the properties of the value, or of its elements, that are never absent or null.
        """
        types = node.get("type", [])
        types = [types] if isinstance(types, str) else types
        is_nullable = node.get("nullable") or node.get("x-nullable") or "null" in types
        if types == ["null"] or (allow_null and is_nullable and self._choose_null()):
            return None
        if "$ref" in node:
            name, target = node["$ref"].rpartition("/")[2], self._schema.resolve_reference(node)
            return self.generate_value(
                target, (*ancestors, name), (*required, *self._required.get(name, ())), allow_null
            )
        if "const" in node:
            return node["const"]
        if "enum" in node:
            return self._random.choice([value for value in node["enum"] if allow_null or value is not None])
        if alternatives := node.get("oneOf") or node.get("anyOf"):
            alternatives = [part for part in alternatives if allow_null or part.get("type") != "null"]
            return self.generate_value(self._random.choice(alternatives), ancestors, required, allow_null)
        if "allOf" in node:
            parts = [
                self.generate_value(part, ancestors, required, len(node["allOf"]) == 1 and allow_null)
                for part in node["allOf"]
            ]
            return parts[0] if len(parts) == 1 else {name: value for part in parts for name, value in part.items()}
        value_types = [name for name in types if name != "null"] or ["object" if "properties" in node else "any"]
        return self._generate_typed_value(self._random.choice(value_types), node, ancestors, required)

    def _generate_typed_value(self, value_type, node, ancestors, required):
        match value_type:
            case "object":
                return self._generate_object(node, ancestors, required)
            case "array":
                length = self._random.randint(1, 2) if self._include_optional(ancestors) else 0
                length = min(max(length, node.get("minItems", 0)), node.get("maxItems", float("inf")))
                values = [self.generate_value(node.get("items", {}), ancestors, required) for _ in range(length)]
                return [v for i, v in enumerate(values) if not (node.get("uniqueItems") and v in values[:i])]
            case "string" if node.get("format") == "date-time":
                time_zone = timezone(timedelta(minutes=self._random.choice((-480, 0, 330))))
                return self._format_timestamp(datetime.fromtimestamp(self._random.uniform(1e9, 2e9), time_zone))
            case "string" if node.get("format") == "date":
                return "2026-02-28"
            case "string":
                text = self._random.choice(_STRINGS).ljust(node.get("minLength", 0), "0")
                return text[: node.get("maxLength")]
            case "integer" | "number":
                minimum = int(node.get("minimum", 0))
                return self._random.randint(minimum, int(node.get("maximum", minimum + 100_000)))
            case "boolean":
                return self._random.random() < 0.5
        return self._random.choice(_UNTYPED_VALUES)

    def _generate_object(self, node, ancestors, required):
        self._depth += 1
        value = {}
        for name, child in node.get("properties", {}).items():
            is_optional = name not in node.get("required", ()) and name not in required
            if is_optional and not self._include_optional(ancestors):
                continue
            if is_optional and self._is_nullable and self._is_nullable(child) and self._choose_null():
                value[name] = None
            else:
                nested = [path.partition(".")[2] for path in required if path.startswith(f"{name}.")]
                value[name] = self.generate_value(child, ancestors, nested, name not in required)
        if isinstance(additional := node.get("additionalProperties"), dict) and self._include_optional(ancestors):
            value["additional"] = self.generate_value(additional, ancestors)
        self._depth -= 1
        return value

    def _choose_null(self):
        return self._depth > self._whole_depth and self._random.random() < self._null_rate

    def _include_optional(self, ancestors):
        """A component that is nested in itself gets only its required parts, which ends the recursion."""
        is_whole = self._depth <= self._whole_depth
        return len(set(ancestors)) == len(ancestors) and (is_whole or self._random.random() < self._presence)
