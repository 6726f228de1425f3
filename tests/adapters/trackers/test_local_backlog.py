import os
import random
import threading

import anyio
import pytest
import yaml

from adapters.trackers.local import Options, feed, provider
from adapters.trackers.local.backlog import locks
from runtime.domain.errors import Rejected, SettingsError, Unavailable
from runtime.domain.model.items import Attachment, Blocker, Change, Draft
from runtime.domain.model.labels import Labels
from runtime.domain.model.records import Record
from runtime.domain.ports.tracker import Connection
from runtime.domain.rules.claims import compute_rank
from runtime.domain.text.signature import parse_post, sign_post
from runtime.testing import conformance
from tests.adapters.trackers.test_local import BoardFixture, get_item_ids, start_watch
from tests.support.backlog import AWKWARD_TEXT, CONFIG, format_task
from tests.support.conformance import assert_conforms
from tests.support.file_events import drop_events

pytestmark = pytest.mark.anyio

SECTIONS = """## Description

<!-- SECTION:DESCRIPTION:BEGIN -->
Find items by title.

## Background
None.
<!-- SECTION:DESCRIPTION:END -->

## Acceptance Criteria
<!-- AC:BEGIN -->
- [ ] #1 Case is ignored
<!-- AC:END -->

## Implementation Notes

<!-- SECTION:NOTES:BEGIN -->
Use the index.
<!-- SECTION:NOTES:END -->

## Comments

<!-- COMMENTS:BEGIN -->
author: @ann
created: 2026-03-04 10:15
---
Soon, please.
---
<!-- COMMENTS:END -->

## Final Summary

<!-- SECTION:FINAL_SUMMARY:BEGIN -->
<!-- SECTION:FINAL_SUMMARY:END -->
"""
BODY = (
    "Find items by title.\n\n## Background\nNone.\n\n## Acceptance Criteria\n\n- [ ] #1 Case is ignored\n\n"
    "## Implementation Notes\n\nUse the index."
)
NOW = 1_800_000_030.25


class ProjectFixture(BoardFixture):
    def write_file(self, name, text):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    def write_task(self, number, body="", directory="tasks", **keys):
        return self.write_file(f"{directory}/task-{number} - Add-search.md", format_task(number, body, **keys))

    def list_files(self):
        return sorted(str(path.relative_to(self.path)) for path in self.path.rglob("*.md"))


@pytest.fixture
def project(tmp_path):
    project = ProjectFixture(tmp_path / "backlog")
    project.write_file("config.yml", CONFIG)
    return project


@pytest.fixture
async def client(project):
    async with project.connect(now=lambda: NOW) as client:
        yield client


async def fetch_item(client, item_id="TASK-4"):
    (item,) = await client.fetch([item_id])
    return item


async def read_comments(client):
    return (await client.read(await fetch_item(client))).comments


def read_keys(path):
    return yaml.safe_load(path.read_text().split("---\n")[1])


def sign_text(text):
    return sign_post(text, "imp", Record(key="k"), hidden=True, max_length=60_000)


@pytest.mark.parametrize("name", conformance.CHECKS)
async def test_conforms(project, name):
    async with project.connect() as client:
        await start_watch(client)
        result = await conformance.run(name, conformance.Subject(client, provider.traits))
    assert_conforms("local", result)
    assert "SubItems" not in result.detail


async def test_keys_and_sections_have_their_backlog_meaning(project, client):
    project.write_task(3, directory="completed", status="Done")
    keys = {"assignee": "\n  - '@ann'\n  - Bob Ross", "reporter": "@eve", "labels": "[ui]", "priority": "high"}
    project.write_task("004.01", SECTIONS, dependencies="[task-03, 9]", references="[src/a.py]", **keys)
    (item,) = (page := await project.read_feed(client)).items
    assert (item.id, item.identifier, item.title) == ("TASK-4.1", "TASK-004.01", "Add search")
    assert (item.state, item.state_type, item.priority, item.created_at) == ("To Do", "unstarted", 2, 1772618400)
    assert (item.labels, item.assignees) == (("ui",), ("ann", "Bob Ross"))
    assert item.blocked_by == (Blocker("TASK-3", done=True), Blocker("TASK-9"))
    assert item.body == BODY + "\n\n## References\n\n- src/a.py"
    assert [(comment.author, comment.body) for comment in page.comments] == [("ann", "Soon, please.")]
    assert list(project.problems.values()) == ["TASK-4.1 waits for TASK-9, which has no file."]
    assert await client.fetch(["task-04.1", "../config"]) == [item]


@pytest.mark.parametrize(
    ("files", "path", "expected_id"),
    [
        ({"backlog/config.yml": CONFIG}, "backlog/tasks", "TASK-4"),
        ({"backlog/config.yaml": "project_name: x\ntask_prefix: App\n"}, "backlog", "APP-4"),
        ({"backlog.config.yml": "project_name: x\ntask_prefix: app\nbacklog_directory: a/b\n"}, "a/b", "APP-4"),
        ({}, ".backlog", "APP-4"),
        ({}, "board", "APP-4"),
    ],
)
async def test_a_project_is_recognised_with_no_setting(tmp_path, files, path, expected_id):
    repository, board = ProjectFixture(tmp_path), BoardFixture(tmp_path / path)
    directory = path if path in ("board", "backlog/tasks") else f"{path}/tasks"
    task = {f"{directory}/{expected_id.title()} - Add-search.md": f"---\nid: {expected_id.lower()}\n---\n"}
    for name, text in (files | task | {f"{directory}/readme.md": "Tasks"}).items():
        repository.write_file(name, text)
    async with board.connect() as client:
        assert (get_item_ids(await board.read_feed(client)), board.problems) == ([expected_id], {})
    assert provider.recognise_directory(tmp_path, tmp_path) == (
        {"path": path.removesuffix("/tasks")} if files else None
    )


async def test_a_board_with_items_in_the_plain_format_keeps_it(project):
    project.write_task(4)
    project.write_file("BOARD-1.md", "---\ndependencies: {a: b}\nid_: 1\nordinal: 1\nOrdinal: 2\n---\n# Ours\n")
    async with project.connect() as client:
        assert (get_item_ids(await project.read_feed(client)), project.problems) == (["BOARD-1"], {})


async def test_configured_statuses_and_priorities_are_used_and_reloaded(project, client):
    statuses = ["Inbox", "Planned", "Coding", "QA", "Shipped", "Won't Do"]
    for number, status in enumerate([*statuses, "coding", "Parked"], 1):
        project.write_task(number, status=status, priority="Soon")
    await project.read_feed(client)
    project.write_file("config.yml", f"statuses: {statuses}\ndefault_status: Planned\npriorities: [Now, Soon]\n")
    items = {item.id: item for item in (await project.read_feed(client)).items}
    expected = ["unstarted", "unstarted", "started", "started", "completed", "canceled", "started", "backlog"]
    assert [items[f"TASK-{number}"].state_type for number in range(1, 9)] == expected
    assert (items["TASK-7"].state, items["TASK-7"].priority) == ("Coding", 2)
    moves = {"started": "Coding", "completed": "Shipped", "canceled": "Won't Do", "unstarted": "Planned"}
    for state_type, status in moves.items():
        assert (await client.update(items["TASK-1"], Change(state_type=state_type))).state == status
    assert (await client.update(items["TASK-1"], Change(state="qa"))).state == "QA"
    with pytest.raises(Rejected, match="use one of Inbox, Planned"):
        await client.update(items["TASK-1"], Change(state="In Review"))


async def test_an_unreadable_configuration_stops_the_board_and_removes_nothing(project, client):
    project.write_task(4)
    await project.read_feed(client)
    project.write_file("config.yml", "statuses: [To Do\n")
    with pytest.raises(Unavailable, match=r"config\.yml is not a valid"):
        await project.read_feed(client)
    with pytest.raises(SettingsError, match=r"config\.yml is not a valid"):
        await project.connect().__aenter__()
    project.write_file("config.yml", CONFIG)
    assert (await project.read_feed(client)).removed == []


async def test_the_ordinal_orders_offers_within_a_priority(project, client):
    for number, keys in enumerate([{}, {"ordinal": 2000}, {"ordinal": 1500.5}, {"priority": "low"}, {"ordinal": "x"}]):
        project.write_task(number, **keys)
    items = sorted(await client.candidates(), key=lambda item: compute_rank(item, Labels(), unblocks=False))
    assert [item.id for item in items] == ["TASK-3", "TASK-2", "TASK-1", "TASK-0", "TASK-4"]


@pytest.mark.parametrize("eol", ["\n", "\r\n"])
async def test_a_write_changes_only_the_edited_values(project, client, eol):
    text = format_task(4, SECTIONS, labels="\n  - agent/ready", estimate="3  # days", updated_date="'2026-03-05'")
    path = project.write_file("tasks/task-4 - Add-search.md", text.replace("\n", eol))
    item = await fetch_item(client)
    await client.update(item, Change(title=item.title, body=item.body, add_labels=("Agent/Ready",)))
    assert path.read_bytes().decode() == text.replace("\n", eol)
    change = Change(add_labels=("b",), assignees=("ann",), state_type="started", remove_labels=("agent/ready",))
    await client.update(item, change)
    await client.comment("TASK-4", "Claimed.", "k")
    created = "2027-01-15T08:00:30.250Z"
    for old, new in {
        "agent/ready": "b",
        "To Do": "In Progress",
        "assignee: []": 'assignee:\n  - "@ann"',
        "2026-03-05": "2027-01-15 08:00",
        "<!-- COMMENTS:END": f"\nauthor: boardmate\ncreated: {created}\n---\nClaimed.\n---\n<!-- COMMENTS:END",
    }.items():
        text = text.replace(old, new)
    assert path.read_bytes().decode() == text.replace("\n", eol)


@pytest.mark.parametrize("labels", ["a", "[a]", "a  # note", "\n- a", "# note\n  - a", "'a'", "\n  [a]"])
async def test_labels_are_always_written_as_a_list(project, client, labels):
    path = project.write_task(4, labels=labels, assignee="@ann")
    item = await fetch_item(client)
    for change, expected in (
        (Change(add_labels=("b: c",), assignees=("bob",)), ["a", "b: c"]),
        (Change(remove_labels=("a", "b: c")), []),
        (Change(add_labels=("d",)), ["d"]),
    ):
        await client.update(item, change)
        assert (read_keys(path)["labels"], read_keys(path)["assignee"]) == (expected, ["@bob"])


async def test_an_edited_body_is_distributed_over_the_sections(project, client):
    path = project.write_task(4, SECTIONS, references="[a.py]")
    item = await fetch_item(client)
    body = item.body.replace("by title", "by label").replace("[ ]", "[x]")
    assert (await client.update(item, Change(body=body))).body == body
    assert path.read_text().endswith("\n\n" + SECTIONS.replace("by title", "by label").replace("[ ]", "[x]"))
    with pytest.raises(Rejected, match="References"):
        await client.update(item, Change(body="Only this."))
    item = await client.update(item, Change(body=(body := "Only this.\n\n## References\n\n- a.py")))
    assert (item.body, item.comment_count, "AC:BEGIN" in path.read_text()) == (body, 1, False)


async def test_a_record_stays_valid_when_sections_are_added(project, client):
    item = await client.create(Draft(title="Step", body=sign_text("Do it.")), "k")
    (path,) = project.path.glob("tasks/*.md")
    path.write_text(path.read_text() + "\n## Acceptance Criteria\n<!-- AC:BEGIN -->\n- [ ] #1 Fast\n<!-- AC:END -->\n")
    post = parse_post((await fetch_item(client, item.id)).body)
    assert (post.text, post.record.key) == ("Do it.\n\n## Acceptance Criteria\n\n- [ ] #1 Fast", "k")


async def test_text_that_looks_like_structure_round_trips(project, client):
    project.write_task(4, "## Description\n\n```\nAn unclosed fence\n")
    lines, generator = [*AWKWARD_TEXT.splitlines(), "```", "<!--\\ AC:END -->", "##  Notes"], random.Random(1)
    bodies = [AWKWARD_TEXT, *("\n".join(["Start", *generator.choices(lines, k=8), "End"]) for _ in range(12))]
    for body in bodies:
        await client.comment("TASK-4", body, "k")
        assert (await client.create(Draft(title="New", body=body), "k")).body == body
    assert [comment.body for comment in await read_comments(client)] == bodies


@pytest.mark.parametrize("anchor", ["} -->\n", "-->\n---\n", "<!-- COMMENTS:END -->\n"])
async def test_a_typed_answer_is_a_comment_and_keeps_its_id(project, client, anchor):
    path = project.write_task(4)
    question = await client.comment("TASK-4", sign_text("Which?"), "k")
    path.write_text(path.read_text().replace(anchor, f"{anchor}The second.\n"))
    first, answer = await read_comments(client)
    assert (first, answer.author, answer.body) == (question, "person", "The second.")
    assert answer.created_at >= question.created_at and answer.position > question.position
    await client.comment("TASK-4", "Thanks.", "k")
    await client.delete_comment("TASK-4", question.id)
    assert [(each.id, each.body) for each in await read_comments(client)][:-1] == [(answer.id, "The second.")]
    assert (await fetch_item(client)).body == ""


async def test_answers_dated_to_the_minute_follow_their_question(project, client):
    path = project.write_task(4)
    question = await client.comment("TASK-4", "Which?", "k")
    answers = "".join(f"\ncreated: 2027-01-15 08:00\n---\n{text}\n---\n" for text in ("One.", "Two."))
    path.write_text(path.read_text().replace("<!-- COMMENTS:END", f"{answers}<!-- COMMENTS:END"))
    os.utime(path, (NOW + 5, NOW + 5))
    comments = await read_comments(client)
    assert [each.created_at for each in comments] == [question.created_at, NOW + 5, NOW + 5]
    assert (
        len({each.id for each in comments}) == 3 and comments[0].position < comments[1].position < comments[2].position
    )


async def test_a_project_of_release_2_keeps_its_style(project, client):
    project.write_file("config.yml", CONFIG + "backlog_data_version: v2.2.0\n")
    path = project.write_task(4)
    for text in ("One.", "Two."):
        await client.comment("TASK-4", text, "k")
    assert read_keys(path)["updated_date"] == "2027-01-15T08:00:30Z"
    assert all(f"Z\n\n---\n\n{text}\n\n---\n" in path.read_text() for text in ("One.", "Two."))


async def test_comments_in_the_enclosed_format_are_kept(project, client):
    block = "<!-- COMMENT:BEGIN -->\nindex: 1\nauthor: ann\ncreated: 2026-03-04 10:15\n\nHi.\n<!-- COMMENT:END -->"
    project.write_task(4, f"## Comments\n\n<!-- COMMENTS:BEGIN -->\n{block}\n<!-- COMMENTS:END -->\n")
    await client.comment("TASK-4", "Hello.", "k")
    assert [(each.author, each.body) for each in await read_comments(client)] == [
        ("ann", "Hi."),
        ("boardmate", "Hello."),
    ]


@pytest.mark.parametrize("is_watched", [True, False])
async def test_a_task_keeps_its_id_when_its_file_moves(project, monkeypatch, is_watched):
    monkeypatch.setattr(feed, "SAVE_TIMEOUT", 0)
    path = project.write_task(4, SECTIONS)
    async with project.connect() as client:
        if is_watched:
            await start_watch(client)
        await project.read_feed(client)
        for name, state in (("tasks/task-4 - Find.md", "To Do"), ("archive/tasks/task-4 - Find.md", "Archived")):
            (project.path / name).parent.mkdir(parents=True, exist_ok=True)
            path = path.rename(project.path / name)
            page = await project.read_feed(client)
            assert ([(item.id, item.state) for item in page.items], page.comments) == ([("TASK-4", state)], [])
    (project.path / "completed").mkdir()
    path = path.rename(project.path / "completed/task-4 - Find.md")
    async with project.connect() as restarted:
        assert [item.state_type for item in (await project.read_feed(restarted)).items] == ["completed"]
        (project.path / "drafts").mkdir()
        path.rename(project.path / "drafts/draft-1 - Find.md")
        assert (await project.read_feed(restarted)).removed == ["TASK-4"]
    assert project.problems == {}


async def test_a_write_follows_a_rename_whose_event_has_not_arrived(project, monkeypatch):
    path = project.write_task(4)
    drop_events(monkeypatch, path.parent)
    async with project.connect() as client:
        await start_watch(client)
        await project.read_feed(client)
        path = path.rename(path.with_name("task-4 - Find.md"))
        await client.comment("TASK-4", "Ours", "k")
    assert project.list_files() == ["tasks/task-4 - Find.md"] and "Ours" in path.read_text()


async def test_canceling_archives_and_reopening_restores(project, client):
    project.write_task(4, status="Done")
    item = await fetch_item(client)
    for change, state_type, expected in (
        (Change(state_type="canceled"), "canceled", "archive/tasks/task-4 - Add-search.md"),
        (Change(state_type="unstarted"), "unstarted", "tasks/task-4 - Add-search.md"),
        (Change(title="It's ../a: b?"), "unstarted", "tasks/task-4 - Its-..-a-b.md"),
    ):
        for _ in range(2):
            assert ((await client.update(item, change)).state_type, project.list_files()) == (state_type, [expected])


async def test_a_blocker_is_removed_however_it_is_spelled(project, client):
    project.write_task(4, dependencies="[task-007, TASK-8, elsewhere]")
    for blocker_id in ("TASK-7", "TASK-7", "ELSEWHERE"):
        await client.remove_blocker("TASK-4", blocker_id)
    assert [blocker.id for blocker in (await fetch_item(client)).blocked_by] == ["TASK-8"]


async def test_new_tasks_get_unused_ids_and_status_issues_stay_off_the_board(project, client):
    project.write_file("config.yml", CONFIG + "zero_padded_ids: 3\n")
    project.write_task(3, directory="completed", status="Done")
    project.write_task("7.2", directory="archive/tasks")
    status = await client.create(Draft(title="[IMP] Status: dev (Cycle 1)", labels=(Labels().tracking,)), "k")
    assert (await client.update(status, Change(state_type="canceled"))).state_type == "canceled"
    async with anyio.create_task_group() as group:
        for title in "ABC":
            group.start_soon(client.create, Draft(title=title), "k")
    assert [name[:14] for name in project.list_files()[3:]] == ["tasks/task-008", "tasks/task-009", "tasks/task-010"]
    assert project.list_files()[1] == "boardmate/status_1 - IMP-Status-dev-Cycle-1.md"
    assert (project.path / "boardmate/.gitignore").read_text() == "*\n"
    await client.link("TASK-8", "blocks", "TASK-9")
    await client.add_child("TASK-10", "TASK-9")
    keys = read_keys(next(project.path.glob("tasks/task-009*")))
    assert (keys["id"], keys["dependencies"], keys["parent_task_id"]) == ("TASK-009", ["TASK-008"], "TASK-010")
    with pytest.raises(Rejected, match="status issue"):
        await client.link("TASK-9", "blocked-by", status.id)


async def test_an_archived_id_that_was_reused_means_the_new_task(project, client):
    project.write_task(4, directory="archive/tasks")
    project.write_task(4, title="New", dependencies="[DRAFT-1]")
    (item,) = (await project.read_feed(client)).items
    assert (item.title, item.blocked_by, project.problems) == ("New", (Blocker("DRAFT-1"),), {})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_task(5), "has the id 'TASK-5', but its name says TASK-4"),
        ("# Add search\n", "no front matter"),
        ("---\ntitle: x\n---\n", "no `id`"),
        (format_task(4, dependencies="[{a: b}]"), "not a list of task ids"),
        (format_task(4, SECTIONS.replace("<!-- COMMENTS:END -->", "")), "without its counterpart"),
        (None, "same id as tasks/task-4 - Add-search.md"),
    ],
    ids=range(6),
)
async def test_a_malformed_task_is_reported_and_not_modified(project, client, monkeypatch, text, cause):
    monkeypatch.setattr(feed, "SAVE_TIMEOUT", 0)
    monkeypatch.setattr("adapters.trackers.local.client.SAVE_TIMEOUT", 0)
    path = project.write_file("tasks/task-4 - Add-search.md", text or format_task(4))
    if text is None:
        project.write_task("04")
    before = path.read_bytes()
    assert get_item_ids(await project.read_feed(client)) == []
    assert project.problems["TASK-4.md"].startswith("tasks/task-") and cause in project.problems["TASK-4.md"]
    with pytest.raises(Unavailable):
        await client.comment("TASK-4", "Hello", "k")
    assert path.read_bytes() == before


async def test_a_write_waits_for_the_lock_of_backlog_and_removes_a_stale_one(project, client):
    path = project.write_task("04")
    (lock := project.path / ".locks/task-task-04").mkdir(parents=True)

    def save_and_unlock():
        path.write_text(format_task("04", title="Edited"))
        lock.rmdir()

    (timer := threading.Timer(0.1, save_and_unlock)).start()
    await client.comment("TASK-4", "Ours", "k")
    timer.join()
    lock.mkdir()
    os.utime(lock, (0, lock.stat().st_mtime - locks.STALE_AGE - 1))
    await client.comment("TASK-4", "Again", "k")
    item = await fetch_item(client)
    assert (item.title, item.comment_count, os.listdir(lock.parent)) == ("Edited", 2, [])


@pytest.mark.parametrize(
    ("config", "directory", "rule"), [(CONFIG, "tasks/", "task-7 - Title"), ("", "", "BOARD-7.md")]
)
async def test_a_directory_of_ignored_files_is_one_problem(project, config, directory, rule):
    project.write_file("config.yml", config) if config else (project.path / "config.yml").unlink()
    paths = [project.write_file(f"{directory}{name}", "# Text\n") for name in ("b.txt", "login.md", "README.md", ".x")]
    async with project.connect() as client:
        await client.create(Draft(title="[IMP] Status: dev (Cycle 1)", labels=(Labels().tracking,)), "k")
        await project.read_feed(client)
        (message,) = project.problems.values()
        assert "has no work item: 2 files, such as 'login.md', are ignored" in message and rule in message
        await client.create(Draft(title="Work"), "k")
        paths[1].unlink()
        await project.read_feed(client)
        assert project.problems == {}


@pytest.mark.parametrize("link", ["assets/a b.png", "/assets/a b.png", "../assets/a b.png", "backlog/assets/a b.png"])
async def test_an_asset_is_an_attachment(project, client, link):
    project.write_file("assets/a b.png", "image")
    project.write_task(4, f"![screen]({link.replace(' ', '%20')}) [config](../config.yml) [code](src/a.py)")
    (attachment,) = await client.list_attachments(await fetch_item(client), [])
    assert (attachment.name, attachment.size, await client.download_attachment(attachment, 5)) == (
        "a b.png",
        5,
        b"image",
    )


async def test_attachments_stay_inside_the_boards_directory(tmp_path):
    board = ProjectFixture(tmp_path / "board")
    for name in ("logs/crash.log", "b.png", ".env", "../outside/secret"):
        board.write_file(name, name)
    (board.path / "link").symlink_to("../outside/secret")
    (board.path / "linked").symlink_to("../outside")
    os.mkfifo(board.path / "pipe")
    refused = ["link", "linked/secret", "pipe"]
    omitted = ["../outside/secret", "%2e%2e/outside/secret", f"{tmp_path}/outside/secret", ".env", "logs", "//h/b.png"]
    links = " ".join(f"[x]({link})" for link in ["./logs/crash.log", *refused, *omitted, "a%00"])
    board.write_item(1, f"# T\n\n{links} `[x](b.png)`\n\n## Comments\n\n<img src='b.png'>\n")
    async with board.connect() as client:
        thread = await client.read(await fetch_item(client, "BOARD-1"))
        log, *others, image = await client.list_attachments(thread.item, thread.comments)
        assert [each.download_url for each in others] == refused
        assert (image.comment_id, await client.download_attachment(log, 99)) == ("p1", b"logs/crash.log")
        forged = Attachment(url="x", name="x", download_url="../outside/secret")
        causes = ["symbolic link", "symbolic link", "not a regular file", "larger than 3 bytes", "not in the board"]
        for attachment, cause in zip([*others, log, forged], causes, strict=True):
            with pytest.raises(Rejected, match=cause):
                await client.download_attachment(attachment, 3)
        os.utime(board.path / "b.png", (1, 1))
        assert (await client.list_attachments(thread.item, thread.comments))[-1].url != image.url
    async with provider.connect(Connection(name="main", options=Options(path="."), folder=board.path)) as client:
        assert await client.list_attachments(thread.item, thread.comments) == []
