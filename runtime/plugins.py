"""Finds kinds by their entry points, built-in and third-party alike. May import `domain`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, NamedTuple, get_args

from runtime.domain.errors import SettingsError
from runtime.domain.text.hints import describe_choices

Group = Literal["actors", "trackers", "executors", "tools"]
GROUPS: tuple[Group, ...] = get_args(Group)


class Plugin(NamedTuple):
    kind: str
    group: Group
    distribution: str


_registered: dict[Group, dict[str, Any]] = {group: {} for group in GROUPS}


@cache
def _discover_entry_points() -> dict[Group, dict[str, list[EntryPoint]]]:
    all_points = entry_points()
    found: dict[Group, dict[str, list[EntryPoint]]] = {group: {} for group in GROUPS}
    for group in GROUPS:
        for point in all_points.select(group=f"boardmate.{group}"):
            found[group].setdefault(point.name, []).append(point)
    return found


def _get_distribution_name(point: EntryPoint) -> str:
    return point.dist.name if point.dist else ""


def list_kinds(group: Group) -> list[str]:
    return sorted({*_discover_entry_points()[group], *_registered[group]})


def load_kind(group: Group, name: str) -> Any:
    """Import and return the kind `name` of `group`. Raises `SettingsError` if it is missing, ambiguous or broken."""
    if name in _registered[group]:
        return _registered[group][name]
    points = _discover_entry_points()[group].get(name)
    if not points:
        raise SettingsError(f"{name!r} is not among the installed {group}; {describe_choices(name, list_kinds(group))}")
    if len({point.value for point in points}) > 1:
        distributions = " and ".join(sorted(map(_get_distribution_name, points)))
        raise SettingsError(f"{distributions} each add {name!r} to the {group}; uninstall all but one")
    try:
        return points[0].load()
    except (Exception, SystemExit) as error:
        source = f"{points[0].value} in {_get_distribution_name(points[0])}"
        raise SettingsError(f"{name!r} ({source}) failed to import: {type(error).__name__}: {error}") from error


def list_plugins() -> list[Plugin]:
    """Return every installed kind, without importing any."""
    return [
        Plugin(name, group, _get_distribution_name(point))
        for group, kinds in _discover_entry_points().items()
        for name in sorted(kinds)
        for point in kinds[name]
    ]


@contextmanager
def registered(group: Group, name: str, obj: Any) -> Iterator[None]:
    """For tests: register `obj` as the kind `name` within the block, shadowing any other of that name."""
    kinds = _registered[group]
    shadowed = {name: kinds[name]} if name in kinds else {}
    kinds[name] = obj
    try:
        yield
    finally:
        kinds.pop(name, None)
        kinds.update(shadowed)
