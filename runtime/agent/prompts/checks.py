"""Finds the names in a prompt template that do not exist, also in branches that a trial render does not take."""

from collections import Counter
from collections.abc import Iterator, Mapping

from jinja2 import Environment, Undefined, meta, nodes
from msgspec import Struct

from runtime.domain.text.hints import describe_choices

_GUARDS = ("defined", "undefined", "default", "d")


def find_unknown_names(
    environment: Environment, tree: nodes.Template, samples: Mapping[str, object]
) -> Iterator[tuple[int, str]]:
    """Yield a line number and a message for each unknown variable, attribute, filter or test in `tree`.

    `samples` has an example of each variable's value. An expression that the template tests with `is defined`, or
    gives a `default`, may be missing.
    """
    calls = [node for node in tree.find_all((nodes.Filter, nodes.Test)) if isinstance(node, nodes.Filter | nodes.Test)]
    for call in calls:
        kind, known = ("filter", environment.filters) if isinstance(call, nodes.Filter) else ("test", environment.tests)
        if call.name not in known:
            yield call.lineno, f"there is no {kind} {call.name!r}"
    guarded = [call.node for call in calls if call.name in _GUARDS]
    assignment_counts = Counter(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
    unknown = meta.find_undeclared_variables(tree) - samples.keys() - assignment_counts.keys()
    for name in tree.find_all(nodes.Name):
        if name.name in unknown and name not in guarded:
            yield name.lineno, f"there is no variable {name.name!r}; {describe_choices(name.name, list(samples))}"
    values = {name: value for name, value in samples.items() if name not in assignment_counts}
    for node in tree.find_all((nodes.Assign, nodes.For, nodes.Getattr, nodes.Getitem)):
        if isinstance(node, nodes.Assign | nodes.For):
            if isinstance(node.target, nodes.Name) and assignment_counts[node.target.name] == 1:
                values[node.target.name] = _evaluate_assignment(environment, node, values)
        elif (access := _split_access(node)) and node not in guarded:
            owner, attribute = _evaluate_node(environment, access[0], values), access[1]
            if owner is not None and isinstance(environment.getattr(owner, attribute), Undefined):
                hint = (
                    f"; {describe_choices(attribute, list(owner.__struct_fields__))}"
                    if isinstance(owner, Struct)
                    else ""
                )
                yield node.lineno, f"there is no attribute {attribute!r}{hint}"


def _split_access(node: nodes.Node) -> tuple[nodes.Expr, str] | None:
    """Return the owner and the attribute name of `owner.name` or `owner["name"]`."""
    match node:
        case nodes.Getattr(node=owner, attr=name) | nodes.Getitem(node=owner, arg=nodes.Const(value=str(name))):
            return owner, name
    return None


def _evaluate_node(environment: Environment, node: nodes.Node, values: Mapping[str, object]) -> object | None:
    """Return a sample value of a variable or attribute chain, or None if it is not known before a render."""
    if isinstance(node, nodes.Name):
        return values.get(node.name)
    if (access := _split_access(node)) and (owner := _evaluate_node(environment, access[0], values)) is not None:
        value: object = environment.getattr(owner, access[1])
        return None if isinstance(value, Undefined) else value
    return None


def _evaluate_assignment(
    environment: Environment, node: nodes.Assign | nodes.For, values: Mapping[str, object]
) -> object | None:
    if isinstance(node, nodes.Assign):
        return _evaluate_node(environment, node.node, values)
    sequence = _evaluate_node(environment, node.iter, values)
    return next(iter(sequence), None) if isinstance(sequence, tuple) else None
