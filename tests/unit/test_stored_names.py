"""Pins the field names, tags and literal values of everything that is stored, so that a rename cannot change them.

`stored_names.txt` has one path per line. Changing or removing a line needs a migration; adding one does not.
"""

from pathlib import Path

from msgspec import inspect

from runtime.domain.model.records import Record
from runtime.state.store.rows import TABLE_NAMES

PINNED_NAMES = Path(__file__).with_name("stored_names.txt")


def list_encoded_paths(info, path):
    match info:
        case inspect.StructType():
            path = f"{path}<{info.tag}>" if info.tag else path
            yield path
            for field in info.fields:
                yield f"{path}.{field.encode_name}"
                yield from list_encoded_paths(field.type, f"{path}.{field.encode_name}")
        case inspect.UnionType():
            for member in info.types:
                yield from list_encoded_paths(member, path)
        case inspect.TupleType():
            for index, member in enumerate(info.item_types):
                yield from list_encoded_paths(member, f"{path}.{index}")
        case inspect.CollectionType():
            yield from list_encoded_paths(info.item_type, path)
        case inspect.DictType():
            yield from list_encoded_paths(info.value_type, path)
        case inspect.LiteralType():
            yield from (f"{path}={value}" for value in info.values)
        case inspect.EnumType():
            yield from (f"{path}={member.value}" for member in info.cls)


def list_stored_names():
    roots = {"record": Record} | {table: row_type for row_type, table in TABLE_NAMES.items()}
    return {
        path.replace(f"{name}.record.", "record.")
        for name, row_type in roots.items()
        for path in list_encoded_paths(inspect.type_info(row_type), name)
    }


def test_stored_names_equal_the_pinned_names():
    assert list_stored_names() == set(PINNED_NAMES.read_text().splitlines())
