"""Trust in labels, files and restricted comments, and sub-tasks: on Cloud, on Data Center and through MCP."""

import pytest

from adapters.trackers.jira.restrictions import WITHHELD_TEXT
from runtime.domain.errors import Rejected
from runtime.domain.model.items import Draft
from runtime.domain.rules.label_trust import find_labeller
from runtime.testing.scripted import Script
from tests.adapters.scenarios.runner import start_fleet
from tests.support.fakes import jira
from tests.support.fakes.jira.clients import connect
from tests.support.fakes.jira.state import CUSTOMER, READER, REVIEWER, TEAMMATE

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["cloud", "data center", "mcp"])
def site(request):
    is_data_center = request.param == "data center"
    with jira.open_data_center_driver() if is_data_center else jira.open_driver(mcp=request.param == "mcp") as site:
        yield site
    assert not site.violations


def add_comment_with_file(site, issue, name, by):
    """Post a comment that shows the file `name`. For None, Cloud's comment does not name its file."""
    media = {"type": "media", "attrs": {"id": "1", "type": "file", "alt": name}}
    document = {"type": "doc", "version": 1, "content": [{"type": "mediaGroup", "content": [media]}]}
    return site.state.add_comment(issue, f"[^{name}]" if isinstance(site, jira.DataCenterDriver) else document, by)


async def test_an_untrusted_accounts_labels_start_no_run(site, tmp_path):
    script = Script()
    at_creation = site.state.create_issue("Labelled on the create screen", "agent/ready", by=READER)
    later = site.state.create_issue("Labelled later", by=READER)
    site.state.update_issue(later, by=READER, labels=["agent/ready"])
    accepted = site.state.create_issue("Offered by the reviewer", by=READER)
    site.state.update_issue(accepted, labels=["agent/ready"])
    async with start_fleet(tmp_path, site.tracker, script) as fleet:
        await fleet.wait_until(lambda: site.is_done(accepted["key"]))
        await fleet.wait_until_idle()
    assert (len(script.turns), at_creation["comments"], later["comments"]) == (1, [], [])


async def test_the_history_shows_who_applied_a_repository_label(site):
    issue = site.state.create_issue("Work", "repo:secrets", by=READER)
    site.state.update_issue(issue, labels=["repo:secrets", "agent/ready"])
    site.state.update_issue(issue, by=READER, labels=["repo:secrets", "agent/ready", "repo:keys"])
    async with connect(site) as client:
        thread = await client.read((await client.fetch([issue["id"]]))[0])
    author, reviewer = thread.item.author, site.tracker["reviewer"]
    assert [find_labeller(thread.item, thread.events, label) for label in thread.item.labels] == [
        author,
        reviewer,
        author,
    ]


async def test_only_the_files_of_trusted_texts_and_accounts_are_listed_and_downloaded(site):
    issue = site.state.create_issue("Crash", by=READER)
    site.state.attach_file(issue, "report.txt", b"by the author", READER)
    site.state.attach_file(issue, "design.pdf", b"by the reviewer")
    site.state.attach_file(issue, "patch.diff", b"by an editor", TEAMMATE)
    site.state.attach_file(issue, "orders.txt", b"by an outsider", CUSTOMER)
    site.state.attach_file(issue, "more.txt", b"in an untrusted comment", READER)
    add_comment_with_file(site, issue, "more.txt", READER)
    site.state.attach_file(issue, "my_log (1)*.txt", b"in a trusted comment")
    trusted_id = add_comment_with_file(site, issue, "my_log (1)*.txt", REVIEWER)["id"]
    site.state.attach_file(issue, "my_log (1)*.txt", b"with the same name", CUSTOMER)
    async with connect(site) as client:
        thread = await client.read((await client.fetch([issue["id"]]))[0])
        listed = await client.list_attachments(thread.item, thread.comments[1:])
        contents = [(each.comment_id, await client.download_attachment(each, 100)) for each in listed]
        with pytest.raises(Rejected, match="more than 5 bytes"):
            await client.download_attachment(listed[0], 5)
    by_editor = [] if site.mcp_proxy else [(None, b"by an editor")]  # the MCP server does not report permissions
    assert contents == [
        (None, b"by the author"),
        (None, b"by the reviewer"),
        *by_editor,
        (trusted_id, b"in a trusted comment"),
    ]
    assert b"orders" not in bytes(thread.item.raw)


async def test_an_unnamed_file_belongs_to_its_uploaders_comment_and_an_issue_without_files_costs_no_request():
    site = jira.TrackerDriver()
    issue = site.state.create_issue("Crash")
    async with connect(site) as client:
        (item,) = await client.fetch([issue["id"]])
        site.requests.clear()
        assert await client.list_attachments(item, []) == [] and not site.requests
        site.state.attach_file(issue, "a.log", b"a")
        comment_id = add_comment_with_file(site, issue, None, REVIEWER)["id"]
        (attachment,) = await client.list_attachments(item, (await client.read(item)).comments)
        assert (attachment.name, attachment.comment_id) == ("a.log", comment_id)
        site.server.inject_fault("GET", "/attachment/content/", 200, b"<html>Sign in</html>")
        with pytest.raises(Rejected, match="sent 20 bytes, but the file has 1"):
            await client.download_attachment(attachment, 100)


async def test_a_restricted_comment_is_read_only_if_the_fleets_comments_have_its_restriction(site):
    developers, signed = {"type": "role", "value": "Developers"}, 'Mine\n\n— 🤖 /imp `boardmate:1 {"key":"k"}`'
    issue = site.state.create_issue("Work")
    site.state.add_comment(issue, "For developers", visibility=developers)
    site.state.add_comment(issue, "For lawyers", visibility={"type": "group", "value": "legal"})
    async with connect(site, comment_visibility=developers) as client:
        (item,) = await client.fetch([issue["id"]])
        await client.edit_comment(item.id, (await client.comment(item.id, "Draft", "k")).id, signed)
        assert issue["comments"][-1]["visibility"] == developers
        assert [each.body for each in (await client.read(item)).comments] == ["For developers", WITHHELD_TEXT, signed]
    async with connect(site) as client:
        assert [each.body for each in (await client.read(item)).comments] == [WITHHELD_TEXT, WITHHELD_TEXT, signed]


async def test_a_step_is_a_subtask_only_of_a_standard_issue(site):
    story, epic = (site.state.create_issue("Plan", issuetype=name)["id"] for name in ("Task", "Epic"))
    async with connect(site, subtask_type="Subtask") as client:
        await client.check()
        subtask = await client.create(Draft(title="Step", parent_id=story), "a")
        await client.add_child(story, subtask.id)
        below_epic = await client.create(Draft(title="Step", parent_id=epic), "b")
        await client.add_child(epic, below_epic.id)
        nested = await client.create(Draft(title="Step", parent_id=subtask.id), "c")
    issues = [site.state.issues[item.id] for item in (subtask, below_epic, nested)]
    assert [(each["issuetype"], each["parent"]) for each in issues] == [
        ("Subtask", story),
        ("Task", epic),
        ("Task", None),
    ]
    assert len(site.state.issues) == 5
