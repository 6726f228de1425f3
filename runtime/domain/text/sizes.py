"""Parses and formats byte sizes, such as `8GB`."""

import re
from decimal import Decimal

from runtime.domain.model.settings import Size

_UNITS = {"TB": 2**40, "GB": 2**30, "MB": 2**20, "KB": 2**10}
_PREFIXES = {"tera": "TB", "giga": "GB", "mega": "MB", "kilo": "KB"}
_SPELLINGS = {"b": 1, "byte": 1, "bytes": 1} | {
    spelling: _UNITS[unit]
    for prefix, unit in _PREFIXES.items()
    for spelling in (*(prefix[0] + suffix for suffix in ("", "b", "i", "ib")), f"{prefix}byte", f"{prefix}bytes")
}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})\s*([a-z]+)")
MIN_SIZE, MAX_SIZE = 2**20, 1024 * 2**40


def parse_size(text: str) -> Size:
    """Read `512MB`, `8 GiB`, `1.5g` or `8Gi`. Every unit is a power of 1024.

    The message of the `ValueError` continues a sentence that starts with the name of a key.
    """
    text = text.strip().lower()
    if re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise ValueError(f'needs a unit; write "{text}MB" or "{text}GB"')
    if not (match := _SIZE.fullmatch(text)) or match[2] not in _SPELLINGS:
        raise ValueError('must be a size with a unit, such as "512MB", "8GB" or "1.5TB"')
    byte_count = int(Decimal(match[1]) * _SPELLINGS[match[2]])
    if not MIN_SIZE <= byte_count <= MAX_SIZE:
        raise ValueError(f'must be between "{format_size(MIN_SIZE)}" and "{format_size(MAX_SIZE)}"')
    return Size(byte_count)


def format_size(byte_count: int) -> str:
    """Return `byte_count` in the largest unit that fits, with up to two decimals."""
    for unit, size in _UNITS.items():
        if byte_count >= size:
            return f"{round(byte_count / size, 2):g}{unit}"
    return f"{byte_count}B"
