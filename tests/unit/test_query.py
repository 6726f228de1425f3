import tracemalloc
from functools import reduce

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.domain.errors import BoardmateError
from runtime.domain.rules.query import DEFAULT_FIELDS, FIELDS, Query, Search

ROWS = [
    {"id": "9", "title": "Fix login", "state": "Open", "labels": ("Bug", "ui"), "priority": 2, "updated_at": 0.0},
    {"id": "10", "title": "Docs", "state": "closed", "labels": [], "priority": None, "project": {"name": "Site"}},
    {"id": "11", "title": "Crash", "state": "open", "labels": ["bugs"], "priority": 1, "updated_at": 90_000.0},
]


def run_query(query, rows):
    search = Search(query)
    for row in rows:
        search.add_rows([row])
    return search.get_result()


def list_ids(rows=ROWS, **query):
    return [int(item["id"]) for item in run_query(Query(**query), rows)["items"]]


@pytest.mark.parametrize(
    ("field", "op", "value", "expected"),
    [
        ("state", "eq", "OPEN", [9, 11]),
        ("id", "eq", 10, [10]),
        ("id", "gt", "9", [10, 11]),
        ("priority", "eq", None, [10]),
        ("priority", "ne", 1, [9, 10]),
        ("priority", "lt", 2, [11]),
        ("priority", "lte", "2", [9, 11]),
        ("updated_at", "gte", "1970-01-02", [11]),
        ("labels", "in", ["ui", "bugs"], [9, 11]),
        ("labels", "nin", ["ui"], [10, 11]),
        ("labels", "contains", "bug", [9]),
        ("title", "contains", "LOG", [9]),
        ("labels", "exists", False, [10]),
        ("project", "eq", "site", [10]),
    ],
)
def test_conditions(field, op, value, expected):
    assert list_ids(where={"field": field, "op": op, "value": value}) == expected


def test_combinations_and_shorthand():
    assert list_ids(where={"state": "open", "priority": [1, 3]}) == [11]
    assert list_ids(where={"or": [{"id": "10"}, {"and": [{"state": "open"}, {"not": {"labels": "bug"}}]}]}) == [10, 11]


@pytest.mark.parametrize(
    ("order", "expected"),
    [("priority", [11, 9, 10]), ("-priority", [9, 11, 10]), (("state", "id desc"), [10, 11, 9]), ("id", [9, 10, 11])],
)
def test_order(order, expected):
    assert list_ids(order_by=order) == expected


def test_select():
    assert tuple(run_query(Query(), ROWS)["items"][0]) == DEFAULT_FIELDS
    assert run_query(Query(select=("title",), limit=1), ROWS) == {
        "items": [{"title": "Fix login"}],
        "total": 3,
        "more": True,
    }


@given(st.lists(st.integers(1, 4)), st.integers(0, 9), st.integers(0, 9))
def test_a_page_is_a_slice_of_the_stable_order(priorities, offset, limit):
    rows = [{"id": str(n), "priority": priority} for n, priority in enumerate(priorities)]
    query = Query(select=("id", "priority"), order_by="-priority", offset=offset, limit=limit)
    page = sorted(rows, key=lambda row: -row["priority"])[offset : offset + limit]
    assert run_query(query, iter(rows)) == {"items": page, "total": len(rows), "more": len(rows) > offset + limit}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"where": {"stat": "open"}}, "no field 'stat'"),
        ({"select": ("raw",)}, "no field 'raw'"),
        ({"order_by": "id sideways"}, "order_by takes"),
        ({"where": {"field": "id", "op": "like", "value": 1}}, "no op 'like'"),
        ({"where": {"field": "id"}}, "field, op and value"),
        ({"where": {"field": "id", "op": "in", "value": 1}}, "takes a list"),
        ({"where": {"priority": "high"}}, "takes a number"),
        ({"where": {"created_at": "1/2/25"}}, "a date such as"),
        ({"where": {"and": {}}}, "list of conditions"),
        ({"where": reduce(lambda inner, _: {"not": inner}, range(11), {})}, "at most 10 deep"),
        ({"where": {"or": [{"id": 1}] * 101}}, "at most 100 conditions"),
        ({"where": {"id": [1] * 1001}}, "at most 1,000 values"),
        ({"limit": 201}, "between 0 and 200"),
    ],
)
def test_an_invalid_query_is_rejected_before_any_row_is_read(query, message):
    with pytest.raises(BoardmateError, match=message):
        list_ids([], **query)


keywords = st.sampled_from([*FIELDS, "field", "op", "value", "and", "or", "not", "lt", "in", "contains", "exists"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | keywords,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keywords, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.dictionaries(keywords, values, max_size=2)
    | st.fixed_dictionaries({"field": keywords, "op": keywords, "value": values})
)
def test_any_condition_partitions_the_rows_or_is_rejected(where):
    try:
        matching = list_ids(where=where)
    except BoardmateError as error:
        assert str(error).endswith(".")
    else:
        assert sorted(matching + list_ids(where={"not": where})) == [9, 10, 11]


def test_memory_does_not_grow_with_the_board():
    tracemalloc.start()
    try:
        assert list_ids(({"id": str(n), "title": str(n) * 2000} for n in range(2000)), order_by="-id", limit=1) == [
            1999
        ]
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_schema_is_flat_and_described():
    (schema,) = msgspec.json.schema(Query)["$defs"].values()
    assert "$ref" not in str(schema)
    assert all(field["description"] for field in schema["properties"].values())
