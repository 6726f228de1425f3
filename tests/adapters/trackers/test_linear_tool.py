"""`linear_graphql`, against a fake that executes Linear's schema."""

import json
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import graphql
import pytest

from adapters.trackers.linear import allowlist, tools
from adapters.trackers.linear.tools import WITHHELD
from runtime import plugins
from runtime.domain.errors import BoardmateError, Rejected, SettingsError
from runtime.domain.model.writes import WriteResult
from runtime.settings.load import parse_settings
from tests.support.fakes.linear import LABELS, open_driver
from tests.support.fakes.linear.clients import connect
from tests.support.fakes.linear.service import load_schema

pytestmark = pytest.mark.anyio
SAMPLE = Path(__file__).parents[3] / "config/trackers/linear.toml"
UNTRUSTED = "Words of an outsider"


@pytest.fixture
def linear():
    """ENG-1 is the run's own issue."""
    with open_driver() as linear:
        issue, workspace = linear.create_issue("Work", LABELS.claimed), linear.workspace
        guest, listed = workspace.add_user("gus", guest=True), workspace.add_user("lisa", guest=True)
        workspace.add_comment(guest, issue["id"], issueId=issue["id"], body=UNTRUSTED)
        workspace.add_comment(None, issueId=issue["id"], body=UNTRUSTED, externalUser={"name": "lisa"})
        workspace.add_comment(listed, issueId=issue["id"], body="Listed")
        linear.add_comment(issue["id"], "Mem\u200bber")
        linear.create_issue("From a guest", author=guest, description=UNTRUSTED)
        yield linear
    assert not linear.violations


@asynccontextmanager
async def open_tool(linear, mode="queries"):
    """Yield a function that calls the tool. The outbox is a stub; tests/adapters/scenarios uses the real one."""

    def queue(prefix, ordering_key, operation, guard):
        async def wait():
            receipt.outcome = WriteResult("sent", answer=await client.call(operation.request))
            return receipt.outcome

        return (receipt := SimpleNamespace(wait=wait))

    async def trusts(author, can_write):
        return can_write or author == "lisa"

    async def call(query, **variables):
        tool = tools.create_graphql_tool("linear", mode == "mutations")
        return (await tool.call(run, tool.arguments(query, variables)))["data"]

    async with connect(linear, {"graphql": mode}) as client:
        await client.prepare_labels((), create=True)
        (item,) = await client.fetch([linear.get_issue("ENG-1")["id"]])
        board = SimpleNamespace(get_client=lambda _: client, trusts=trusts, queue=queue)
        run = SimpleNamespace(board=board, agent=SimpleNamespace(prefix="IMP"), item=item, guard=lambda: "guard")
        linear.requests.clear()
        yield call


def test_allowed_fields_are_in_the_schema_and_have_concrete_types():
    types, field_names = load_schema().type_map, {"__typename"}
    pending = [("query", types["Query"]), ("mutation", types["Mutation"])]
    for kind, schema_type in pending:
        assert isinstance(schema_type, graphql.GraphQLObjectType)
        field_names |= schema_type.fields.keys()
        if (
            "body" in schema_type.fields
            or "quotedText" in schema_type.fields
            or "externalUserCreator" in schema_type.fields
        ):
            assert kind in [type_name for type_name, _ in allowlist.AUTHORED_FIELDS]
        for name, inner in allowlist.get_object_fields(kind).items():
            entry = inner, graphql.get_named_type(schema_type.fields[name].type)
            assert inner[0] in "[(" or entry[1].name in (inner, f"{inner}SearchResult")
            if entry not in pending:
                pending.append(entry)
    assert field_names >= allowlist.SCALAR_FIELDS
    assert types["IssueUpdateInput"].fields.keys() >= allowlist.EDITABLE_FIELDS


async def test_a_query_returns_only_the_requested_fields(linear):
    query = "query($id: String!) { issue(id: $id) { title comments(first: 5) { nodes { said: body } } } }"
    async with open_tool(linear) as call:
        nodes = [{"said": text} for text in ("Member", "Listed", WITHHELD, WITHHELD)]
        assert await call(query, id="ENG-1") == {"issue": {"title": "Work", "comments": {"nodes": nodes}}}
        assert await call('{ __type(name: "Issue") { name } } # mutation') == {"__type": {"name": "Issue"}}
        assert await call('query mutation { issues(filter: {title: {eq: "mutation {"}}) { nodes { id } } }') == {
            "issues": {"nodes": []}
        }


@pytest.mark.parametrize(
    "query",
    [
        "{ comments { nodes { body } } }",
        "{ comments { edges { node { id: body } } } }",
        "{ comments { nodes { ...F } } } fragment F on Comment { ... { title: body } }",
        "{ comments { nodes { body user @skip(if: true) { id } } } }",
        "{ comments { nodes { body user: issue { displayName: title } } } }",
        "{ a: comments { nodes { body } } a: comments { nodes { ... on Node { ... on Comment { body } } } } }",
        "{ issues(first: 5) { nodes { comments(first: 5) { nodes { body } } } } }",
        "{ issues { nodes { description } } }",
    ],
)
async def test_untrusted_text_is_withheld_in_every_query_form(linear, query):
    async with open_tool(linear) as call:
        result = json.dumps(await call(query))
    assert WITHHELD in result and UNTRUSTED not in result and "boardmate_" not in result


async def test_an_ask_that_a_member_created_for_an_outsider_is_withheld(linear):
    issue = linear.create_issue("Ask", description=UNTRUSTED)
    issue["asksExternalUserRequester"] = {"name": "rita"}
    async with open_tool(linear) as call:
        assert await call(f'{{ issue(id: "{issue["id"]}") {{ description }} }}') == {"issue": {"description": WITHHELD}}


async def test_the_description_of_the_runs_own_issue_is_shown(linear):
    linear.get_issue("ENG-1").update(creator=None, description="Offered by a member")
    async with open_tool(linear) as call:
        assert await call('{ issue(id: "ENG-1") { description } }') == {"issue": {"description": "Offered by a member"}}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("{ comments { nodes { body: bodyData } } }", "bodyData is not offered"),
        ("{ comments { nodes { quotedText } } }", "quotedText is not offered"),
        ("{ comments { nodes { threadSummary } } }", "threadSummary is not offered"),
        ("{ issues { nodes { activitySummary } } }", "activitySummary is not offered"),
        ("{ issues { nodes { ... on Node { ... on Comment { body } } } } }", "body is not offered"),
        ('{ searchIssues(term: "a") { nodes { metadata } } }', "metadata is not offered"),
        ("{ notifications { nodes { title } } }", "notifications is not offered"),
        ("{ comments { nodes { body boardmate_member: issue { id } } } }", "alias"),
        ('# query\n\ufeff,mutation { issueUpdate(id: "ENG-1", input: {priority: 1}) { success } }', "no mutation"),
        ('query A { viewer { id } } mutation B { issueDelete(id: "ENG-1") { success } }', "one operation"),
        ("subscription { issueCreated { id } }", "no subscription"),
        ("{ viewer { ...F } }", "not defined"),
        ("{ viewer { ...F } } fragment F on User { ...F ...F }", "500 fields"),
        ("{ viewer {", "not valid GraphQL"),
        pytest.param("{ a " * 1000 + "}" * 1000, "too deeply", id="deep"),
    ],
)
async def test_a_refused_document_is_never_sent(linear, query, message):
    async with open_tool(linear) as call:
        with pytest.raises(BoardmateError, match=message):
            await call(query)
    assert not linear.requests


async def test_expensive_queries_cannot_use_the_reserved_quota(linear):
    async with open_tool(linear) as call:
        with pytest.raises(Rejected, match="too complex"):
            await call("{ issues(first: 250) { nodes { comments(first: 250) { nodes { id } } } } }")
        linear.edit_issue("ENG-1", description="word " * 50_000)
        linear.service.budgets[linear.bot["id"]]["requests"].remaining = 100
        with pytest.raises(BoardmateError, match="ask for less"):
            await call("{ issues { nodes { description } } }")
        with pytest.raises(BoardmateError, match="quota"):
            await call("{ viewer { id } }")


async def test_allowed_mutations_set_ordinary_fields(linear):
    bug = linear.ensure_label("bug")
    async with open_tool(linear, "mutations") as call:
        update = 'mutation($in: IssueUpdateInput!) { issueUpdate(id: "ENG-2", input: $in) { issue { description } } }'
        result = await call(update, **{"in": {"priority": 2, "parentId": "ENG-1", "addedLabelIds": [bug]}})
        await call(f'mutation {{ issueAddLabel(id: "ENG-1", labelId: "{bug}") {{ success }} }}')
    assert result == {"issueUpdate": {"issue": {"description": WITHHELD}}}
    assert (linear.get_issue("ENG-2")["priority"], linear.get_issue("ENG-2")["labelIds"]) == (2, [bug])
    assert bug in linear.get_issue("ENG-1")["labelIds"]


@pytest.mark.parametrize(
    ("head", "field", "message"),
    [
        ("", 'commentCreate(input: {issueId: "ENG-1", body: "Unsigned"})', "not offered"),
        ("", 'commentUpdate(id: "c", input: {body: "Unsigned"})', "not offered"),
        ("", 'attachmentCreate(input: {issueId: "ENG-1", title: "t", url: "u", commentBody: "c"})', "not offered"),
        ("", 'issueLabelUpdate(id: "<hold>", input: {name: "other"})', "not offered"),
        ("", 'issueUpdate: issueLabelDelete(id: "<hold>")', "not offered"),
        ("", 'issueBatchUpdate(ids: [], input: {removedLabelIds: ["<hold>"]})', "not offered"),
        ("", 'issueRemoveLabel(id: "ENG-3", labelId: "<hold>")', "reserved by"),
        ("", 'issueAddLabel(id: "ENG-2", labelId: "<ready>")', "reserved by"),
        ("", 'issueAddLabel(id: "ENG-2", labelId: "<READY>")', "reserved by"),
        ("", 'issueAddLabel(id: "ENG-2", labelId: "<sibling>")', "reserved by"),
        ("", 'issueUpdate(id: "ENG-2", input: {addedLabelIds: "<ready>"})', "reserved by"),
        ("($given: String!)", 'issueUpdate(id: "ENG-2", input: {addedLabelIds: [$given]})', "reserved by"),
        ('($l: [String!] = ["<ready>"])', 'issueUpdate(id: "ENG-2", input: {addedLabelIds: $l})', "reserved by"),
        ("($i: IssueUpdateInput = {labelIds: []})", 'issueUpdate(id: "ENG-1", input: $i)', "may not set labelIds"),
        ("", 'issueUpdate(id: "ENG-1", input: {teamId: "t", stateId: "s"})', "may not set stateId, teamId"),
        ("", 'issueUpdate(id: "ENG-3", input: {priority: 1})', "needs feedback"),
        ("", 'issueUpdate(id: "ENG-1", input: {parentId: "ENG-3"})', "needs feedback"),
        ("", 'issueUpdate(id: "ENG-4", input: {priority: 1})', "Automation Tracking"),
        ("", 'issueUpdate(id: "ENG-5", input: {priority: 1})', "agent/claimed"),
        ("", 'issueUpdate(id: "OPS-1", input: {priority: 1})', "outside tracker main"),
        ("", '... { issueRemoveLabel(id: "ENG-3", labelId: "<hold>") { success } } issueUpdate', "one field"),
    ],
)
async def test_no_mutation_bypasses_the_protocol(linear, head, field, message):
    workspace = linear.workspace
    group = workspace.add_label("Flow", group=True)
    ready, sibling = (workspace.add_label(name, parent=group)["id"] for name in (LABELS.ready, "later"))
    for label in (LABELS.hold, LABELS.tracking, LABELS.claimed):
        linear.create_issue("Another", label)
    workspace.create_issue(linear.person, teamId=workspace.add_team("OPS", "Operations")["id"], title="Elsewhere")
    query = f"mutation{head} {{ {field} {{ success }} }}"
    for name, label_id in {
        "hold": linear.ensure_label(LABELS.hold),
        "ready": ready,
        "READY": ready.upper(),
        "sibling": sibling,
    }.items():
        query = query.replace(f"<{name}>", label_id)
    async with open_tool(linear, "mutations") as call:
        with pytest.raises(BoardmateError, match=message):
            await call(query, given=ready)
    assert not any(request.is_write for request in linear.requests)


def load_sample(extra=""):
    text = SAMPLE.read_text().replace('team = "ENG"', f'team = "ENG"\n{extra}')
    return parse_settings(text, SAMPLE, {"LINEAR_API_KEY": "lin_api_example"}).trackers["main"]


def test_the_fleet_file_takes_one_project_or_several():
    assert load_sample('project_slug = "app-1a2b"').options.slugs == ["1a2b"]
    assert load_sample('projects = ["app-1a2b", "3c4d"]').options.slugs == ["1a2b", "3c4d"]
    with pytest.raises(SettingsError, match=r"trackers\.main\.projects must hold"):
        load_sample('projects = ""')


@pytest.mark.parametrize(("extra", "mounted"), [("", True), ('graphql = "off"', False)])
def test_the_pack_adds_the_tool_to_the_common_ones(extra, mounted):
    settings = load_sample(extra)
    (name,) = settings.tools
    names = [tool.name for tool in plugins.load_kind("tools", name)(name, settings)]
    assert "linear_comment" in names
    assert ("linear_graphql" in names) == mounted
