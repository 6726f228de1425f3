"""`doctor` exercises every read of the ports, with each credential, and writes nothing."""

from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from runtime import plugins
from runtime.api import Rejected, TrackerProvider, Traits
from runtime.testing.memory import MemoryBoard
from runtime.tracker.refusals.verbs import VERBS
from tests.support.complete_client import CompleteClient
from tests.support.doctor import list_findings

pytestmark = pytest.mark.anyio
READS = [name for name, verb in VERBS.items() if verb.kind == "read"]
"""Another test requires each method of the ports to be in `VERBS`."""
TABLES = {
    "repos": {"app": {"url": "https://git.example.org/acme/app.git", "forge": "main"}},
    "agents": {"A": {"api_key": "agent"}, "B": {"api_key": "agent"}},
}


@pytest.fixture
def doctor(tmp_path):
    state = SimpleNamespace(board=MemoryBoard(), verbs_by_account=defaultdict(set), refused=set())

    class Client(CompleteClient):
        async def perform_request(self, verb, act):
            state.verbs_by_account[self.account].add(verb)
            if (self.account, verb) in state.refused and self.observer.__class__.__name__ == "ProbeObserver":
                raise Rejected("The token lacks a scope.")
            return act()

        async def git_authorization(self):
            return await self.perform_request("git_authorization", lambda: "Bearer token")

    @asynccontextmanager
    async def connect(connection):
        yield Client(state.board, connection.api_key, connection.labels, connection.observer)

    async def run():
        tracker = {"kind": "complete", "api_key": "fleet", "reviewer": "reviewer"}
        return {each.subject: each for each in await list_findings(tracker, tmp_path, with_forge=True, **TABLES)}

    state.run = run
    provider = TrackerProvider(kind="complete", connect=connect, traits=Traits(label_setters="anyone"))
    with plugins.registered("trackers", "complete", provider):
        yield state


def add_samples(board):
    item = board.create("Sample", labels=["bug"])
    board.attach(item.id, "log.txt", b"text", board.say(item.id, "See the log.").id)
    board.open_pull("work", "A change")
    board.set_check("work", "test", "failure", log="It failed.")


def list_complaints(findings):
    return [finding for finding in findings.values() if finding.status in ("failed", "warning")]


async def test_every_read_is_exercised_and_nothing_is_written(doctor):
    add_samples(doctor.board)
    findings = await doctor.run()
    assert doctor.verbs_by_account["fleet"] == {*READS, "check", "prepare_labels"}
    assert doctor.board.known_labels == {"bug"}
    assert doctor.board.requests["changes"] == 2
    assert {finding.status for finding in findings.values()} == {"ok"}
    assert list(findings) == [
        *("tracker main", "token A", "token B", "items main", "reads main", "items A", "reads A"),
        *("labels main", "trust main", "forge reads app", "forge reads app A"),
    ]


@pytest.mark.parametrize("verb", READS)
async def test_a_refused_read_is_named_with_its_fix(doctor, verb):
    add_samples(doctor.board)
    doctor.refused.add(("fleet", verb))
    (finding,) = list_complaints(await doctor.run())
    assert finding.status == ("warning" if VERBS[verb].fallback else "failed")
    assert finding.detail.startswith(f"The fleet cannot {VERBS[verb].action}. The token lacks a scope.")
    assert "docs/trackers/complete.md" in finding.fix


@pytest.mark.parametrize(
    ("verb", "subject"),
    [("read", "items A"), ("download_attachment", "download_attachment A"), ("reviews", "reviews app A")],
)
async def test_an_agents_own_credential_is_checked(doctor, verb, subject):
    add_samples(doctor.board)
    doctor.refused.add(("agent", verb))
    assert [finding.subject for finding in list_complaints(await doctor.run())] == [subject]


async def test_a_read_without_a_sample_is_reported_as_unchecked(doctor):
    doctor.board.create("Without comments, labels or files")
    findings = await doctor.run()
    unchecked = " ".join(finding.detail for finding in findings.values() if finding.status == "skipped")
    unexercised = set(READS) - doctor.verbs_by_account["fleet"]
    assert unexercised == {"list_attachments", "download_attachment", "pull", "reviews", "log_tail"}
    assert all(VERBS[verb].action in unchecked for verb in unexercised)
    assert "read comments" in unchecked and "read label changes" in unchecked
    assert not list_complaints(findings)
