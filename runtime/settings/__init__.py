"""Reads the fleet file: parsing, secret references, validation and the JSON Schema.

It may import `runtime.plugins`, `runtime.domain` and `runtime.kernel`.
"""
