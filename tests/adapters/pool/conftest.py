import pytest

from tests.adapters.pool.cluster import TOKEN, Runner, Temporal, build_pool_tables
from tests.support.fleets import build_repos_table, build_tracker_table
from tests.support.scripted_agent import ScriptedAgent


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    server = Temporal(tmp_path_factory.mktemp("pool") / "temporal")
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture
def agent(tmp_path):
    return ScriptedAgent(tmp_path / "agent")


@pytest.fixture
def runners():
    """A factory of `Runner`s. They are killed afterwards, and their output is shown if the test failed."""
    created = []

    def create_runner(*arguments, **options):
        created.append(Runner(*arguments, **options))
        return created[-1]

    yield create_runner
    for runner in created:
        runner.kill()
        print(f"--- {runner.name}\n{runner.read_output()[-4000:] if runner.process else ''}")


@pytest.fixture
def pooled_fleets(fleets, repo, agent, tmp_path):
    """A factory of fleets on Gitea whose agent runs on a pool. Only a fleet's environment has the tracker's token."""

    def create_fleet(temporal, executor=None, link=None, repos=None, **tables):
        link = {"token": "$POOL_TOKEN", **(link or {})}
        return fleets(
            build_tracker_table(repo, api_key="$TRACKER_TOKEN"),
            None,
            agents={"IMP": {"executor": "pool", "concurrency": 8}},
            env={"TRACKER_TOKEN": repo.gitea.tokens["bot"], "POOL_TOKEN": TOKEN},
            repos=build_repos_table(repo, **(repos or {})),
            **build_pool_tables(temporal, executor or agent.build_executor_table(), tmp_path.name, **link),
            **tables,
        )

    return create_fleet
