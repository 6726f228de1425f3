"""`tool` accepts any async function of a run and its arguments, and names the problem with any other."""

import re
from collections.abc import Awaitable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import pytest
from msgspec import Meta

from runtime.api import Arguments, SettingsError, tool

if TYPE_CHECKING:
    from runtime.api import Result, Run


class Query(Arguments, frozen=True):
    text: str = ""


class WithPath(Arguments, frozen=True):
    file: Path


async def search(current: Run, query: Query) -> Result:
    """Searches
    the board."""
    return {"text": query.text}


async def search_quoted(current: "Run", query: "Query", /, limit: int = 5):  # noqa: UP037
    """Searches the board."""


async def search_with_prefix(prefix: str, given: Run, query: Query):
    """Searches the board."""


def search_later(current: Run, query: Query) -> Awaitable[Result]:
    """Searches the board."""
    return search(current, query)


@wraps(search_quoted)
def search_decorated(*arguments):
    return search_quoted(*arguments)


class Searcher:
    """Searches the board."""

    async def __call__(self, current, query: "Query"):  # noqa: UP037
        return {}

    async def find(self, current, query: Query):
        """Searches the board."""


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (search, "search"),
        (search_quoted, "search_quoted"),
        (search_later, "search_later"),
        (search_decorated, "search_quoted"),
        (partial(search_with_prefix, "ENG"), "search_with_prefix"),
        (Searcher(), "Searcher"),
        (Searcher().find, "find"),
    ],
)
def test_the_name_description_and_arguments_come_from_the_function(function, name):
    created_tool = tool(function)
    assert (created_tool.name, created_tool.description, created_tool.arguments, created_tool.call) == (
        name,
        "Searches the board.",
        Query,
        function,
    )


def test_the_arguments_may_be_a_local_or_annotated_class():
    class Local(Arguments, frozen=True):
        count: int

    async def count_items(current: Run, local: Local): ...

    async def find_items(current: Run, query: Annotated[Query, Meta(description="A query.")]): ...

    assert (tool(count_items).arguments, tool(find_items).arguments) == (Local, Query)


async def takes_one(current): ...


async def takes_three(current, query: Query, limit): ...


async def takes_keyword(current, *, query: Query): ...


async def lacks_annotation(current, query): ...


async def takes_text(current, query: str): ...


async def takes_undefined(current, query: Result): ...


async def takes_path(current, query: WithPath): ...


def is_synchronous(current, query: Query): ...


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (takes_one, "it must take two positional parameters"),
        (takes_three, "it must take two positional parameters"),
        (takes_keyword, "it must take two positional parameters"),
        (lacks_annotation, "its parameter `query` has no annotation"),
        (takes_text, "it is not a subclass of `Arguments`"),
        (takes_undefined, "name 'Result' is not defined"),
        (takes_path, "Path"),
        (is_synchronous, "it is not defined with `async def`"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_named_with_the_reason(function, reason):
    with pytest.raises(SettingsError, match=f"tool {function.__name__} is invalid: .*{re.escape(reason)}"):
        tool(function)
