"""The one rule that decides whether a comment has been answered."""

import pytest

from runtime.domain.model.mirror import Note
from runtime.domain.model.preconditions import Guard, ItemOpen, Unanswered
from runtime.domain.model.records import Record
from runtime.domain.rules.comments import ThreadSnapshot, index_answers, list_unanswered_comments
from runtime.domain.rules.identity import Identity

AGENT = Identity(prefix="IMP", handle="imp", account="bot", reviewer="owner")


def build_response(*comment_ids, handle="imp", source="agent", **fields):
    record = Record(key="key", answers=comment_ids)
    return Note(id="9", author="bot", source=source, position=9, handle=handle, record=record, **fields)


def build_reply_guard(prefix, *comment_ids):
    return Guard("main/1", prefix, (Unanswered(comment_ids),))


@pytest.mark.parametrize(
    ("notes", "guards", "expected_for_agent", "expected_for_any"),
    [
        pytest.param([], [], "312", "312", id="no response"),
        pytest.param([build_response("1"), build_response("3")], [], "2", "2", id="own responses"),
        pytest.param([build_response("1", handle="IMP")], [], "32", "32", id="handle in another case"),
        pytest.param([build_response("1", gone=True)], [], "32", "32", id="deleted response"),
        pytest.param([build_response("1", handle="rev")], [], "312", "32", id="another agent's response"),
        pytest.param([build_response("1", source="outsider")], [], "312", "312", id="forged record"),
        pytest.param([build_response("1", source="person")], [], "312", "312", id="copied record"),
        pytest.param([build_response("1.edit", "pull-2")], [], "312", "312", id="edit and pull request ids"),
        pytest.param([], [build_reply_guard("IMP", "1", "2")], "3", "3", id="own queued reply"),
        pytest.param([], [build_reply_guard("REV", "1")], "312", "32", id="another agent's queued reply"),
        pytest.param([], [Guard("main/1", "IMP", (ItemOpen(),))], "312", "312", id="queued write that is no reply"),
    ],
)
def test_unanswered_comments(notes, guards, expected_for_agent, expected_for_any):
    thread = ThreadSnapshot(["3", "1", "2"], index_answers(notes), guards)
    assert list_unanswered_comments(thread, AGENT) == list(expected_for_agent)
    assert list_unanswered_comments(thread, None) == list(expected_for_any)


def test_the_answer_index_is_not_scanned():
    class LookupOnly:
        def __contains__(self, comment_id):
            return comment_id == "1"

    assert list_unanswered_comments(ThreadSnapshot(["1", "2"], {"imp": LookupOnly()}), AGENT) == ["2"]
