"""A running fleet's address and the operator's token, both kept in the state directory."""

import fcntl
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TOKEN_FILE, ADDRESS_FILE = "operator-token", "address"


def format_address(listener: socket.socket) -> str:
    """Return the URL at which `listener` is reached from this machine."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def load_or_create_token(directory: Path) -> str:
    """Return the token, which persists so that a dashboard survives a restart. The caller must lock `directory`."""
    with open(directory / TOKEN_FILE, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        os.fchmod(file.fileno(), 0o600)
        file.seek(0)
        if not re.fullmatch(rb"[ -~]+", token := file.read().strip()):  # missing, or corrupt
            file.truncate(0)
            file.write(token := secrets.token_urlsafe(32).encode())
    return token.decode()


@contextmanager
def advertise_address(directory: Path, address: str) -> Iterator[None]:
    """Write `address` to a file, locked while the fleet runs, so the token is never sent to the port's next owner."""
    path = directory / ADDRESS_FILE
    path.write_text(address + "\n")
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find_running_fleet(directory: Path) -> tuple[str, str] | None:
    """Return the address and the token of the fleet that runs in `directory`, or None if there is none."""
    try:
        with (directory / ADDRESS_FILE).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().strip(), (directory / TOKEN_FILE).read_text().strip()
    except FileNotFoundError:
        pass
    return None
