"""Resolves references (`$NAME`, `op://…`), and detects which values are credentials."""

import re
import subprocess
from collections.abc import Mapping
from urllib.parse import unquote

from runtime.domain.errors import SettingsError

MIN_SECRET_LENGTH = 8
"""Masking anything shorter would garble ordinary text."""
OP_TIMEOUT = 120
"""Seconds. Long enough for a person to unlock 1Password."""

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_VARIABLE = re.compile(rf"\$({VARIABLE_NAME.pattern})|\$\{{({VARIABLE_NAME.pattern})\}}")
_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|APIKEY|(^|_)(KEY|PASS|PAT|AUTH|DSN|COOKIE|CREDENTIALS?))(_|$)", re.I
)
_NOT_A_CREDENTIAL = re.compile(r"(PROJECT|TEAM|SPACE|PUBLIC)_KEY|_(FILE|PATH|DIR|SOCK|TYPE|MODE|METHOD|USER)$", re.I)
_KEY_LINE = re.compile(r"[A-Za-z0-9+/]{60,}")
_LOGIN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*://)([^/:\s]*)(?::([^/\s]*))?@")


def is_credential_name(name: str) -> bool:
    name = name.replace("-", "_")
    return bool(_CREDENTIAL.search(name)) and not _NOT_A_CREDENTIAL.search(name)


def parse_variable_name(text: str) -> str | None:
    match = _VARIABLE.fullmatch(text)
    return match[1] or match[2] if match else None


def is_reference(text: str) -> bool:
    return text.startswith("op://") or parse_variable_name(text) is not None


def _get_password(login: re.Match[str]) -> str:
    # Forges also accept a token as the user name.
    return login[2] if len(login[2]) >= 32 else login[3] or ""


class ReferenceResolver:
    """Resolves the references of one file, and collects every credential in it."""

    def __init__(self, environ: Mapping[str, str], secrets: bool, except_keys: tuple[str, ...] = ()) -> None:
        """Without `secrets`, only the credentials whose keys start with one of `except_keys` are resolved."""
        self._except_keys = except_keys
        self.environ = environ
        self.resolves_secrets = secrets
        self.credentials: dict[str, str] = {}
        """Each credential's value, by full key."""
        self.sources: dict[str, str] = {}
        """Each reference as it was written, by full key."""
        self._secrets: set[str] = set()
        self._vault_cache: dict[str, str] = {}

    @property
    def secrets(self) -> tuple[str, ...]:
        """Longest first, so that masking one never leaves a part of another."""
        return tuple(sorted((s for s in self._secrets if len(s) >= MIN_SECRET_LENGTH), key=lambda s: (-len(s), s)))

    def resolve_value(self, text: str, key: str, credential: bool) -> str:
        name = parse_variable_name(text)
        in_vault = text.startswith("op://")
        credential = credential or in_vault or is_credential_name(name or "")
        if name or in_vault:
            self.sources[key] = f"${name}" if name else text
        withheld = not (self.resolves_secrets or key.startswith(self._except_keys))
        if credential and withheld:
            text = ""
        elif name:
            text = self._read_environment(name, key)
        elif in_vault:
            text = self._read_vault(text, key)
        if credential:
            text = self.credentials[key] = text.strip()
        self.collect_secrets(text, credential)
        if withheld and (login := _LOGIN.match(text)) and _get_password(login):
            return login[1] + text[login.end() :]
        return text

    def collect_secrets(self, value: str, credential: bool) -> None:
        if credential:
            self._secrets.add(value.strip())
            if "PRIVATE KEY" in value:  # each line counts, except the first, which is alike in all keys of a type
                self._secrets.update(_KEY_LINE.findall(value.replace("\\n", "\n"))[1:])
        if login := _LOGIN.match(value):
            self._secrets.update((_get_password(login), unquote(_get_password(login))))

    def mask_secrets(self, message: str) -> str:
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            for form in (secret, repr(secret)[1:-1]):
                pattern = (
                    re.escape(form) if len(secret) >= MIN_SECRET_LENGTH else f"(?<=['\"]){re.escape(form)}(?=['\"])"
                )
                message = re.sub(pattern, "***", message)
        return message

    def _read_environment(self, name: str, key: str) -> str:
        if value := self.environ.get(name, "").strip():
            return value
        state = "empty" if name in self.environ else "not set"
        raise SettingsError(f"{key} reads ${name}, which is {state}; export {name} before starting")

    def _read_vault(self, address: str, key: str) -> str:
        if address not in self._vault_cache:
            try:
                result = subprocess.run(
                    ["op", "read", "--no-newline", address],
                    env=dict(self.environ),
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    encoding="utf-8",
                    errors="replace",
                    timeout=OP_TIMEOUT,
                )
            except subprocess.TimeoutExpired:
                raise SettingsError(f"{key}: `op read` gave no answer in {OP_TIMEOUT}s; unlock 1Password") from None
            except (OSError, ValueError) as error:
                raise SettingsError(f"{key} needs the 1Password CLI; put `op` on the PATH ({error})") from None
            if result.returncode or not result.stdout.strip():
                cause = " ".join(result.stderr.split())[:300] or "it gave no value"
                raise SettingsError(f"{key}: `op read {address}` failed ({cause}); check the address and `op signin`")
            self._vault_cache[address] = result.stdout
        return self._vault_cache[address]
