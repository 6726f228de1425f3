"""Masks secrets in every string of a nested value."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from runtime.domain.text.formatting import mask_secrets


def mask_strings(value: Any, secrets: Collection[str]) -> Any:
    """Return `value` with `secrets` masked in each string inside its Structs, dictionary values, lists and tuples."""
    match value:
        case str():
            return mask_secrets(value, secrets)
        case Struct():
            return replace(value, **mask_strings(asdict(value), secrets))
        case dict():
            return {name: mask_strings(member, secrets) for name, member in value.items()}
        case list() | tuple():
            return type(value)(mask_strings(member, secrets) for member in value)
    return value
