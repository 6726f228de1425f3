"""Decodes and translates replies that are generated from Linear's schema, for every document that the adapter sends."""

import re
from pathlib import Path
from random import Random

import pytest

from adapters.trackers import linear as adapter
from runtime.api import Activity, Change, Draft, SessionDetails
from runtime.domain.errors import NotFound, RateLimited, Rejected, SettingsError, Unavailable, UnexpectedReply
from tests.support.fakes.linear.clients import connect, create_driver
from tests.support.fakes.linear.generator import ReplyGenerator
from tests.support.fakes.linear.service import describe_request
from tests.support.fakes.server import Response

pytestmark = pytest.mark.anyio

CALLS = {
    "Scope": lambda client, item: client.get_board_uid(),
    "Project": lambda client, item: client.fetch_home_project_id(),
    "Probe": lambda client, item: client.check(),
    "Account": lambda client, item: client.check(),
    "Labels": lambda client, item: client.list_label_ids(),
    "States": lambda client, item: client.get_states(refresh=True),
    "CreateLabel": lambda client, item: client.prepare_labels(["new"], create=True),
    "Changes": lambda client, item: client.changes(None),
    "Issues": lambda client, item: client.fetch([item.id]),
    "Issue": lambda client, item: client.fetch_issue(item.id),
    "Thread": lambda client, item: client.read(item),
    "List comments": lambda client, item: client.missed(item.id, None, 10, 1000),
    "List inverseRelations": lambda client, item: client.blockers(item.id),
    "List history": lambda client, item: client.read(item),
    "Post": lambda client, item: client.comment(item.id, "Text", "new"),
    "Comment": lambda client, item: client.comment(item.id, "Text", "used"),
    "Revise": lambda client, item: client.edit_comment(item.id, "id", "Text"),
    "Withdraw": lambda client, item: client.delete_comment(item.id, "id"),
    "Create": lambda client, item: client.create(Draft(title="New"), "key"),
    "Update": lambda client, item: client.update(item, Change(title="New")),
    "User": lambda client, item: client.can_write("rita"),
    "Link": lambda client, item: client.link(item.id, "blocks", item.id),
    "Hierarchy": lambda client, item: client.add_child(item.id, item.id),
    "SetParent": lambda client, item: client.add_child(item.id, item.id),
    "SessionEvents": lambda client, item: client.changes(None),
    "Sessions": lambda client, item: client.fetch_session_page(0),
    "Prompts": lambda client, item: client.missed(item.id, None, 10, 1000),
    "OpenSession": lambda client, item: client.open_session(item.id),
    "UpdateSession": lambda client, item: client.update_session("id", SessionDetails("https://example.org")),
    "PostActivity": lambda client, item: client.post_activity("id", Activity("thought", "Text"), "key"),
}


class Problems:
    def __init__(self):
        self.messages = []

    def request(self, method, status): ...

    def quota(self, remaining): ...

    def problem(self, subject, message):
        self.messages += [message] if message else []


def test_every_document_has_a_case():
    source = "".join(path.read_text() for path in Path(adapter.__file__).parent.glob("*.py"))
    names = set(re.findall(r'"(?:query|mutation) ([A-Z]\w*)', source))
    lists = {f"List {field}" for field in re.findall(r'_fetch_list\(\S+ "(\w+)"', source)}
    assert names - {"List"} | lists == CALLS.keys()


async def prepare_item(linear, client, name):
    """Return an item for which the call `name` sends its document."""
    project = linear.workspace.add_project("App", linear.team, labels=["Agents"])
    issue = linear.create_issue("Work", projectId=project["id"])
    linear.workspace.creation_window = 0
    for _ in range(26 if name == "List history" else 0):
        linear.edit_issue(issue["id"], priority=1)
    for _ in range({"Sessions": 6, "Prompts": 1}.get(name, 0)):
        linear.delegate_issue(issue["id"])
    await client.comment(issue["id"], "Text", "used")
    return (await client.fetch([issue["id"]]))[0]


def set_scope_ids(value, ids):
    """Give a generated reply the fleet's team, project and app, so that it is translated and not filtered out."""
    if isinstance(value, list):
        return [set_scope_ids(each, ids) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {key: set_scope_ids(each, ids) for key, each in value.items()}
    return fields | {key: fields[key] | ids[key] for key in ids if fields.get(key)}


@pytest.mark.parametrize("name", CALLS)
async def test_every_generated_reply_is_decoded(name, monkeypatch):
    linear, problems, random, generators = create_driver(monkeypatch), Problems(), Random(name), []
    linear.install_app()
    linear.workspace.add_row("ProjectLabel", name="Agents")
    operation, _, field = name.partition(" ")
    label_ids = [row["id"] for row in linear.workspace.find_rows("ProjectLabel")]
    ids = {"team": {"id": linear.team["id"]}, "appUser": {"id": linear.bot["id"]}, "project": {"labelIds": label_ids}}

    def answer_request(request):
        if describe_request(request)[0] != operation or (field and f"{field}(" not in request.data["query"]):
            return linear.service(request)
        answered.append(reply := generators[-1].generate_reply(request.data["query"], request.data["variables"]))
        return Response(200, set_scope_ids(reply, ids))

    async def decode_reply(is_null, index=0):
        generators.append(ReplyGenerator(random, is_null, index))
        answered.clear()
        try:
            await CALLS[name](client, item)
        except (Rejected, SettingsError, Unavailable) as error:  # such as for `success: false`
            assert not isinstance(error, UnexpectedReply)
            assert "expected JSON" not in str(error)
        assert answered

    async with connect(linear, {"project_label": "Agents"}, trusted=["rita"], observer=problems) as client:
        item, answered = await prepare_item(linear, client, name), []
        linear.server.fake = answer_request
        await decode_reply(lambda path: False)
        for index in range(1, generators[0].choice_count):
            await decode_reply(lambda path: False, index)
        for null_path in sorted({path for generator in generators for path in generator.nullable_paths}):
            await decode_reply(null_path.__eq__)
        for share in (0.3, 0.6, 1):
            await decode_reply(lambda path, share=share: random.random() < share)
    assert not linear.violations
    assert all("Cursor" in message for message in problems.messages)  # the fake does not know a generated cursor


def build_error(message, path=None, kind="invalid input"):
    return {"message": message, "path": path, "extensions": {"type": kind, "userError": kind == "invalid input"}}


@pytest.mark.parametrize(
    ("errors", "has_data", "expected"),
    [
        ([build_error("Entity not found: User", ["issue", "project", "lead"])], True, None),
        ([build_error("Oops", ["lists", "comments", "nodes", 0, "botActor"], "internal error")], True, None),
        ([build_error("Entity not found: User", ["issue", "project", "lead"])], False, Unavailable),
        ([build_error("Entity not found: Project", ["issue", "project"])], True, Unavailable),
        ([build_error("Forbidden", ["issue", "delegate"], "forbidden")], True, Unavailable),
        ([build_error("Entity not found: Issue", ["issue"])], False, NotFound),
        (
            [build_error("Entity not found: Issue", ["issue"]), build_error("Slow", kind="ratelimited")],
            False,
            RateLimited,
        ),
        ([build_error("Limit", ["issue"], "usage limit exceeded")], False, Rejected),
        ([{"message": "Oops", "extensions": {"code": None, "type": None}}], False, Unavailable),
    ],
)
async def test_a_partial_reply_is_used_only_if_nothing_decisive_is_missing(monkeypatch, errors, has_data, expected):
    linear = create_driver(monkeypatch)
    issue = linear.create_issue("Work")
    async with connect(linear) as client:
        (item,) = await client.fetch([issue["id"]])
        linear.server.fake = lambda request: Response(
            200, {"data": linear.service(request).data["data"] if has_data else None, "errors": errors}
        )
        monkeypatch.setattr("runtime.tracker.http.client.MAX_ATTEMPTS", 1)
        if expected is None:
            assert (await client.read(item)).item.title == "Work"
        else:
            with pytest.raises(expected):
                await client.read(item)
