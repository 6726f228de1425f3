"""An endless stream of output takes a bounded share of the event loop and of the disk. The clock is virtual."""

from types import SimpleNamespace

import anyio
import anyio.abc
import pytest
import trio.testing

from adapters.executors.acp.transport import MAX_UNANSWERED_REQUESTS, MESSAGE_RATE, ProcessTransport
from runtime.execution.process.agents import OutputReader
from runtime.execution.process.throttle import READ_RATE
from runtime.state import transcripts

MAX_READ_COUNT = 20_000


class FloodStream(anyio.abc.ByteReceiveStream):
    """Always has data, and never yields to the event loop."""

    def __init__(self, chunk):
        self._chunk, self.read_count = chunk, 0

    async def receive(self, max_bytes=65536):
        self.read_count += 1
        assert self.read_count < MAX_READ_COUNT
        return self._chunk

    async def aclose(self):
        pass


def run_for_one_second(function):
    async def run():
        with anyio.move_on_after(1):
            await function()

    anyio.run(run, backend="trio", backend_options={"clock": trio.testing.MockClock(autojump_threshold=0)})


def test_a_text_stream_is_read_at_a_bounded_rate():
    stream = FloodStream(b"y\n" * 100)
    run_for_one_second(lambda: OutputReader(stream, lambda text: None).drain())
    assert stream.read_count == pytest.approx(6 * READ_RATE, rel=0.02)


@pytest.mark.parametrize(("line", "rate"), [(b"y\n", 100 * READ_RATE), (b"{}\n", MESSAGE_RATE), (b"{\n", MESSAGE_RATE)])
def test_an_acp_stream_is_read_at_a_bounded_rate(line, rate):
    stream = FloodStream(line * 100)

    async def receive_all():
        transport = ProcessTransport(SimpleNamespace(stdin=object(), stdout=stream, returncode=None), lambda text: None)
        while await transport.receive() is not None:
            pass

    run_for_one_second(receive_all)
    assert stream.read_count * 100 == pytest.approx(6 * rate, rel=0.02)


def test_requests_whose_responses_are_not_read_end_the_stream():
    async def send(data):
        pass

    async def receive_all():
        stream = FloodStream(b'{"id": 1, "method": "x"}\n')
        process = SimpleNamespace(stdin=SimpleNamespace(send=send), stdout=stream, returncode=0)
        transport = ProcessTransport(process, print)
        for _ in range(MAX_UNANSWERED_REQUESTS + 1):
            await transport.send({"id": (await transport.receive())["id"], "result": None})
        assert transport.failure is None
        while await transport.receive():
            pass
        assert "without reading the responses" in str(transport.failure)

    run_for_one_second(receive_all)


def test_the_limit_of_a_transcript_is_on_the_size_of_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_BYTES", 10_000)
    transcript = transcripts.Transcript(tmp_path / "run.jsonl", (), lambda: 0)
    for _ in range(2000):
        transcript.add_text("stderr", "y\n")
    assert 9_900 < (tmp_path / "run.jsonl").stat().st_size < 10_100
    assert "left out" in list(transcripts.read_lines(tmp_path / "run.jsonl"))[-1][0].text
