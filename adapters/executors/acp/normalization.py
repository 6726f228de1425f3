"""Adjusts an agent's messages where the SDK's validation would fail a working agent or discard its cost.

Required fields that Boardmate does not depend on get defaults, and unknown enum values are mapped or removed.
"""

from typing import Any, get_args

from acp.schema import PermissionOptionKind, StopReason


def normalize_notification(params: object) -> dict[str, Any]:
    """Return the `params` of `session/update` in a form that the SDK accepts."""
    fields = _add_defaults(params, sessionId="", update={})
    return {"sessionId": fields["sessionId"], "update": _normalize_update(fields["update"])}


def normalize_permission_request(params: object) -> dict[str, Any]:
    fields = _add_defaults(params, sessionId="")
    fields["toolCall"] = _add_defaults(fields.get("toolCall"), toolCallId="")
    options = _add_item_defaults(fields.get("options"), name="", kind="")
    return fields | {"options": [option for option in options if option["kind"] in get_args(PermissionOptionKind)]}


def normalize_prompt_result(result: dict[str, Any]) -> dict[str, Any]:
    stop_reason = result.get("stopReason") or ""
    is_unknown = isinstance(stop_reason, str) and stop_reason not in get_args(StopReason)
    return result | {"stopReason": "end_turn"} if is_unknown else result


def normalize_session_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the modes and options in the `result` of a request that opens a session."""
    modes = _add_defaults(result.get("modes"), currentModeId="")
    modes["availableModes"] = _add_item_defaults(modes.get("availableModes"), name="")
    options = _add_item_defaults(result.get("configOptions"), name="", type="select", currentValue="")
    for option in options:
        option["options"] = _flatten_choices(option.get("options"))
    return {"modes": modes, "configOptions": options}


def _normalize_update(update: object) -> object:
    match update:
        case {"sessionUpdate": "usage_update"}:
            usage = _add_defaults(update, used=0) | {"size": 0}
            return usage | {"cost": _add_defaults(usage["cost"], currency="USD")} if "cost" in usage else usage
        case {"sessionUpdate": "tool_call" | "tool_call_update"}:
            call = _add_defaults(update, toolCallId="", title="")
            return call | {"status": "failed"} if call.get("status") == "cancelled" else call
    return update


def _flatten_choices(choices: object) -> list[dict[str, Any]]:
    """Replace each group by its values. The SDK rejects a list that has both groups and values."""
    return [
        value
        for choice in _add_item_defaults(choices, name="")
        for value in (_add_item_defaults(choice["options"], name="") if "options" in choice else [choice])
    ]


def _add_defaults(fields: object, /, **defaults: object) -> dict[str, Any]:
    """Return a copy of the JSON object `fields`, with `defaults` for the keys that are missing or null."""
    if not isinstance(fields, dict):
        return defaults
    return defaults | {key: value for key, value in fields.items() if value is not None}


def _add_item_defaults(items: object, /, **defaults: object) -> list[dict[str, Any]]:
    return [_add_defaults(item, **defaults) for item in items] if isinstance(items, list) else []
