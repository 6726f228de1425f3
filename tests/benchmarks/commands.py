"""Each command that uses a board. CPU time is measured in the command's process, and stalls in the fleet's."""

from tests.benchmarks.fixtures import Scratch
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.turns import wait_for_turn

ITEM, OTHER_ITEM = "BOARD-1", "BOARD-2"
READ_COMMANDS = (
    "status",
    "runs",
    f"logs {ITEM}",
    f"why {ITEM}",
    "dashboard",
    "workspaces",
    "plugins",
    "schema",
    "tracking last-state IMP",
    "tracking next-cycle IMP",
    "tracking announcements",
    "tracking own IMP",
)
WRITE_COMMANDS = (
    f"comment {OTHER_ITEM} Mind the tax.",
    f"hold {OTHER_ITEM}",
    f"release {OTHER_ITEM}",
    f"cancel {OTHER_ITEM}",
    "add Round the tax too",
    "retry",
    "pause",
    "resume",
    "tracking create-status OPS",
    "tracking update-status OPS Halfway.",
    "tracking close-status OPS",
    "tracking review IMP",
    "announce Totals are being reworked.",
)
BOARD_SCAN_COMMANDS = ("doctor", "--dry-run --once")


def benchmark_commands(scale):
    size = 5000 * scale

    def measure_command(arguments, name=""):
        return fleet.measure_command(arguments, size, name)

    with Scratch("wait") as scratch:
        scratch.write_items(2)
        scratch.write_items(size, first=10, labels=["area/web"])
        fleet = MeteredFleet(scratch).launch_process().wait_until_ready()
        turns = {turn.item: turn for turn in (wait_for_turn(scratch, 1), wait_for_turn(scratch, 2))}
        turns[ITEM].end_with_tool("ask", question="Which currency?")
        scratch.wait_for_text([1], "agent/needs-input")
        fleet.reset_cost()
        yield from map(measure_command, (f"answer {ITEM} Euro.", *READ_COMMANDS, *WRITE_COMMANDS))
        newest = max(int(file.stem.partition("-")[2]) for file in scratch.board.glob("*.md"))
        yield measure_command(f"tracking close-announcement BOARD-{newest}", "`boardmate tracking close-announcement`")
        yield from map(measure_command, BOARD_SCAN_COMMANDS)
        fleet.stop()
        for arguments in ("status", f"why {ITEM}", f"hold {OTHER_ITEM}"):
            yield measure_command(arguments, f"`boardmate {arguments}` with no fleet running")
        scratch.agent[-1] = "finish"
        fleet.write_fleet_file()
        yield measure_command("work BOARD-10")
