"""The local board and the real Backlog.md program edit the same tasks."""

import json

import pytest

from runtime.domain.model.items import Blocker, Change, Draft, Outline
from runtime.domain.model.labels import Labels
from runtime.domain.text.signature import parse_post
from tests.adapters.trackers.test_local import BoardFixture
from tests.adapters.trackers.test_local_backlog import fetch_item, sign_text
from tests.support.backlog import AWKWARD_TEXT, BacklogProgram


@pytest.mark.anyio
async def test_each_reads_and_keeps_what_the_other_wrote(tmp_path):
    program, board = BacklogProgram(tmp_path), BoardFixture(tmp_path / "backlog")
    title = "Add search: it's " + "very " * 20 + "fast"
    program.run_task_command("create", title, "-d", "Why.", "--ac", "Works", "-l", "agent/ready", "-a", "@boardmate")
    async with board.connect() as client:
        (item,) = (await board.read_feed(client)).items
        assert (item.title, item.labels, item.assignees) == (title, ("agent/ready",), ("boardmate",))
        assert item.body == "Why.\n\n## Acceptance Criteria\n\n- [ ] #1 Works"

        change = Change(add_labels=("agent/claimed",), state_type="started", remove_labels=("agent/ready",))
        (claim,) = (await client.comment_with(item.id, sign_text("Mine."), change, {}, Outline.of(item, []))).comments
        await client.edit_comment(item.id, claim.id, sign_text("Still mine."))
        await client.comment(item.id, AWKWARD_TEXT, "k")
        await client.create(Draft(title="[IMP] Status: dev (Cycle 1)", labels=(Labels().tracking,)), "k")
        child = await client.create(Draft(title='A "step": ü', body=f"{AWKWARD_TEXT}\n\n{sign_text('Go.')}"), "k")
        await client.link(child.id, "blocked-by", item.id)
        await client.add_child(item.id, child.id)
        before = (await client.read(item)).comments

        options = ["-t", "Renamed", "--notes", "Noted.", "--check-ac", "1", "--add-label", "ui"]
        program.run_task_command("edit", "1", *options, "--comment", "The second.")
        program.run_task_command("edit", "2", "--ac", "Tested", "--comment", "Fine.")
        thread = await client.read(item)
        assert [(each.id, each.body, each.position, each.updated_at) for each in thread.comments[:2]] == [
            (each.id, each.body, each.position, each.updated_at) for each in before
        ]
        assert [each.body for each in thread.comments[2:]] == ["The second."]
        assert (thread.item.title, thread.item.labels) == ("Renamed", ("agent/claimed", "ui"))
        assert thread.item.body.endswith("- [x] #1 Works\n\n## Implementation Notes\n\nNoted.")
        edited_child = await fetch_item(client, child.id)
        assert edited_child.body.startswith(AWKWARD_TEXT) and parse_post(edited_child.body).record.key == "k"

        await client.update(item, Change(state_type="completed", remove_labels=("agent/claimed", "ui")))
        shown = program.view_task("1")
        assert (shown["status"], shown["labels"], shown["implementationNotes"]) == ("Done", [], "Noted.")
        assert [comment["author"] for comment in shown["comments"]] == ["boardmate", "boardmate", None]
        listed = json.loads(program.run_task_command("list", "--json"))["tasks"]
        assert {task["id"]: (task["title"], task["parentTaskId"]) for task in listed} == {
            "TASK-1": ("Renamed", None),
            "TASK-2": ('A "step": ü', "TASK-1"),
        }
        assert (await fetch_item(client, child.id)).blocked_by == (Blocker("TASK-1", done=True),)
        assert (await board.read_feed(client)).removed == [] and board.problems == {}
