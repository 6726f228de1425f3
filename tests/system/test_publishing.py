"""The publish gate in a whole fleet, on a real Gitea, with the agent in the default sandbox."""

import base64
import hashlib
import os
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import components
from tests.support.fleets import FleetProcess, build_repos_table, build_tracker_table, wait_until
from tests.support.gitea import Repo
from tests.support.sandbox import require_bubblewrap
from tests.support.scripted_agent import ScriptedAgent, call_finish, run_shell, write_file
from tests.system.common import SHORT_BACKOFF, get_branch_name, list_summaries

HOLD_LABEL = "needs feedback"
INSTALL_HOOK = """
mkdir -p .git/hooks
cat > .git/hooks/pre-commit <<'END'
#!/bin/sh
for name in .env draft.txt; do
    if git diff --cached --name-only --diff-filter=A | grep -qxF $name; then echo "Policy 7 forbids $name"; exit 1; fi
done
END
chmod +x .git/hooks/pre-commit
"""


@dataclass
class Deployment:
    """A fleet on a private repository that has an LFS file and two private submodules, and a person's clone."""

    repo: Repo
    agent: ScriptedAgent
    fleet: FleetProcess
    home: Path

    def run_as_person(self, script):
        """Run `script` in the person's home directory, with the repository's address in `$URL`."""
        url = self.repo.clone_url.replace("://", f"://reviewer:{self.repo.tokens['reviewer']}@")
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "GIT_CONFIG_NOSYSTEM": "1", "URL": url}
        result = subprocess.run(["sh", "-ec", script], cwd=self.home, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create_base(self, submodules):
        """Push an LFS file, and a submodule for each name in `submodules`, whose value says if its URL is relative."""
        self.home.mkdir()
        self.run_as_person(f"""
            git config --global user.name Person; git config --global user.email person@example.org
            git lfs install --skip-repo
            git clone -q "$URL" app; cd app
            git lfs track '*.bin'; echo 'base weights' > base.bin
            {"".join(create_submodule(self.repo.gitea, *entry) for entry in submodules.items())}
            git add .gitattributes .gitmodules base.bin; git commit -qm 'Add LFS and submodules'; git push -q
        """)

    def read_log(self, number, options):
        """Return `git log options` for the commits that the item's remote branch adds to the base."""
        return self.run_as_person(
            f"cd app; git fetch -q; git log {options} origin/main..origin/{get_branch_name(number)}"
        )

    def list_pushed_paths(self, number):
        return set(self.read_log(number, "--name-only --format=").split())

    def offer_item(self, *turns):
        number = self.repo.create_issue()
        self.agent.set_plan(number, *turns)
        self.repo.add_labels(number, "agent/ready")
        return number

    def wait_for_review(self, number, round_count=1):
        """Return the number of the item's pull request."""
        repo = self.repo
        wait_until(
            lambda: len(list_summaries(repo, number)) == round_count and "agent/review" in repo.get_labels(number), 60
        )
        return next(pull["number"] for pull in repo.list_pulls() if pull["head"]["ref"] == get_branch_name(number))

    def wait_for_hold(self, number, path, hold_count):
        repo = self.repo
        wait_until(
            lambda: HOLD_LABEL in repo.get_labels(number) and len(repo.list_comments(number, path)) >= hold_count, 60
        )

    def read_feedback(self, number):
        """Return what the fleet told the agent: the results of `finish`, and each prompt but the first."""
        prompts = [prompt["text"] for prompt in self.agent.list_prompts(number)[1:]]
        return "\n".join([*map(str, self.agent.list_tool_results(number, "finish")), *prompts])

    def has_lfs_object(self, text):
        pointer = {"oid": hashlib.sha256(text.encode()).hexdigest(), "size": len(text)}
        response = self.repo.gitea.http.post(
            f"/{self.repo.name}.git/info/lfs/objects/batch",
            json={"operation": "download", "objects": [pointer]},
            headers=dict.fromkeys(("Accept", "Content-Type"), "application/vnd.git-lfs+json"),
            auth=("reviewer", self.repo.tokens["reviewer"]),
        )
        return "error" not in response.raise_for_status().json()["objects"][0]


def make_sandboxed_agent(directory):
    require_bubblewrap()
    return ScriptedAgent(directory / "agent", log_directory=directory)


def create_submodule(gitea, name, is_relative):
    """Create a private repository, and return the shell commands that stage it as the submodule `name`."""
    library = Repo(gitea, private=True)
    commit = library.commit_file("code.txt", f"{name} code\n")
    url = f"../../{library.name}.git" if is_relative else library.clone_url
    return f"""
        git config -f .gitmodules submodule.{name}.path {name}
        git config -f .gitmodules submodule.{name}.url {url}
        git update-index --add --cacheinfo 160000,{commit},{name}
    """


@pytest.fixture(scope="module")
def shared_deployment(gitea, tmp_path_factory):
    components.find_program("git-lfs")
    directory, repo = tmp_path_factory.mktemp("publishing"), Repo(gitea, private=True)
    agent = make_sandboxed_agent(directory)
    tables = {"repos": build_repos_table(repo, hooks={"after_create": INSTALL_HOOK}), "limits": SHORT_BACKOFF}
    fleet = FleetProcess(
        directory / "fleet", build_tracker_table(repo), agent.build_executor_table("bubblewrap"), **tables
    )
    deployment = Deployment(repo, agent, fleet, directory / "person")
    deployment.create_base({"relative": True, "absolute": False})
    try:
        fleet.start()
        yield deployment
        fleet.stop()
    finally:
        fleet.kill()


@pytest.fixture
def deployment(shared_deployment):
    """The tests share one fleet, and each uses an item of its own."""
    yield shared_deployment
    print(shared_deployment.fleet.read_output()[-6000:])


@pytest.mark.soak
def test_lfs_files_are_checked_out_and_uploaded(deployment):
    number = deployment.offer_item([run_shell("cat base.bin"), write_file("new.bin", "new weights\n"), call_finish()])
    deployment.wait_for_review(number)

    assert deployment.agent.list_events(number, "shell")[0]["output"] == "base weights\n"
    assert deployment.list_pushed_paths(number) == {"new.bin"}
    deployment.run_as_person(f'git clone -q --branch {get_branch_name(number)} "$URL" download')
    assert deployment.run_as_person("git -C download cat-file blob HEAD:new.bin").startswith("version https://git-lfs")
    assert (deployment.home / "download/new.bin").read_text() == "new weights\n"


def test_a_secret_in_an_lfs_file_is_not_uploaded(deployment):
    secret_text = f"token = {deployment.repo.tokens['bot']}\n"
    number = deployment.offer_item(
        [write_file("dump.bin", secret_text), call_finish()],
        [run_shell("git add -A; git commit -m Add; git rm dump.bin; git commit -m Remove"), call_finish()],
        [
            run_shell("git reset --hard $(git merge-base HEAD origin/main)"),
            write_file("clean.bin", "no secret\n"),
            call_finish(),
        ],
    )
    deployment.wait_for_review(number)

    assert not deployment.has_lfs_object(secret_text)
    assert deployment.has_lfs_object("no secret\n")
    assert deployment.list_pushed_paths(number) == {"clean.bin"}
    assert "dump.bin" in deployment.read_feedback(number)
    assert deployment.repo.tokens["bot"] not in deployment.read_feedback(number)


@pytest.mark.soak
def test_private_submodules_are_checked_out_without_storing_the_token(deployment):
    number = deployment.offer_item(
        [run_shell("cat relative/code.txt absolute/code.txt"), write_file("a.txt", "a\n"), call_finish()]
    )
    deployment.wait_for_review(number)

    assert deployment.agent.list_events(number, "shell")[0]["output"] == "relative code\nabsolute code\n"
    assert deployment.list_pushed_paths(number) == {"a.txt"}
    token = deployment.repo.tokens["bot"].encode()
    # In a Basic header, the token's encoding depends on the length of the user name modulo 3.
    encodings = [token, *(base64.b64encode(token[offset : offset + 36]) for offset in range(3))]
    workspace = Path(deployment.agent.list_prompts(number)[0]["cwd"])
    contents = {path: path.read_bytes() for path in workspace.parent.rglob("*") if path.is_file()}
    assert workspace / ".git/config" in contents
    assert [path for path, data in contents.items() if any(encoding in data for encoding in encodings)] == []


def test_each_change_to_a_workflow_needs_approval(deployment):
    repo, path = deployment.repo, ".gitea/workflows/ci.yml"
    number = deployment.offer_item([write_file(path, "name: first\n"), call_finish()])
    deployment.wait_for_hold(number, path, 1)
    assert get_branch_name(number) not in repo.list_branches()

    repo.remove_label(number, HOLD_LABEL)
    pull_number = deployment.wait_for_review(number)
    assert repo.read_file(path, get_branch_name(number)) == "name: first\n"

    approved_head, comment_count = repo.get_head(get_branch_name(number)), len(repo.list_comments(number, path))
    deployment.agent.set_plan(number, [write_file(path, "name: second\n"), call_finish()])
    repo.submit_review(pull_number, text="Rename the workflow.")
    deployment.wait_for_hold(number, path, comment_count + 1)
    assert repo.get_head(get_branch_name(number)) == approved_head


def test_a_closing_keyword_for_another_issue_closes_nothing(deployment):
    repo = deployment.repo
    in_summary, in_commit, sentinel = (repo.create_issue("Unrelated") for _ in range(3))
    commit = run_shell(f"git add -A && git commit -m 'Add a parser' -m 'This does not fix #{in_commit}.'")
    number = deployment.offer_item(
        [write_file("parser.txt", "a\n"), commit, call_finish(f"It does not fix #{in_summary}.")]
    )
    pull_number = deployment.wait_for_review(number)
    assert deployment.agent.list_events(number, "shell")[0]["code"] == 0
    assert "Add a parser" in deployment.read_log(number, "--format=%s")

    repo.merge_pull(pull_number)
    # Gitea reads commit messages from a queue. When it has closed the sentinel, it has read the earlier ones.
    repo.call_api("POST", "contents/sentinel.txt", {"content": "", "message": f"Fix #{sentinel}"})
    wait_until(lambda: repo.is_closed(number) and repo.is_closed(sentinel))
    assert (repo.is_closed(in_summary), repo.is_closed(in_commit)) == (False, False)


@pytest.mark.soak
def test_untracked_artifacts_are_reported_once_and_not_pushed(deployment):
    paths = ("source.txt", ".env", "build/main.o", "dist/bundle.js")
    number = deployment.offer_item(
        [*(write_file(path, "text\n") for path in paths), call_finish(), call_finish()],
        [run_shell("rm .env"), call_finish()],
    )
    deployment.wait_for_review(number)

    assert deployment.list_pushed_paths(number) == {"source.txt"}
    first, second, *_ = deployment.agent.list_tool_results(number, "finish")
    assert all(name in first["error"] for name in ("build", "dist"))
    assert "error" not in second
    assert ".env" in deployment.read_feedback(number)


@pytest.mark.soak
def test_the_pre_commit_hook_can_refuse_the_fleets_commit(deployment):
    number = deployment.offer_item(
        [write_file("final.txt", "a\n"), write_file("draft.txt", "b\n"), call_finish()],
        [run_shell("rm draft.txt"), call_finish()],
    )
    deployment.wait_for_review(number)

    assert deployment.list_pushed_paths(number) == {"final.txt"}
    assert "Policy 7 forbids draft.txt" in deployment.read_feedback(number)


@pytest.mark.soak
def test_the_agent_squashes_pushed_commits(deployment):
    commits = run_shell("for name in one two three; do echo $name > $name.txt; git add -A; git commit -m $name; done")
    squash = run_shell("git reset --soft $(git merge-base HEAD origin/main) && git commit -m 'Add three files'")
    number = deployment.offer_item([commits, call_finish()], [squash, call_finish("Squashed.")])
    pull_number = deployment.wait_for_review(number)
    assert deployment.read_log(number, "--format=%s").split() == ["three", "two", "one"]

    deployment.repo.submit_review(pull_number, text="Squash the commits.")
    deployment.wait_for_review(number, 2)
    assert deployment.read_log(number, "--format=%s") == "Add three files\n"
    assert deployment.list_pushed_paths(number) == {"one.txt", "two.txt", "three.txt"}


@pytest.mark.soak
def test_a_rule_that_forbids_every_push_pauses_the_repository(fleets, repo, tmp_path):
    repo.call_api("POST", "branch_protections", {"rule_name": "boardmate/*", "enable_push": False}, by="admin")
    agent = make_sandboxed_agent(tmp_path)
    agent.set_plan("*", [write_file("{item}.txt", "text\n"), call_finish()])
    numbers = [repo.create_ready_issue() for _ in range(6)]
    fleets(
        build_tracker_table(repo),
        agent.build_executor_table("bubblewrap"),
        repos=build_repos_table(repo),
        limits=SHORT_BACKOFF,
    ).start()
    wait_until(lambda: repo.list_issues(title="Announce"), 60)
    time.sleep(4)  # long enough for several retries and polls

    assert len(repo.list_issues("all", title="Announce")) == 1
    run_counts = Counter(prompt["item"] for prompt in agent.list_prompts())
    assert set(run_counts.values()) == {1}
    assert len(run_counts) < len(numbers)
    assert not any(HOLD_LABEL in repo.get_labels(number) or repo.is_closed(number) for number in numbers)
    assert repo.list_branches() == {"main"}
