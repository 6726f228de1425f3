"""Collects the credentials that the publish gate scans for, and their encodings."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from urllib.parse import quote

from runtime.execution.logins.store import LoginStore
from runtime.execution.process.files import open_inside
from runtime.settings.references import is_credential_name

_MAX_LOGIN_FILE_SIZE = 1 << 20
_LOGIN_FILE_NAME = re.compile(
    r"auth(?!or)|cred|token|secret|login|netrc|^id_[a-z0-9_]+$|\.(env|key|pem)$", re.IGNORECASE
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,60})["']?[ \t]*[:= ][ \t]*["']?([^\s"',]{12,})""")
_TOKEN = re.compile(r"[\w+/=.~-]{20,}")
_MIN_CONTENT_SIZE = 16


def extract_credentials(name: str, text: str, *, is_listed: bool) -> set[str]:
    """Return the credentials in the login file `name`. `is_listed` means that it was named itself, not its directory.

    Configuration is often listed too, so a value counts only if its key or the file's name suggests a credential.
    """
    candidates = {value for key, value in _ASSIGNMENT.findall(text) if is_credential_name(key)}
    if is_login := bool(_LOGIN_FILE_NAME.search(name)):
        candidates |= {token for token in _TOKEN.findall(text) if re.search(r"\d", token)}
    values = {value for value in candidates if not value.startswith(("/", "$", "{", "~", "http:", "https:"))}
    return values | ({text.strip()} if (is_login or is_listed) and len(text.strip()) >= _MIN_CONTENT_SIZE else set())


def read_login_credentials(names: Sequence[str], item_home: Path | None, directories: Sequence[Path] = ()) -> set[str]:
    """Return the credentials in the operator's login files, the item's copies, and the stores in `directories`."""
    found: set[str] = set()
    for directory in directories:
        for name, login in LoginStore(directory).read().items():
            for content in login.versions:
                found |= extract_credentials(PurePath(name).name, os.fsdecode(content), is_listed=True)
    for name in names:
        listed = Path(os.path.normpath(Path.home() / os.path.expanduser(name)))
        for path in (listed, *(path for path in listed.rglob("*") if _is_candidate(path, listed))):
            for content in _read_copies(path, item_home):
                found |= extract_credentials(path.name, os.fsdecode(content), is_listed=path == listed)
    return found


def _is_candidate(path: Path, directory: Path) -> bool:
    """A directory also holds transcripts, notes and plugins' code, whose example keys are not credentials."""
    is_data = path.suffix in ("", ".json", ".toml", ".yaml", ".yml", ".ini", ".cfg", ".txt", ".env", ".key", ".pem")
    return is_data and (path.parent == directory or bool(_LOGIN_FILE_NAME.search(path.name)))


def _read_copies(path: Path, item_home: Path | None) -> Iterator[bytes]:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as original:
                yield original.read(_MAX_LOGIN_FILE_SIZE)
    with suppress(OSError, ValueError):
        if item_home:
            with open_inside(item_home, PurePath(path.relative_to(Path.home()))) as copy:
                yield copy.read(_MAX_LOGIN_FILE_SIZE)


def list_encodings(secret: str) -> set[bytes]:
    """Return `secret` as it appears in UTF-8 and UTF-16 text, in a URL, in JSON, and at each offset in base64."""
    raw = os.fsencode(secret)
    forms = {raw, quote(raw, safe="").encode(), json.dumps(secret)[1:-1].encode()}
    forms.add(secret.encode("utf-16-le", "replace")[:-1])  # without the last byte, it matches big-endian text too
    for offset in range(3):  # the characters at both ends depend on the neighbouring bytes
        forms.add(base64.b64encode(bytes(offset) + raw)[-(-offset * 4 // 3) : (offset + len(raw)) * 4 // 3])
    return forms


class SecretScanner:
    """Finds secrets in a stream of chunks."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = {form: secret for secret in secrets for form in list_encodings(secret)}
        self._overlap = max(map(len, self._forms), default=1)
        self._tail = b""
        self._found: set[str] = set()

    def feed(self, chunk: bytes) -> None:
        window = self._tail + chunk
        self._found.update(secret for form, secret in self._forms.items() if form in window)
        self._tail = window[-self._overlap :]

    def finish(self) -> set[str]:
        """Return the secrets in the chunks since the last call."""
        found, self._found, self._tail = self._found, set(), b""
        return found
