"""Signs commits with an SSH or OpenPGP key, in the fleet's own process. No sandbox and no runner gets the key."""

import io
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from runtime.domain.errors import SettingsError, WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.execution.git.command import is_fleet_committer
from runtime.execution.process.output import TailBuffer, communicate, summarize_output
from runtime.execution.process.session import open_session_leader

_TIMEOUT = 60
_KEY_DIRECTORY = "/tmp"
"""Every sandbox has a private one, which is not true of $TMPDIR. Its path is also short enough for gpg's socket."""
_ARMOR = re.compile(r"-----BEGIN (?P<type>[A-Z ]*)PRIVATE KEY(?: BLOCK)?-----")
_COMMITTER = re.compile(rb"^committer (.*) <(.*)> \d+ [+-]\d+$", re.MULTILINE)


@dataclass(frozen=True)
class CommitSigner:
    key: str = field(repr=False)
    """The text of a private key with no passphrase."""

    async def sign_commit(self, commit: bytes) -> bytes:
        """Return the signature of the raw object `commit`, which must have the fleet as its committer."""
        committers = _COMMITTER.findall(commit.partition(b"\n\n")[0])
        is_own = len(committers) == 1 and is_fleet_committer(*map(os.fsdecode, committers[0]))
        if not (commit.startswith(b"tree ") and is_own):
            raise WorkspaceError("only the fleet's own commits are signed.")
        return await self.sign_data(commit)

    async def sign_data(self, data: bytes) -> bytes:
        """Raise `WorkspaceError`. The key is on disk only during the call."""
        if (armor := _ARMOR.match(self.key)) is None:
            raise WorkspaceError(
                "the value must be the text of an SSH or OpenPGP private key, from its -----BEGIN line on, "
                "and not a path, a key id or a public key."
            )
        # A variable that was set from a file with one line has `\n` in place of each line break.
        key = "\n".join(line.strip() for line in self.key.replace("\\n", "\n").splitlines()).encode() + b"\n"
        with tempfile.TemporaryDirectory(dir=_KEY_DIRECTORY, ignore_cleanup_errors=True) as name:
            directory = Path(name)
            if armor["type"] == "PGP ":
                return await _sign_with_gpg(directory, key, data)
            (directory / "key").touch(0o600)
            (directory / "key").write_bytes(key)
            return await _run_program(["ssh-keygen", "-Y", "sign", "-n", "git", "-f", "key"], directory, data)


async def check_signing_key(repo: RepoSettings) -> None:
    """Raise `SettingsError` unless `commit.signing_key` is empty, or can sign."""
    if repo.commit.signing_key:
        try:
            await CommitSigner(repo.commit.signing_key).sign_data(b"A test of the key.\n")
        except WorkspaceError as error:
            raise SettingsError(f"repos.{repo.name}.commit.signing_key cannot be used: {error}") from None


async def _sign_with_gpg(directory: Path, key: bytes, data: bytes) -> bytes:
    gpg = ["gpg", "--batch", "--no-tty", "--quiet", "--pinentry-mode=error"]
    try:
        await _run_program([*gpg, "--import"], directory, key)
        return await _run_program([*gpg, "--armor", "--detach-sign"], directory, data)
    finally:
        with anyio.move_on_after(5, shield=True), suppress(WorkspaceError):
            await _run_program(["gpgconf", "--kill", "gpg-agent"], directory, b"")


async def _run_program(command: Sequence[str], directory: Path, stdin: bytes) -> bytes:
    """The program sees none of the operator's keys, agents or configuration."""
    environment = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C", "SSH_ASKPASS_REQUIRE": "never"}
    environment |= {"HOME": str(directory), "GNUPGHOME": str(directory)}
    output, errors = io.BytesIO(), TailBuffer()
    with anyio.move_on_after(_TIMEOUT):
        try:
            async with open_session_leader(command, directory, environment) as process:
                code = await communicate(process, output.write, errors, [stdin])
        except* OSError as group:
            raise WorkspaceError(f"{command[0]} could not run ({group.exceptions[0]}); install it.") from None
        if code:
            cause = summarize_output(str(errors))
            raise WorkspaceError(
                f"{command[0]} could not sign ({cause}); the key must be whole and have no passphrase."
            )
        return output.getvalue()
    raise WorkspaceError(f"{command[0]} did not finish within {_TIMEOUT} seconds.")
