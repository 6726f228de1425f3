"""The two ends of the gateway's benchmark: `gateway_peers.py serve`, or `gateway_peers.py JOB URL SIZE`.

Each is a process of its own, and uses only the standard library. A client prints its result.
"""

import asyncio
import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

BLOCK = bytes(2**20)
EVENT_INTERVAL = 0.05


def encode_event(event):
    data = f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


START = encode_event({"type": "message_start", "message": {"usage": {"input_tokens": 1000, "output_tokens": 1}}})
DELTA = encode_event(
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "word " * 200}}
)
END = encode_event({"type": "message_delta", "delta": {}, "usage": {"output_tokens": 100}})
END += encode_event({"type": "message_stop"}) + b"0\r\n\r\n"


async def answer_requests(reader, writer):
    """The header `Count` gives the megabytes of a download, or the events of a model stream."""
    while request_line := await reader.readline():
        lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")[:-2]
        headers = dict(line.split(": ", 1) for line in lines)
        await reader.readexactly(int(headers.get("content-length", 0)))
        count = int(headers["count"])
        if request_line.startswith(b"GET"):
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (count * len(BLOCK)))
            for _ in range(count):
                writer.write(BLOCK)
                await writer.drain()
            continue
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n" + START
        )
        for _ in range(count):
            await asyncio.sleep(EVENT_INTERVAL)
            writer.write(DELTA)
        writer.write(END)
    writer.close()


async def run_server():
    server = await asyncio.start_server(answer_requests, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


def call_model(connection, url, prompt_size, event_count):
    """Return the seconds until the first byte of the reply's body."""
    messages = [{"role": "user", "content": "word " * 200}] * (prompt_size // 1000)
    body = json.dumps({"model": "claude-sonnet-4-5", "stream": True, "max_tokens": 1000, "messages": messages}).encode()
    start = time.perf_counter()
    connection.request("POST", f"{url.path}/v1/messages", body, {"Count": str(event_count)})
    reply = connection.getresponse()
    reply.read(1)
    seconds = time.perf_counter() - start
    tail = b""
    while data := reply.read1():
        tail = (tail + data)[-100:]
    assert reply.status == 200 and b"message_stop" in tail
    return seconds


def measure_first_byte(url, prompt_size):
    connection = HTTPConnection(url.netloc)
    return statistics.median(call_model(connection, url, prompt_size, 0) for _ in range(200))


def measure_streams(url, event_count, stream_count=200):
    """Return the seconds that all streams take together."""
    start = time.perf_counter()
    with ThreadPoolExecutor(stream_count) as pool:
        list(pool.map(lambda _: call_model(HTTPConnection(url.netloc), url, 20_000, event_count), range(stream_count)))
    return time.perf_counter() - start


def measure_download(url, megabytes, mode="direct"):
    """Return the megabytes per second."""
    connection = HTTPConnection(url.netloc if mode == "direct" else urlsplit(os.environ["HTTP_PROXY"]).netloc)
    if mode == "tunnel":
        connection.set_tunnel(url.netloc)
    start, size, buffer = time.perf_counter(), 0, bytearray(len(BLOCK))
    connection.request("GET", url.geturl() if mode == "proxy" else "/", headers={"Count": str(megabytes)})
    reply = connection.getresponse()
    while count := reply.readinto(buffer):
        size += count
    assert size == megabytes * len(BLOCK)
    return size / 1e6 / (time.perf_counter() - start)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        asyncio.run(run_server())
    job, url, size, *options = sys.argv[1:]
    print(globals()[f"measure_{job}"](urlsplit(os.path.expandvars(url)), int(size), *options))
