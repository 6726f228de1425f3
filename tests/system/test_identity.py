"""Real processes and a real Gitea, when state and board no longer match: a copy, a move, a restore, a rename."""

import shutil
import signal
import time

import pytest

from tests.support.fleets import build_tracker_table, wait_until
from tests.support.gitea import Repo, run_gitea
from tests.support.scripted_agent import call_finish, call_tool, wait_for_file
from tests.system.common import (
    LOCAL_TRACKER,
    is_alive,
    is_done,
    list_log_events,
    list_summaries,
    read_front_matter,
    write_board_item,
)
from tests.system.test_stored import RELEASES, restore_release


@pytest.mark.soak
def test_copied_state_directory_is_a_standby_and_a_moved_one_recovers_immediately(fleets, agent, tmp_path):
    original = fleets(LOCAL_TRACKER, agent.build_executor_table())
    item = write_board_item(original, 1)
    agent.set_plan("BOARD-1", [wait_for_file(tmp_path / "never")], [call_finish()])
    original.start()
    (prompt,) = wait_until(lambda: agent.list_prompts("BOARD-1"))

    copy = fleets(LOCAL_TRACKER | {"path": str(item.parent)}, agent.build_executor_table())
    shutil.copytree(original.directory / ".boardmate", copy.directory / ".boardmate")
    for _ in range(2):  # its second start must not kill the original's agent either
        copy.start()
        wait_until(lambda: "a copy of this state directory" in copy.read_output())
        copy.stop()
    assert is_alive(prompt["pid"]) and len(agent.list_prompts()) == 1

    original.kill()
    original.directory = original.directory.rename(tmp_path / "moved")
    original.start()
    wait_until(lambda: is_done(original.directory / "board/BOARD-1.md"))
    assert not is_alive(prompt["pid"])


def test_parked_item_resumes_when_its_file_is_checked_out_again(fleets, agent):
    fleet = fleets(LOCAL_TRACKER, agent.build_executor_table())
    item = write_board_item(fleet, 1)
    unclaimed = item.read_text().replace("agent/ready", "")
    agent.set_plan("BOARD-1", [call_tool("ask", question="Which one?")], [call_finish()])
    fleet.start()
    wait_until(lambda: "agent/needs-input" in read_front_matter(item) and '"state":"waiting"' in item.read_text())
    parked = item.read_text()
    item.write_text(unclaimed)
    wait_until(lambda: "`agent/claimed` was removed" in fleet.read_output())
    for run_count in (2, 3):  # first the comments had been deleted, and then the claim had been released
        time.sleep(1)
        item.write_text(parked)
        wait_until(lambda count=run_count: fleet.read_output().count("its question is still open") == count - 1, 20)
        item.write_text(f"{item.read_text()}\nThe first one.\n")
        wait_until(lambda: is_done(item) and '"state":"released"' in item.read_text(), 20)
        assert len(agent.list_prompts()) == run_count


def test_saving_an_older_version_of_the_claim_does_not_stop_the_run(fleets, agent, tmp_path):
    fleet = fleets(LOCAL_TRACKER, agent.build_executor_table(), limits={"lease": "9s"})
    item = write_board_item(fleet, 1)
    agent.set_plan("BOARD-1", [wait_for_file(tmp_path / "go"), call_finish(), call_finish()])
    fleet.start()
    wait_until(agent.list_prompts)
    editor_buffer = item.read_text()
    wait_until(lambda: item.read_text() != editor_buffer)
    item.write_text(editor_buffer.replace("# A task", "# Another title"))
    time.sleep(1)
    (tmp_path / "go").touch()
    wait_until(lambda: is_done(item))
    assert len(agent.list_prompts()) == 1 and "released" not in fleet.read_output()


def test_state_of_the_release_is_not_applied_to_another_board(fleets, agent):
    fleet = fleets(LOCAL_TRACKER | {"path": "other"}, agent.build_executor_table())
    restore_release(RELEASES[0], fleet.directory)
    (other := fleet.directory / "other/BOARD-3.md").parent.mkdir()
    other.write_text("# Checkout is broken\n")
    assert fleet.start(wait=False).process.wait(60) == 2
    assert "(jobs: 2, queued writes: 1)" in fleet.read_output()
    assert [path.read_text() for path in other.parent.iterdir()] == ["# Checkout is broken\n"]

    fleet.tables["trackers"]["main"] = LOCAL_TRACKER
    fleet.write_fleet_file()
    fleet.start()
    wait_until(lambda: "Ask billing first." in (fleet.directory / "board/BOARD-3.md").read_text())
    assert "agent/needs-input" in read_front_matter(fleet.directory / "board/BOARD-2.md")


def test_gitea_is_restored_from_a_backup(fleets, agent, tmp_path):
    with run_gitea() as gitea:
        repo = Repo(gitea)
        discussion = repo.create_issue("Just talk")
        repo.get_label_id("agent/ready")
        agent.set_plan(discussion, [call_finish("First answer.")], [call_finish("Second answer.")])
        with gitea.pause_server() as home:
            shutil.copytree(home / "data", tmp_path / "backup")
        fleet = fleets(build_tracker_table(repo), agent.build_executor_table()).start()
        (status,) = wait_until(lambda: repo.list_issues(title="Status"))
        lost = repo.create_ready_issue("Lost in the restore")
        agent.set_plan(lost, [wait_for_file(tmp_path / "never")])
        (prompt,) = wait_until(lambda: agent.list_prompts(lost))
        lost_comment = repo.add_comment(discussion, "/imp first question")
        wait_until(lambda: repo.list_comments(discussion, "First answer."))
        wait_until(lambda: 'outbox_depth{tracker="main"} 0' in fleet.fetch_path("/metrics").text)
        time.sleep(1)  # only Gitea's timestamps, in whole seconds, distinguish a new comment from an edit

        fleet.process.send_signal(signal.SIGSTOP)  # so that people use the restored server before the fleet does
        with gitea.pause_server() as home:
            shutil.rmtree(home / "data")
            shutil.copytree(tmp_path / "backup", home / "data")
        reused_numbers = [repo.create_issue("Checkout is broken", body="Steps.") for _ in range(2)]
        assert reused_numbers == [status["number"], lost]
        filler = repo.create_issue("Takes up comment ids")
        while repo.add_comment(filler, "Filler.") < lost_comment - 1:
            pass
        assert repo.add_comment(discussion, "/imp second question") == lost_comment
        offered = repo.create_ready_issue()
        agent.set_plan(offered, [call_finish()])
        fleet.process.send_signal(signal.SIGCONT)

        wait_until(lambda: repo.list_comments(discussion, "Second answer.") and repo.is_closed(offered))
        wait_until(lambda: "was restored" in fleet.read_output() and not is_alive(prompt["pid"]))
        wait_until(lambda: repo.list_issues(title="Status"))
        fleet.stop()
        assert list_log_events(fleet, "error") == []
        for issue in map(repo.get_issue, reused_numbers):
            assert (issue["body"], issue["state"], issue["comments"], issue["labels"]) == ("Steps.", "open", 0, [])
        assert set(repo.list_comments(filler)) == {"Filler."}
        assert len(repo.list_issues("closed", "Status")) == 1


def test_renamed_repository_replaced_label_and_revoked_token(fleets, repo, agent, tmp_path):
    gitea, working, held = repo.gitea, repo.create_ready_issue(), repo.create_ready_issue("Held", ["needs feedback"])
    agent.set_plan(
        working, [wait_for_file(tmp_path / "go"), call_tool("forgejo_comment", body="A remark."), call_finish()]
    )
    token = gitea.create_token("bot")
    fleet = fleets(build_tracker_table(repo, api_key=token), agent.build_executor_table()).start()
    wait_until(lambda: agent.list_prompts(working))

    repo.call_api("DELETE", f"labels/{repo.get_label_id('needs feedback')}", by="admin")
    repo.create_label("needs feedback")
    repo.add_comment(held, "Any news?")
    wait_until(lambda: "needs feedback" in repo.get_labels(held))

    repo.call_api("PATCH", "", {"name": "renamed"}, by="admin")
    repo.name = f"{repo.owner}/renamed"
    (tmp_path / "go").touch()
    wait_until(lambda: repo.is_closed(working))
    assert (
        len(list_summaries(repo, working))
        == len(repo.list_comments(working, "A remark."))
        == len(agent.list_prompts())
        == 1
    )
    assert any(f"has moved to {repo.name}" in line for line in list_log_events(fleet, "warning"))

    gitea.revoke_token("bot", token)
    wait_until(lambda: "Needs you: The tracker main refuses" in fleet.read_output())
    assert fleet.fetch_path("/readyz").status_code == 503
    fleet.stop()

    fleet.tables["trackers"]["main"] = build_tracker_table(repo)
    fleet.write_fleet_file()
    fleet.start()
    wait_until(lambda: repo.list_issues(title="(Cycle 2)"))
    assert "earlier board" not in fleet.read_output() and len(agent.list_prompts()) == 1
