"""Runs first in a sandbox's network namespace: `bridge.py CHANNEL_FD HOST:PORT,... PROGRAM [ARGUMENT ...]`.

It listens on each address, passes the sockets to the fleet over the channel, and replaces itself with the program.
The fleet then accepts the program's connections directly. It runs without site-packages.
"""

import os
import signal
import socket
import sys

_BACKLOG = 1024


def send_listeners(channel: socket.socket, addresses: list[str]) -> None:
    for address in addresses:
        host, _, port = address.rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, int(port)), family=family, backlog=_BACKLOG) as listener:
            socket.send_fds(channel, [b"."], [listener.fileno()])


def main() -> None:
    _, channel_fd, addresses, *command = sys.argv
    # Not `os.environ`, to which Python adds `LC_CTYPE` in the C locale.
    with open("/proc/self/environ", "rb") as file:
        environment = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0") if entry)
    try:
        with socket.socket(fileno=int(channel_fd)) as channel:
            send_listeners(channel, addresses.split(","))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        print(f"{command[0]} could not be started: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
