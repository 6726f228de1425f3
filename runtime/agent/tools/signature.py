"""Derives the type of a tool's arguments from the signature of its function."""

import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, evaluate_forward_ref, get_args, get_origin

import msgspec
from msgspec.inspect import DataclassType, StructType, TypedDictType, type_info


def get_arguments_type(function: Callable[..., Any]) -> Any:
    """Return the annotation of the second parameter of `function`, whatever that parameter's name.

    Raise TypeError, with the reason, if `function` cannot be a tool. No other annotation is evaluated, so the
    function may use names that are imported only for type checking.
    """
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    try:
        parameter = signature.parameters[list(signature.bind(None, None).arguments)[1]]
    except TypeError, IndexError:
        raise TypeError("it must take two positional parameters, the run and the arguments") from None
    definition = _find_definition(function)
    returns_awaitable = any(name in str(signature.return_annotation) for name in ("Awaitable", "Coroutine"))
    if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(definition) or returns_awaitable):
        raise TypeError("it is not defined with `async def`")
    if parameter.annotation is inspect.Parameter.empty:
        raise TypeError(f"its parameter `{parameter.name}` has no annotation")
    try:
        annotation = _evaluate_annotation(parameter.annotation, definition)
        if not isinstance(type_info(annotation), StructType | DataclassType | TypedDictType):
            raise TypeError("it is not a subclass of `Arguments`")
        msgspec.json.schema(annotation)  # the tool server lists every tool with its JSON schema
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        reason = str(error).splitlines()[-1]
        raise TypeError(f"the annotation of its parameter `{parameter.name}` is unusable: {reason}") from None
    return annotation


def _find_definition(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function behind decorators, a `partial` or a callable object."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _find_definition(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _evaluate_annotation(annotation: Any, definition: Callable[..., Any]) -> Any:
    if isinstance(annotation, str):
        annotation = ForwardRef(annotation)
    if isinstance(annotation, ForwardRef):
        annotation = evaluate_forward_ref(annotation, globals=getattr(definition, "__globals__", {}))
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
