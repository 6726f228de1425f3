"""The Jira adapter decodes every reply that Atlassian's schema allows, over REST and through MCP."""

import json
import re
from contextlib import contextmanager

import msgspec
import pytest

from adapters.trackers.jira import cloud, data_center, deployment, payloads, rest
from adapters.trackers.jira.attachments import find_owning_comment
from adapters.trackers.jira.offset_paging import OffsetPage
from adapters.trackers.jira.options import ToolNames
from adapters.trackers.jira.payloads import FIELDS, list_events, to_comment, to_item
from adapters.trackers.jira.restrictions import is_withheld
from adapters.trackers.jira.site import NewIssue
from adapters.trackers.jira.to_adf import to_adf
from adapters.trackers.jira.workflow import build_screen_fields
from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Blocker, Change, Draft, Event
from tests.support.fakes.decoding import record_decoding
from tests.support.fakes.generator import PayloadGenerator
from tests.support.fakes.jira import DataCenterDriver, TrackerDriver, open_driver
from tests.support.fakes.jira.api import Api
from tests.support.fakes.jira.clients import build_connection, connect, poll_round
from tests.support.fakes.jira.data_center import CONTEXT_PATH, ROUTES
from tests.support.fakes.jira.schema import load_data_center_schema, load_schema
from tests.support.fakes.jira.state import AUTOMATION, BOT, REVIEWER
from tests.support.fakes.server import Response

pytestmark = pytest.mark.anyio

REQUIRED = {
    "Attachment": ["id", "created"],
    "PageBeanChangelog": ["values"],
    "BulkIssueResults": ["issues"],
    "Changelog": ["created"],
    "Comment": ["id", "created"],
    "CreatedIssue": ["id"],
    "IssueBean": ["id", "fields"],
    "IssueError": ["id"],
    "IssueFields": ["updated"],
    "IssueTransition": ["id", "to"],
    "LinkedIssue": ["id"],
    "Permissions": ["permissions"],
    "SearchAndReconcileResults": ["issues"],
    "Transitions": ["transitions"],
    "User": ["accountId"],
}
"""Properties that the schema leaves optional, and without which a reply cannot be used."""
PROFILES = {
    "all present": {"presence": 1, "null_rate": 0},
    "all null": {"presence": 1, "null_rate": 1},
    "all absent": {"presence": 0},
    "mixed": {"presence": 0.7},
}


@contextmanager
def open_site(mcp):
    with open_driver(mcp=mcp) as site:
        site.server.schema, site.server.complete = load_schema(typed_fields=True), None
        yield site
    assert not site.violations


@pytest.fixture(params=["rest", "mcp"])
def site(request):
    with open_site(mcp=request.param == "mcp") as site:
        yield site


def format_timestamp(moment):
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{moment.microsecond // 1000:03}{moment:%z}"


class GeneratedApi:
    """Generates one response for each operation. `bodies` holds them by operation id."""

    def __init__(self, seed, profile):
        self._schema = load_schema(typed_fields=True)
        self._generator = PayloadGenerator(
            self._schema, seed, required=REQUIRED, format_timestamp=format_timestamp, **PROFILES[profile]
        )
        self._statuses, self.bodies = {}, {}

    def __call__(self, request):
        operation = self._schema.find_route(request).operation
        if (name := operation["operationId"]) not in self.bodies:
            self._statuses[name], self.bodies[name] = self._generator.generate_response(operation)
        body = self.bodies[name]
        # The schema cannot express how paging properties relate to each other.
        if name == "getComments" and "comments" in body:
            body = body | {"comments": body["comments"][int(request.query["startAt"]) :]}
        if name == "getChangeLogs":
            body = body | {"values": body["values"][int(request.query["startAt"]) :]}
        if name == "getServerInfo":
            body = body | {"deploymentType": "Cloud"}
        if "isLast" in body:
            body = body | {"isLast": not body.get("nextPageToken")}
        return Response(self._statuses[name], body)


def assert_comment_matches(raw_comment, payload):
    comment = to_comment(raw_comment, "1", "")
    assert (comment.id, comment.author) == (payload["id"], (payload.get("author") or {}).get("accountId", ""))
    assert 1e9 <= comment.created_at <= 2e9 and 1e9 <= comment.updated_at <= 2e9


def assert_issue_matches(issue, payload, is_mcp=False):
    item, fields = to_item(issue, "", "Blocks"), payload["fields"]
    assert (item.id, item.title) == (payload["id"], fields.get("summary") or "")
    assert (item.state, list(item.labels)) == (fields.get("status", {}).get("name", ""), fields.get("labels") or [])
    assert len(item.assignees) == (fields.get("assignee") is not None) and all(item.assignees)
    assert item.comment_count is None or item.comment_count >= 0
    assert (
        list(list_events(issue.changelog.histories if issue.changelog else ())) == []
    )  # no generated change names the labels or the assignee
    raw_comments = issue.fields.comment.comments if issue.fields.comment else []
    for raw_comment, comment in zip(raw_comments, (fields.get("comment") or {}).get("comments", []), strict=not is_mcp):
        assert_comment_matches(raw_comment, comment)


async def check_shared_operations(jira, bodies, is_mcp):
    assert await jira.fetch_account_id() == bodies["getCurrentUser"]["accountId"]
    assert_issue_matches(await jira.fetch_issue("1", "changelog"), bodies["getIssue"], is_mcp)
    page = await jira.search_issues("project = ENG", FIELDS, None)
    for issue, payload in zip(page.issues, bodies["searchAndReconsileIssuesUsingJqlPost"]["issues"], strict=True):
        assert_issue_matches(issue, payload, is_mcp)
    transitions = await jira.fetch_transitions("1")
    assert [each.id for each in transitions] == [each["id"] for each in bodies["getTransitions"]["transitions"]]
    raw_comments = await jira.fetch_comments(await jira.fetch_issue("1"))
    for raw_comment, payload in zip(raw_comments, bodies["getComments"].get("comments", []), strict=True):
        assert_comment_matches(raw_comment, payload)
    assert len(await jira.fetch_history("1")) == len(bodies["getChangeLogs"]["values"])
    assert (
        await jira.create_issue(NewIssue("ENG", "Task", "Title", to_adf("Text"), [], None))
        == bodies["createIssue"]["id"]
    )


async def check_rest_operations(jira, bodies):
    issues, batch = await jira.fetch_issues(["1"]), bodies["bulkFetchIssues"]
    retried = [bodies["getIssue"]] * len(batch.get("issueErrors", ()))
    for issue, payload in zip(issues, batch["issues"] + retried, strict=True):
        assert_issue_matches(issue, payload)
    assert_comment_matches(await jira.add_comment("1", to_adf("Text")), bodies["addComment"])
    assert_comment_matches(await jira.edit_comment("1", "2", to_adf("Text")), bodies["updateComment"])
    assert await jira.can_edit(REVIEWER) is False
    assert (await jira.find_settings_error()).startswith(("issue_type must be", "projects names ENG, which is arch"))


@pytest.mark.parametrize(
    ("profile", "seed_count"), [("all present", 1), ("all null", 1), ("all absent", 1), ("mixed", 12)]
)
async def test_generated_replies_are_decoded(site, profile, seed_count):
    async with connect(site) as client:
        for seed in range(seed_count):
            api = site.server.fake = GeneratedApi(seed, profile)
            await check_shared_operations(client.site, api.bodies, is_mcp=bool(site.mcp_proxy))
            if site.mcp_proxy is None:
                await check_rest_operations(client.site, api.bodies)


@pytest.mark.parametrize("profile", PROFILES)
async def test_generated_permissions_are_decoded(profile):
    with open_site(mcp=False) as site:
        api = GeneratedApi(0, profile)
        site.server.fake = lambda request: (api if request.path.endswith("/mypermissions") else site.api)(request)
        async with connect(site) as client:
            assert "lacks these permissions in ENG: CREATE_ISSUES" in await client.site.find_settings_error()


def test_the_generator_is_seeded_and_varies_optional_properties():
    def generate_changes(seed):
        generator = PayloadGenerator(load_schema(), seed)
        return [generator.generate_value({"$ref": "#/components/schemas/ChangeDetails"}) for _ in range(50)]

    assert generate_changes(1) == generate_changes(1) != generate_changes(2)
    assert {type(change.get("toString", ...)) for change in generate_changes(1)} == {str, type(None), type(...)}


async def test_an_issue_with_anonymous_and_app_users_and_null_fields_is_read(site):
    blocker, issue = site.state.create_issue("Blocker"), site.state.create_issue("Blocked", by=None, priority=None)
    site.state.links.append(("Blocks", blocker["id"], issue["id"]))
    site.state.update_issue(issue, by=None, assignee=BOT, labels=["agent/ready"])
    site.state.update_issue(issue, assignee=None)
    site.state.add_comment(issue, "Anonymous text", by=None)
    site.state.add_comment(issue, "Rule output", by=AUTOMATION)
    async with connect(site) as client:
        _, (page,) = await poll_round(client)
        thread = await client.read(page.items[1])
        transitions = await client.site.fetch_transitions(issue["id"])
    item = thread.item
    assert json.loads(bytes(item.raw))["fields"]["status"]["statusCategory"]["id"] == 2
    assert (item.author, item.author_can_write, item.priority, item.assignees, item.body) == ("", False, None, (), "")
    assert item.blocked_by == (Blocker(blocker["id"]),)
    authors = [(comment.author, comment.author_can_write, comment.author_is_bot) for comment in thread.comments]
    assert authors == [("", False, False), (AUTOMATION, None, True)]
    position = thread.events[0].position
    assert thread.events == (Event("assigned", BOT, "", position), Event("labelled", "agent/ready", "", position))
    assert [build_screen_fields(transition, is_canceled=True) for transition in transitions] == [{}] * 5


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "`$.fields` (Object missing required field `updated`)"),
        ({"updated": "yesterday"}, "`$.fields` (Expected an ISO 8601 timestamp in `updated`)"),
        ({"labels": [7]}, "`$.fields.labels[0]` (Expected `str`, got `int`)"),
    ],
)
async def test_an_undecodable_reply_names_the_property(site, fields, cause):
    site.server.inject_fault("GET", "/issue/1$", 200, {"id": "1", "key": "ENG-1", "fields": fields})
    async with connect(site) as client:
        with pytest.raises(Unavailable, match=re.escape(cause)):
            await client.site.fetch_issue("1")


async def call_every_operation(site, client):
    """Call each operation of `Site`, with a thread and a changelog that need their own requests."""
    epic, site.state.max_embedded_comments = site.state.create_issue("Plan", issuetype="Epic"), 0
    site.state.attach_file(epic, "a.txt", b"a")
    site.state.requires_resolution = True
    await client.check()
    await client.site.can_edit(site.tracker["reviewer"])
    item = await client.create(Draft(title="Step"), "k")
    comment = await client.comment(item.id, "Text", "k")
    await client.edit_comment(item.id, comment.id, "Other text")
    await client.read(item)
    await client.site.fetch_history(item.id)
    await client.delete_comment(item.id, comment.id)
    await client.link(item.id, "blocks", epic["id"])
    await client.add_child(epic["id"], item.id)
    await client.update(item, Change(title="Done", assignees=(site.tracker["reviewer"],), state_type="completed"))
    (epic_item,) = await client.fetch([epic["id"]])
    await client.download_attachment((await client.list_attachments(epic_item, []))[0], 10)


def translate_issue(issue):
    to_item(issue, "", "Blocks")
    list(list_events(issue.changelog.histories if issue.changelog else ()))


TRANSLATORS = {
    payloads.Issue: translate_issue,
    payloads.RawComment: lambda comment: (to_comment(comment, "1", ""), is_withheld(comment, None)),
    payloads.RawAttachment: lambda file: find_owning_comment(file, []),
    payloads.Transition: lambda transition: build_screen_fields(transition, is_canceled=True),
    payloads.HistoryPage: lambda page: list(list_events(page.values)),
    **dict.fromkeys((payloads.CommentPage, payloads.Transitions, payloads.IssueReference, payloads.LinkTypes)),
    **dict.fromkeys((payloads.User, rest._Project, rest._Permissions, rest._PermissionScheme, deployment._ServerInfo)),
}


async def test_every_cloud_reply_is_generated():
    site = TrackerDriver()
    with record_decoding(load_schema(typed_fields=True)) as recording:
        async with connect(site) as client:
            await call_every_operation(site, client)
    assert not site.violations
    recording.assert_reached(name for name in vars(Api) if not name.startswith("_"))
    translators = TRANSLATORS | dict.fromkeys((payloads.CurrentUser, payloads.Page, cloud._Batch))
    recording.check_generated_replies(translators, REQUIRED, format_timestamp=format_timestamp)


async def test_the_mcp_fake_has_every_operation_that_the_adapter_calls():
    """Rovo publishes no schema for its results, so `test_generated_replies_are_decoded` wraps Cloud's in them."""
    with open_site(mcp=True) as site:
        async with connect(site) as client:
            await call_every_operation(site, client)
    names = set(msgspec.structs.astuple(ToolNames()))
    assert site.mcp_proxy.called_operations == names - {"executeRead", "executeWrite"}


@pytest.mark.data_center_schema
async def test_every_data_center_reply_is_generated():
    site = DataCenterDriver()
    site.server.schema = load_data_center_schema(CONTEXT_PATH)
    with record_decoding(site.server.schema) as recording:
        async with connect(site) as client:
            await call_every_operation(site, client)
    assert not site.violations
    recording.assert_reached(route.replace(" ", " /rest/") for route in ROUTES)
    translator = data_center.DataCenterSite(build_connection(site), None)
    translators = TRANSLATORS | {payloads.Issue: lambda issue: translate_issue(translator.translate_issue(issue))}
    translators |= dict.fromkeys((OffsetPage, data_center._NamedUser, data_center._Field, data_center._FieldValues))
    required = {
        **dict.fromkeys(("AttachmentBean", "CommentJsonBean"), ("id", "created")),
        **dict.fromkeys(("FieldBean", "IssueCreateResponse", "IssueRefJsonBean"), ("id",)),
        "ChangeHistoryBean": ["created"],
        "IssueBean": ["id", "fields"],
        "IssueFields": ["updated"],
        "PermissionsJsonBean": ["permissions"],
        "SearchResultsBean": ["issues"],
        "TransitionBean": ["id", "to"],
        "TransitionsMetaBean": ["transitions"],
        "UserBean": ["name"],
        "issueLinks": ["type"],
    }
    recording.check_generated_replies(translators, required, seed_count=10, format_timestamp=format_timestamp)
