"""Throwaway keys for signing commits."""

import subprocess
import tempfile


def create_ssh_key(directory, passphrase=""):
    """Return the private key's text, and the git options that verify its signatures."""
    path = directory / "signing-key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    (directory / "signers").write_text(f"* {path.with_suffix('.pub').read_text()}")
    return path.read_text().strip(), f"-c gpg.ssh.allowedSignersFile={directory / 'signers'}"


def create_pgp_key(directory):
    """Return the same as `create_ssh_key`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # the path of gpg's socket must be short
        gpg = ["gpg", "--homedir", home, "--batch", "--quiet", "--pinentry-mode=loopback", "--passphrase="]
        subprocess.run([*gpg, "--quick-generate-key", "bot@example.org", "ed25519"], check=True)
        key = subprocess.check_output([*gpg, "--armor", "--export-secret-keys"], text=True)
        (directory / "public.gpg").write_bytes(subprocess.check_output([*gpg, "--export"]))
        subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)
    program = directory / "verify"
    options = f"--homedir {directory} --no-autostart --trust-model always --keyring {directory}/public.gpg"
    program.write_text(f'#!/bin/sh\nexec gpg {options} "$@"\n')
    program.chmod(0o755)
    return key.strip(), f"-c gpg.program={program}"
