"""Pins the stored feed cursors of the forge adapters. Changing a field name needs a migration."""

import msgspec
import pytest

from adapters.trackers.forgejo.feed import Cursor as ForgejoCursor
from adapters.trackers.github.feed import Cursor as GitHubCursor

FORGEJO_CURSOR = {
    "since": 1,
    "phase": "tracking",
    "next_since": 2,
    "issues": {"index": 3, "rank": [4.5, 6]},
    "comments": None,
}
GITHUB_CURSOR = {
    "issues": {"since": 1, "resume": 2, "horizon": 3, "page": {"page": 4}, "done": True},
    "comments": {},
    "phase": "open",
}


@pytest.mark.parametrize(("cursor_type", "stored"), [(ForgejoCursor, FORGEJO_CURSOR), (GitHubCursor, GITHUB_CURSOR)])
def test_a_stored_cursor_survives_a_round_trip(cursor_type, stored):
    encoded = msgspec.json.encode(stored)
    assert msgspec.json.encode(msgspec.json.decode(encoded, type=cursor_type)) == encoded
