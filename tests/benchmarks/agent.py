"""A minimal ACP agent, so that the baseline is low: `python -I -S agent.py LOG_PATH MODE`.

Modes: `finish` immediately, `ask` a question, `wait` until interrupted, or `hang` even after the runtime exits.
In the mode `wait`, SIGUSR1 also ends the turn.
"""

import _signal
import _socket
import json
import os
import sys
import time

log_path, mode = sys.argv[1:]
item = os.environ.get("BOARDMATE_ITEM") or os.path.basename(os.getcwd())


def log_event(event, detail=None):
    with open(log_path, "ab", buffering=0) as file:
        file.write(f"{json.dumps([event, time.time(), item, detail])}\n".encode())


def send_response(request, **result):
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


def call_tool(server, name, **arguments):
    _, _, authority, path = server["url"].split("/", 3)
    host, _, port = authority.partition(":")
    body = json.dumps(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    )
    header_lines = "".join(f"{header['name']}: {header['value']}\r\n" for header in server["headers"])
    connection = _socket.socket()
    connection.connect((host.encode(), int(port)))
    connection.sendall(
        f"POST /{path} HTTP/1.0\r\nHost: {authority}\r\n{header_lines}Accept: application/json, text/event-stream\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    while connection.recv(65536):
        pass


def hold_lock_and_sleep():
    import fcntl

    with open(f"{log_path}.{item}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log_event("duplicate")
        log_event("hanging")
        time.sleep(300)


def run_turn(server):
    if mode == "hang":
        hold_lock_and_sleep()
    elif mode == "ask":
        call_tool(server, "ask", question=f"Which colour should {item} be?", options=["Red", "Blue"])
    elif "BOARDMATE_ITEM" in os.environ:
        call_tool(server, "finish", summary="Done.")
    else:
        call_tool(server, "local_update_status", issueId=item, status="Done")  # how an item ends in Lorenz


def end_open_turn(*_):
    send_response(open_prompt, stopReason="end_turn")


capabilities = {"mcpCapabilities": {"http": True}, "promptCapabilities": {"image": True}}
servers, open_prompt = [], None
for message in map(json.loads, sys.stdin.buffer):
    match message.get("method"):
        case "initialize":
            send_response(message, protocolVersion=1, agentCapabilities=capabilities)
        case "session/new":
            servers = message["params"]["mcpServers"]
            send_response(message, sessionId=item)
        case "session/prompt" if mode == "wait":
            open_prompt = message
            _signal.signal(_signal.SIGUSR1, end_open_turn)
            image_count = sum(block["type"] == "image" for block in message["params"]["prompt"])
            log_event(
                "prompt", {"server": servers[0], "pid": os.getpid(), "cwd": os.getcwd(), "image_count": image_count}
            )
        case "session/prompt":
            log_event("prompt")
            if servers:
                run_turn(servers[0])
            send_response(message, stopReason="end_turn")
        case "session/cancel" if open_prompt:
            log_event("interrupted")
            send_response(open_prompt, stopReason="cancelled")
            open_prompt = None
        case _ if "id" in message:
            send_response(message)
