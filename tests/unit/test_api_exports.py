"""`runtime.api` exports every project type in the public signatures and fields of what it exports."""

import ast
import inspect
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import TypeAliasType, get_args, get_origin, get_type_hints, is_typeddict

from runtime import api
from runtime.state.store.store import Store

ROOT = Path(__file__).parents[2]
PUBLIC_MEMBERS = {
    api.Board: "name labels clock mirror trusts say notice update create queue",
    api.Context: "board agent options tracking now after every subscribe publish spawn background values log metrics",
    api.Metrics: "counter gauge",
    api.Mirror: "item notes open_items",
    api.Ref: "tell send ask",
    api.Run: "item guard",
}
"""Classes that the runtime constructs, and of which docs/extending.md names only these members."""
INTERNAL_SIGNATURE_PARTS = {
    "Board.queue(operation)": "a plugin queues only a `Call`",
    "Board.say(atomic_update)": "only the claim protocol attaches an atomic update",
    "Guard.preconditions": "a plugin gets its guard from `Run.guard`",
    "Guard.check(snapshot)": "only the outbox checks a guard",
    "RunnerSetup.settings": "a runner passes the whole fleet file on to the runtime",
    "RunnerSetup.__init__(settings)": "the same field",
    "Tracking.boards": "the runtime constructs `Tracking`",
    "Tracking.__init__(boards)": "the same field",
}


def is_project_class(value):
    return isinstance(value, type) and value.__module__.partition(".")[0] in ("runtime", "actors", "adapters")


def find_project_classes(hint):
    if isinstance(hint, TypeAliasType):
        yield from find_project_classes(hint.__value__)
    elif is_typeddict(hint):  # keyword arguments, which a caller passes without naming the class
        yield from find_project_classes(list(get_type_hints(hint).values()))
    elif isinstance(hint, list) or get_origin(hint):
        for part in hint if isinstance(hint, list) else (get_origin(hint), *get_args(hint)):
            yield from find_project_classes(part)
    elif is_project_class(hint):
        yield hint


def list_hints(name, value):
    """Yield a location and a type hint for each public field, parameter and result of `value`."""
    if inspect.isfunction(value):
        yield from ((f"{name}({parameter})", hint) for parameter, hint in get_type_hints(value).items())
    elif not isinstance(value, type):
        yield name, value
    else:
        fields = get_type_hints(value)
        attributes = {
            key: attribute_value
            for base in value.__mro__[::-1]
            if is_project_class(base)
            for key, attribute_value in vars(base).items()
        }
        members = [member for member in fields | attributes if member == "__init__" or not member.startswith("_")]
        for member in PUBLIC_MEMBERS[value].split() if value in PUBLIC_MEMBERS else members:
            attribute = attributes.get(member)
            function = attribute.fget if isinstance(attribute, property) else getattr(attribute, "__func__", attribute)
            if member in fields:
                yield f"{name}.{member}", fields[member]
            elif inspect.isfunction(function):
                yield from list_hints(f"{name}.{member}", function)


def find_unexported(exports):
    """Map each location in `exports` to the names of the project classes there that `exports` lacks."""
    unexported = defaultdict(set)
    for name, value in exports.items():
        for location, hint in list_hints(name, value):
            for project_class in find_project_classes(hint):
                if project_class not in exports.values():
                    unexported[location].add(project_class.__name__)
    return unexported


def get_exports():
    return {name: getattr(api, name) for name in api.__all__}


def test_every_type_in_a_public_signature_is_exported():
    unexported = find_unexported(get_exports())
    assert INTERNAL_SIGNATURE_PARTS.keys() <= unexported.keys()
    missing = {location: names for location, names in unexported.items() if location not in INTERNAL_SIGNATURE_PARTS}
    assert missing == {}


def test_a_missing_export_is_detected():
    exports = {name: value for name, value in get_exports().items() if name not in ("Launcher", "Guard", "Pull")}
    unexported = find_unexported(exports)
    assert unexported["Setup.launcher"] == {"Launcher"}
    assert unexported["Board.say(options)"] == {"Guard"}
    assert unexported["Forge.find_pull(return)"] == {"Pull"}


def test_each_object_has_one_name_and_the_store_has_none():
    exports = list(get_exports().values())
    assert len({id(value) for value in exports}) == len(exports)
    assert Store not in exports
    assert sorted(api.__all__) == sorted(name for name in vars(api) if not name.startswith("_"))


def test_built_in_kinds_import_exported_names_from_the_api():
    exports = {id(value) for value in get_exports().values() if callable(value)}
    bypasses = [
        f"{path.relative_to(ROOT)}: {node.module}.{alias.name}"
        for package in ("actors", "adapters")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("runtime.") and node.module != "runtime.api"
        for alias in node.names
        if id(getattr(import_module(node.module), alias.name, None)) in exports
    ]
    assert bypasses == []
