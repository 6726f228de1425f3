"""The helper for adapters' decoding tests finds each kind of defect that it is meant to find."""

import pytest
from msgspec import Struct

from runtime.domain.ports.tracker import Connection
from runtime.tracker.http import Http
from tests.support.fakes.decoding import PayloadCompleter, record_decoding
from tests.support.fakes.openapi import Schema
from tests.support.fakes.server import Response, Server

pytestmark = pytest.mark.anyio

NOTES = {"type": "array", "items": {"$ref": "#/definitions/Note"}}
AUTHOR = {"type": "object", "x-nullable": True, "properties": {"name": {"type": "string", "x-nullable": True}}}
NOTE = {"properties": {"id": {"type": "integer"}, "author": AUTHOR, "tags": {"type": "array"}}}
OPERATION = {
    "operationId": "listNotes",
    "parameters": [{"name": "project", "in": "path", "type": "string"}],
    "responses": {"200": {"schema": NOTES}},
}
SCHEMA = Schema({"paths": {"/{project}/notes": {"get": OPERATION}}, "definitions": {"Note": NOTE}})


class Author(Struct):
    name: str | None = None


class Note(Struct):
    id: int
    author: Author | None = None
    tags: list = []


@pytest.fixture
async def recording():
    complete = PayloadCompleter(SCHEMA).complete_response
    server = Server(lambda _: Response(200, [{"id": 1, "author": {}}]), schema=SCHEMA, complete=complete)
    connection = Connection(name="main", endpoint="", api_key="", options=None)
    with record_decoding(SCHEMA) as recording:
        async with Http(connection, "https://example.org", {}, transport=server.create_transport()) as http:
            await http.get("acme%2Fapp/notes", list[Note])
    assert not server.violations
    return recording


async def test_replies_are_completed_and_routes_are_recorded(recording):
    assert recording.shapes["GET /{project}/notes", 200][list[Note]].json(list) == [
        {"id": 1, "author": {"name": None}, "tags": []}
    ]
    recording.assert_reached(["listNotes", "GET /{project}/notes"])
    with pytest.raises(AssertionError, match="createNote"):
        recording.assert_reached(["listNotes", "createNote"])


async def test_required_properties_are_never_absent_or_null(recording):
    required = {"Note": ["id", "author", "author.name"]}
    assert recording.check_generated_replies({Note: lambda note: note.author.name.lower()}, required) == 10


@pytest.mark.parametrize(
    ("translators", "required", "options", "message"),
    [
        ({}, ["id"], {}, "no entry in `translators`"),
        ({Note: None}, [], {}, "all absent at depth 0.*missing required field `id`"),
        ({Note: None, Author: lambda author: author.name.lower()}, ["id"], {}, "all absent at depth 1"),
        ({Note: None}, ["id"], {"is_nullable": lambda _: True}, "all null at depth 0.*tags"),
    ],
)
async def test_a_defect_is_found_without_random_payloads(recording, translators, required, options, message):
    with pytest.raises(AssertionError, match=message):
        recording.check_generated_replies(translators, {"Note": required}, seed_count=0, **options)
