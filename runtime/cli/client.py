"""The control API's client. It uses HTTP while the fleet runs, and the state directory otherwise."""

import io
import os
import re
import secrets
import time
from contextlib import closing, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import cast
from urllib.parse import urlencode, urlsplit

import msgspec
lazy import anyio

from runtime.control import access, requests
from runtime.control.report_views import CsvFile
from runtime.domain.errors import BoardmateError, SettingsError, StateDirectoryLocked, get_innermost_error
from runtime.domain.model.settings import Settings
from runtime.domain.text.formatting import truncate_to_line
from runtime.settings.load import MAX_BYTES, load_settings, parse_toml
from runtime.settings.reader import TableReader
from runtime.settings.references import ReferenceResolver
lazy from runtime.cli import offline
lazy from runtime.control import handlers, offline_fleet
lazy from runtime.telemetry import logs

REQUEST_TIMEOUT = 60
STATUS_TIMEOUT = 10
"""Seconds for the queries behind `status` and `why`, which wait for no tracker and so reveal a fleet that hangs."""
MAX_ACTION_ATTEMPTS = 3
RETRY_DELAY = 0.5
_STATE_DIR = re.compile(r"""^[ \t\xa0]*["']?state_dir["']?[ \t\xa0]*=[^\r\n]*""", re.MULTILINE)


class _NoResponse(BoardmateError):
    """The request may or may not have reached the fleet."""


class FleetClient:
    def __init__(self, file: Path) -> None:
        self._file = file

    def send_request[T](self, request: requests.Request, result_type: type[T]) -> T:
        """Return the result of `request`. Raise `BoardmateError` with one line that is safe to print."""
        if isinstance(request, requests.Action) and not request.idempotency_key:
            request = msgspec.structs.replace(request, idempotency_key=secrets.token_hex(16))
        try:
            return self._dispatch_request(_validate_request(request), result_type)
        except* BoardmateError as group:
            error = get_innermost_error(group)
            error_type = SettingsError if isinstance(error, SettingsError) else BoardmateError
            raise error_type(truncate_to_line(str(error), 1000)) from None

    def find_running_fleet(self) -> tuple[str, str] | None:
        """Return the fleet's address and the operator's token, or None if the fleet is not running."""
        return access.find_running_fleet(self._state_directory) or access.find_running_fleet(self._settings.state_dir)

    def _dispatch_request[T](self, request: requests.Request, result_type: type[T]) -> T:
        deadline = time.monotonic() + REQUEST_TIMEOUT
        remaining_attempts = MAX_ACTION_ATTEMPTS if isinstance(request, requests.Action) else 1
        while True:
            try:
                if found := self.find_running_fleet():
                    return _send_over_http(*found, request, result_type)
                return cast(
                    T, self._run_query(request) if isinstance(request, requests.Query) else self._run_action(request)
                )
            except _NoResponse:  # the idempotency key makes another attempt safe
                remaining_attempts -= 1
                if not remaining_attempts or time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_DELAY)
            except StateDirectoryLocked:  # a fleet is starting or stopping, or another command is acting
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    @cached_property
    def _state_directory(self) -> Path:
        """Parsed from the `state_dir` line alone, since a fleet keeps running while its file is invalid."""
        directory = Path(os.path.abspath(self._file)).parent
        with (
            suppress(OSError, ValueError, RecursionError, SettingsError),
            self._file.open(encoding="utf-8-sig") as file,
        ):
            line = _STATE_DIR.search(file.read(MAX_BYTES))
            value = parse_toml(line[0])["state_dir"] if line else str(Settings().state_dir)
            return cast(
                Path, TableReader(directory, ReferenceResolver(os.environ, False)).read_value(value, Path, "state_dir")
            )
        return self._settings.state_dir

    @cached_property
    def _settings(self) -> Settings:
        return load_settings(self._file, secrets=False, programs=False)

    def _run_query(self, request: requests.Request) -> object:
        with offline_fleet.open_snapshot(self._settings) as fleet:
            if isinstance(request, requests.GetDiff):  # it runs git
                return anyio.run(handlers.handle_request, fleet, request)
            return handlers.STORE_QUERIES[type(request)](fleet, request)

    def _run_action(self, request: requests.Request) -> object:
        logs.configure_logging("text", io.StringIO())  # the command prints the result instead of a log
        if isinstance(request, requests.Pause | requests.Resume | requests.Dismiss):
            result = anyio.run(offline.run_without_tracker, self._settings, request)
        else:
            result = anyio.run(offline.run_with_tracker, load_settings(self._file, programs=False), request)
        if isinstance(result, BoardmateError):
            raise result
        return result


def _validate_request(request: requests.Request) -> requests.Request:
    """Apply the HTTP API's field limits to `request`, also while no fleet runs."""
    try:
        return msgspec.json.decode(msgspec.json.encode(request), type=type(request))
    except UnicodeEncodeError:
        raise BoardmateError("The text is not valid UTF-8.") from None
    except msgspec.ValidationError as error:
        raise BoardmateError(requests.describe_validation_error(error)) from None


def _send_over_http[T](address: str, token: str, request: requests.Request, result_type: type[T]) -> T:
    path, headers = requests.get_path(type(request)), {"Authorization": f"Bearer {token}"}
    timeout = STATUS_TIMEOUT if isinstance(request, requests.GetOverview | requests.GetItem) else REQUEST_TIMEOUT
    try:
        with closing(HTTPConnection(urlsplit(address).netloc, timeout=timeout)) as connection:
            if isinstance(request, requests.Query):
                connection.request("GET", f"{path}?{urlencode(msgspec.structs.asdict(request))}", headers=headers)
            else:
                connection.request("POST", path, msgspec.json.encode(request), headers)
            response = connection.getresponse()
            body = response.read()
    except (OSError, HTTPException) as error:
        cause = (
            f"timed out after {timeout} s; it is hung, or still starting" if isinstance(error, TimeoutError) else error
        )
        advice = "" if isinstance(request, requests.Query) else ", so look whether this was done before you repeat it"
        raise _NoResponse(f"The fleet at {address} did not answer ({cause}){advice}.") from None
    try:
        if response.status == 200 and result_type is CsvFile:
            return cast(T, CsvFile(content=body))
        if response.status == 200:
            return msgspec.json.decode(body, type=result_type)
        raise BoardmateError(msgspec.json.decode(body, type=dict[str, str])["error"])
    except msgspec.DecodeError, KeyError:
        raise BoardmateError(f"The fleet's answer ({response.status}) cannot be read; look at its log.") from None
