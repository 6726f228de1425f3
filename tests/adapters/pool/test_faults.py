"""Three runners in network namespaces, from which the tracker and its git remote cannot be reached.

It waits for the pool's real timeouts, so it is slow.
"""

import time

import pytest

from tests.adapters.pool.cluster import TOKEN, Network, Temporal, create_certificate, is_alive
from tests.support import netns
from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_finish, report_usage, run_shell, send_text, wait_for_file
from tests.system.common import list_posts


@pytest.fixture
def network():
    network = Network()
    yield network
    network.close()


@pytest.fixture
def bridged_temporal(network, tmp_path):
    server = Temporal(tmp_path / "temporal", Network.BRIDGE_ADDRESS)
    try:
        yield server.start()
    finally:
        server.kill()


@netns.private
@pytest.mark.soak
def test_every_item_is_done_once_despite_a_crash_a_partition_and_restarts(
    network, bridged_temporal, pooled_fleets, runners, repo, agent, tmp_path
):
    gate, temporal = tmp_path / "gate", bridged_temporal
    steps = [
        send_text("Thinking aloud.\n"),
        run_shell("echo $HOST_NAME > {item}.txt"),
        wait_for_file(gate),
        report_usage(0.5),
    ]
    agent.set_plan("*", [*steps, call_finish("Finished {item}.")])
    link = create_certificate(tmp_path, Network.BRIDGE_ADDRESS)
    # One failed attempt would hold an item.
    fleet = pooled_fleets(
        temporal, agent.build_executor_table(env=["HOST_NAME"]), link, limits={"item_attempts": 1}
    ).start()
    hosts, items = {}, {}
    for name, slots in (("dead", 1), ("isolated", 1), ("healthy", 4)):
        hosts[name] = runners(fleet, name, slots, {"HOST_NAME": name}, network.add_host(name)).start(wait=False)
        items[name] = repo.create_issue(f"A private title for {name}")
        repo.add_comment(items[name], "A remark on the thread.")
        hosts[name].wait_for_output("Taking runs")
        repo.add_labels(items[name], "agent/ready")
        wait_until(lambda name=name: agent.list_events(items[name], "shell"))
        assert hosts[name].has_prompt(agent.list_prompts(items[name])[0])

    started_at = time.monotonic()
    hosts["dead"].kill()
    network.disconnect_host("isolated")
    for name in ("isolated", "dead"):
        wait_until(lambda name=name: any(map(hosts["healthy"].has_prompt, agent.list_events(items[name], "prompt"))))
        print(f"The work of the {name} runner had moved after {time.monotonic() - started_at:.1f} s.")
    wait_until(lambda: not is_alive(agent.list_prompts(items["isolated"])[0]["pid"]))
    assert "A remark on the thread." in agent.list_prompts(items["isolated"])[-1]["text"]
    wait_until(lambda: len(agent.list_events(event="shell")) == 5)

    fleet.stop()
    rejoin_count = fleet.read_output().count("is attached again")
    fleet.start()
    wait_until(lambda: fleet.read_output().count("is attached again") >= rejoin_count + 3)
    fleet.kill()
    gate.touch()  # the agents call `finish` while there is no coordinator
    network.reconnect_host("isolated")
    fleet.start()

    for number in items.values():
        wait_until(lambda number=number: "agent/review" in repo.get_labels(number))
        assert len(list_posts(repo, number, f"Finished {number}.")) == 1
        assert repo.read_file(f"{number}.txt", f"boardmate/main-{number}") == "healthy\n"
    assert len(repo.list_pulls()) == 3
    assert len(agent.list_events(event="start")) == len(agent.list_prompts()) == 5
    assert agent.list_tool_results() == [{"status": "finished"}] * 3
    assert 'boardmate_spend_usd_total{agent="IMP"} 1.5' in fleet.fetch_path("/metrics").text

    runs = temporal.list_workflows("/attempt-")
    expected = [items["dead"], items["dead"], items["isolated"], items["isolated"], items["healthy"]]
    assert sorted(name.partition("/")[2] for name, _ in runs) == [f"main/{n}/epoch-1/attempt-1" for n in expected]
    history = b"".join(events for _, events in temporal.list_workflows()).decode(errors="replace")
    assert Network.BRIDGE_ADDRESS in history
    for private_text in (TOKEN, repo.gitea.tokens["bot"], "private title", "Thinking aloud", "Finished", "remark"):
        assert private_text not in history
