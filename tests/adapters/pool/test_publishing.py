"""The publish gate, submodules and Git LFS through a real runner, coordinator, Temporal and Gitea."""

from base64 import b64encode

import pytest

from tests.adapters.pool.test_runs import MODEL_KEY, wait_for_review
from tests.support import components
from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_finish, call_tool, run_shell, write_file
from tests.support.signing_keys import create_ssh_key
from tests.system.common import get_branch_name
from tests.system.test_publishing import Deployment


def test_a_runners_work_passes_both_gates(temporal, pooled_fleets, runners, repo, agent, tmp_path):
    components.find_program("git-lfs")
    fleet = pooled_fleets(temporal, agent.build_executor_table(env=["MODEL_KEY"]), limits={"retry_backoff": "100ms"})
    key, verify_options = create_ssh_key(tmp_path)
    fleet.tables["repos"]["app"]["commit"] = {"sign_off": True, "signing_key": key}
    fleet.write_fleet_file()
    deployment = Deployment(repo, agent, fleet, tmp_path / "person")
    deployment.create_base({"library": True})
    runners(fleet, "only", env={"MODEL_KEY": MODEL_KEY}).start(wait=False)
    number = deployment.offer_item(
        [
            run_shell("cat base.bin library/code.txt; echo $MODEL_KEY > key.txt"),
            write_file("new.bin", "weights\n"),
            call_finish(),
        ],
        [run_shell("rm key.txt"), write_file("token.txt", repo.tokens["bot"]), call_finish()],
        [run_shell("rm token.txt"), write_file(".gitlab-ci.yml", "stages: []\n"), call_finish()],
    )
    fleet.start()
    wait_until(lambda: "needs feedback" in repo.get_labels(number) and repo.list_comments(number, ".gitlab-ci.yml"))
    assert repo.list_branches() == {"main"} and not deployment.has_lfs_object("weights\n")
    repo.remove_label(number, "needs feedback")
    wait_for_review(repo, number)

    assert agent.list_events(number, "shell")[0]["output"] == "base weights\nlibrary code\n"
    assert "key.txt" in agent.list_tool_results(number, "finish")[0]["error"], "the runner's gate knows the model's key"
    assert "token.txt" in agent.list_prompts(number)[2]["text"], "the coordinator's gate knows the tracker's token"
    assert deployment.list_pushed_paths(number) == {"new.bin", ".gitlab-ci.yml"}
    assert deployment.has_lfs_object("weights\n")
    deployment.run_as_person(
        f"cd app; git fetch -q origin {get_branch_name(number)}; git {verify_options} verify-commit FETCH_HEAD"
    )
    commit = repo.call_api("GET", f"git/commits/{repo.get_head(get_branch_name(number))}")
    assert commit["author"]["login"] == "bot" and "Signed-off-by: bot" in commit["commit"]["message"]
    assert key.splitlines()[4] not in fleet.read_output()


@pytest.mark.soak
def test_a_runner_reviews_a_fork_on_request_and_fixes_it_when_offered(temporal, pooled_fleets, runners, repo, agent):
    fork = f"repos/teammate/{repo.owner}"
    repo.call_api("POST", "forks", {"name": repo.owner}, by="teammate")
    files = [
        {"operation": "create", "path": path, "content": b64encode(b"rows = 1\n").decode()}
        for path in ("parser.py", ".mcp.json")
    ]
    repo.gitea.call_api("POST", f"{fork}/contents", {"files": files}, by="teammate")
    number = repo.open_pull("teammate:main", "Add a parser")
    repo.call_api("PATCH", f"pulls/{number}", {"allow_maintainer_edit": True}, by="teammate")
    comments = [{"path": "parser.py", "line": 1, "body": "There are two."}]
    review = call_tool("submit_review", verdict="request_changes", body="One bug.", comments=comments)
    agent.set_plan(
        number,
        [run_shell("ls -A"), review, call_finish()],
        [write_file("parser.py", "rows = 2\n"), call_finish("Fixed.")],
    )
    fleet = pooled_fleets(temporal, repos={"setup": "touch installed"})
    runners(fleet, "only").start(wait=False)
    fleet.start()
    head = repo.call_api("GET", f"pulls/{number}")["head"]["sha"]
    repo.call_api("POST", f"pulls/{number}/requested_reviewers", {"reviewers": ["bot"]})
    wait_until(lambda: agent.list_tool_results(number, "finish"))
    (submitted,) = (each for each in repo.call_api("GET", f"pulls/{number}/reviews") if each["body"])
    assert (submitted["state"], submitted["commit_id"], submitted["comments_count"]) == ("REQUEST_CHANGES", head, 1)
    assert set(agent.list_events(number, "shell")[0]["output"].split()) == {".git", "README.md", "parser.py"}

    repo.add_labels(number, "agent/ready")
    wait_until(lambda: "agent/review" in repo.get_labels(number))
    first, second = (prompt["text"] for prompt in agent.list_prompts(number))
    assert "+rows = 1" in first and "There are two." in second
    fix, *older = repo.gitea.call_api("GET", f"{fork}/commits")
    assert ([file["filename"] for file in fix["files"]], older[0]["sha"]) == (["parser.py"], head)
    assert repo.list_branches() == {"main"} and [pull["title"] for pull in repo.list_pulls("all")] == ["Add a parser"]
    assert len(repo.list_comments(number)) == 2, "the claim and the summary"
