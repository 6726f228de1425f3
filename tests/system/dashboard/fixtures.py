"""Fleet processes for the dashboard tests, on a local board with scripted agents."""

import subprocess
import time

import httpx
from anyio.from_thread import start_blocking_portal

from runtime.domain.model.records import Spend
from runtime.domain.rules import budgets
from runtime.state.store import directory
from runtime.state.store.database import open_on_disk
from runtime.state.store.store import open_store
from tests.support.fleets import FleetProcess, wait_until
from tests.support.past_results import store_results
from tests.support.scripted_agent import (
    ScriptedAgent,
    call_finish,
    call_tool,
    report_usage,
    send_text,
    send_update,
    sleep_until_cancelled,
    write_file,
)


class DashboardFleet(FleetProcess):
    """A fleet on a local board, or on the table `tracker`, with a client for its control API."""

    def __init__(self, root, tracker=None, **tables):
        self.agent = ScriptedAgent(root / "agent")
        tracker = tracker or {"kind": "local", "path": "board"}
        super().__init__(root / "fleet", tracker, self.agent.build_executor_table(), **tables)
        self.board = self.directory / "board"
        self.board.mkdir()

    @property
    def token(self):
        return (self.directory / ".boardmate" / "operator-token").read_text().strip()

    @property
    def link(self):
        return f"{self.url}/#token={self.token}"

    def fetch_query(self, name, **query):
        return self.fetch_path(f"/api/{name}", params=query, headers={"Authorization": f"Bearer {self.token}"}).json()

    def post_action(self, name, **body):
        headers = {"Authorization": f"Bearer {self.token}"}
        reply = httpx.post(f"{self.url}/api/{name}", json=body, headers=headers, timeout=60, trust_env=False)
        assert reply.is_success, reply.text
        return reply.json()

    def write_item(self, number, title, body="", labels=(), status="Todo"):
        text = f"---\nstatus: {status}\nlabels: [{', '.join(labels)}]\n---\n# {title}\n\n{body}\n"
        (self.board / f"BOARD-{number}.md").write_text(text)

    def add_item(self, title, **fields):
        """Add an item that is not offered, and return its name."""
        return self.post_action("add", title=title, offer=False, **fields)["key"].partition("/")[2]

    def offer_item(self, title, *turns):
        """Return the item's name."""
        name = self.add_item(title)
        self.agent.set_plan(name, *turns)
        self.post_action("offer", item=name)
        return name

    def get_state(self, name):
        return self.fetch_query("item", item=name)["item"]["state"]


ROUNDING = "Refunds of `19.995` round differently in the **ledger** and on the invoice. Which rule should both follow?"
WEBHOOKS = """Deliveries that fail are dropped today, so a customer's short outage loses events.

- Retry with backoff for up to **24 hours**
- Keep `X-Event-Id` the same on each try
- Stop at once on `410 Gone`"""
WORK_STEPS = [
    send_text("I will start with how deliveries are sent now.\n"),
    send_update("tool_call", toolCallId="1", title="Read payments/webhooks/send.py", status="completed"),
    send_text("`deliver()` swallows every error. I will move it onto the job queue, which has backoff already.\n"),
    send_update("tool_call", toolCallId="2", title="pytest tests/webhooks -q", status="completed"),
    send_text("The retry tests pass. Next is the 410 case.\n"),
]
ITEMS = [
    (
        "Round partial refunds the same way everywhere",
        "api",
        [
            report_usage(2.14, 210_000),
            call_tool(
                "ask", question=ROUNDING, options=["Half to even, as the ledger does", "Half up, as invoices do"]
            ),
        ],
    ),
    (
        "Paginate the payouts export",
        "api",
        [report_usage(3.4, 380_000), write_file("export.py", "pass\n"), call_finish("Paginated.")],
    ),
    (
        "Drop the legacy cards table",
        "qa",
        [
            report_usage(0.9, 90_000),
            call_tool("request_feedback", reason="The migration deletes data that billing still reads."),
        ],
    ),
    ("Retry failed webhook deliveries", "api", [report_usage(4.62, 520_000), *WORK_STEPS, sleep_until_cancelled()]),
    (
        "Show dispute deadlines in the customer's time zone",
        "web",
        [report_usage(1.85, 160_000), sleep_until_cancelled()],
    ),
    ("Keep the filter when going back from a payment", "web", [sleep_until_cancelled()]),
]
AGENTS = {"API": "Implementation", "WEB": "Front end", "QA": "Testing", "DOCS": "Documentation"}
PAST_SPEND = [21.4, 30.2, 17.9, 34.6, 26.1, 4.2, 0, 28.8, 39.5, 50.3, 31.7, 24.3, 6.1]


async def _store_past_spend(state):
    state.mkdir()
    async with open_on_disk(directory.prepare_database(state)) as database, open_store(database) as store:
        for age, usd in enumerate(reversed(PAST_SPEND), 1):
            day = budgets.format_day(time.time() - age * budgets.DAY)
            store.spend.put(day, Spend(usd=usd, tokens=int(usd * 110_000), runs=int(usd), seconds=usd * 400))


def create_busy_fleet(root):
    repo = root / "payments"
    for arguments in (["init", "-b", "main", repo], ["-C", repo, "commit", "--allow-empty", "-m", "Start"]):
        subprocess.run(["git", "-c", "user.name=T", "-c", "user.email=t@example.org", *arguments], check=True)
    fleet = DashboardFleet(
        root,
        agents={name: {"role": role, "labels": [f"area/{name.lower()}"]} for name, role in AGENTS.items()},
        repos={"payments": {"url": str(repo)}},
        limits={"daily_usd": 50, "daily_tokens": 8_000_000, "daily_runs": 200},
    )
    for number in range(32, 41):
        fleet.write_item(number, f"Later work {number}")
    for number, (title, area, steps) in enumerate(ITEMS, 41):
        fleet.agent.set_plan(f"BOARD-{number}", steps)
        fleet.write_item(number, title, WEBHOOKS if "webhook" in title else "", ["agent/ready", f"area/{area}"])
    with start_blocking_portal() as portal:  # in a thread, as Playwright may have a loop running in this one
        portal.call(_store_past_spend, fleet.directory / ".boardmate")
    store_results(fleet.directory / ".boardmate")
    return fleet


def wait_until_busy(fleet):
    expected = {"parked": 1, "held": 1, "working": 3, "review": 1}
    wait_until(lambda: expected.items() <= fleet.fetch_query("overview")["states"].items())
    wait_until(lambda: fleet.fetch_query("overview")["today"].get("usd", 0) > 12.9)
    fleet.post_action("announce", message="The schema is frozen until the 4.2 release on Thursday", priority="High")
