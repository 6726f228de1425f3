"""Resource limits and login files in a whole fleet."""

from tests.support.fleets import wait_until
from tests.support.sandbox import require_bubblewrap
from tests.system.common import LOCAL_TRACKER, SHORT_BACKOFF, is_done, write_board_item

AGENT_SCRIPT = """
if grep -q 'limits.run_disk is 2MB'; then rm dump; echo "Cleaned up with $(cat ~/.toy/login)"; exit; fi
echo renewed > ~/.toy/login; head -c 3000000 /dev/zero > dump; sleep 300
"""


def test_exceeding_run_disk_is_reported_to_the_agent_and_does_not_pause_the_executor(fleets):
    require_bubblewrap()
    executor = {"kind": "command", "command": ["sh", "-c", AGENT_SCRIPT], "login_files": [".toy/login"]}
    fleet = fleets(
        LOCAL_TRACKER, executor, agents={"IMP": {"concurrency": 4, "run_disk": "2 MB"}}, limits=SHORT_BACKOFF
    )
    (login := fleet.directory / "home/.toy/login").parent.mkdir()
    login.write_text("original")
    items = [write_board_item(fleet, number) for number in range(4)]
    fleet.start()
    wait_until(lambda: all(map(is_done, items)))
    assert all("Cleaned up with renewed" in item.read_text() for item in items)
    assert login.read_text() == "original"
    assert any("BOARD-3" in line and "limits.run_disk" in line for line in fleet.read_output().splitlines())
    assert "paus" not in fleet.read_output()
