from tests.support.backlog import CONFIG, format_task
from tests.system.setup.test_toolchains import commit_files, run_init


def test_init_uses_a_backlog_directory_as_the_board(machine):
    (machine.directory / "backlog/tasks").mkdir(parents=True)
    commit_files(machine, {"backlog/config.yml": CONFIG, "backlog/tasks/task-1 - A.md": format_task(1)})
    board = {"kind": "local", "path": "backlog"}
    assert run_init(machine)[1]["trackers"] == {"main": board}
    machine.run_git("remote", "add", "origin", "git@github.com:acme/app.git")
    tables = run_init(machine, "--token-env", "FORGE_TOKEN")[1]
    assert (tables["trackers"]["main"], tables["trackers"]["code"]["api_key"]) == (board, "$FORGE_TOKEN")
    assert (tables["repos"]["app"]["forge"], tables["agents"]["DEV"]) == ("code", {"tracker": "main"})
    assert list(run_init(machine, "--tracker", "github")[1]["trackers"]) == ["main"]
    assert run_init(machine, "https://github.com/acme/other")[1]["trackers"]["main"]["kind"] == "github"
