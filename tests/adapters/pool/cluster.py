"""A real Temporal server, real runner processes, and a network of namespaces to put them in."""

import asyncio
import re
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import msgspec
import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from temporalio.client import Client

from tests.support import components, netns
from tests.support.fleets import wait_until

TOKEN = "pool-token-0123456789"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Temporal:
    """With `durable`, it keeps its workflows across a restart."""

    def __init__(self, directory, host="127.0.0.1", durable=False):
        self.directory, self.host, self.port, self.process = directory, host, find_free_port(), None
        self.address = f"{host}:{self.port}"
        self._command = [
            components.find_program("temporal"),
            "server",
            "start-dev",
            "--headless",
            "--log-level",
            "error",
        ]
        # The server also connects to itself on loopback. Any other host is in a private namespace.
        assert host == "127.0.0.1" or netns.is_in_private_namespace()
        bind = host if host == "127.0.0.1" else "0.0.0.0"
        self._command += ["--ip", bind, "--port", str(self.port), *(["--db-filename", "temporal.db"] * durable)]
        directory.mkdir(parents=True)

    def start(self):
        with (self.directory / "output.log").open("wb") as log:
            env = {"HOME": str(self.directory)}
            self.process = subprocess.Popen(self._command, cwd=self.directory, env=env, stdout=log, stderr=log)
        wait_until(self._is_ready)
        return self

    def _is_ready(self):
        output = (self.directory / "output.log").read_text()
        assert self.process.poll() is None, output
        return f":{self.port}" in output

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def list_workflows(self, containing=""):
        """Return the id and the history of each workflow execution, whether it is running or closed."""

        async def fetch_histories():
            client = await Client.connect(self.address)
            executions = [execution async for execution in client.list_workflows() if containing in execution.id]
            handles = [client.get_workflow_handle(execution.id, run_id=execution.run_id) for execution in executions]
            return [
                (handle.id, b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events))
                for handle in handles
            ]

        return asyncio.run(fetch_histories())


def build_pool_tables(temporal, agent_table, queue="boardmate", **link):
    """Return the keyword arguments for `FleetProcess` that define a pool."""
    link = {"listen": f"{temporal.host}:{find_free_port()}", **link}
    pool = {"kind": "temporal", "address": temporal.address, "task_queue": queue, "runs": "agent", "link": link}
    return {"executors": {"agent": agent_table, "pool": pool}}


class Runner:
    """`boardmate runner` on a copy of a fleet's file, with none of that fleet's environment."""

    def __init__(self, fleet, name, slots=2, env=None, prefix=()):
        self.name, self.directory, self.process = name, fleet.directory.parent / f"runner-{name}", None
        self.directory.mkdir()
        (self.directory / "fleet.toml").write_bytes(msgspec.toml.encode(fleet.tables))
        self._env = {"PATH": fleet.env["PATH"], "HOME": str(self.directory), "POOL_TOKEN": TOKEN, **(env or {})}
        self._command = [*prefix, sys.executable, "-m", "runtime", "runner", "--slots", str(slots), "--port", "0"]

    def start(self, wait=True):
        with (self.directory / "output.log").open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(self._command, cwd=self.directory, env=self._env, **streams)
        return self.wait_for_output("Taking runs") if wait else self

    def wait_for_output(self, text):
        wait_until(lambda: text in self.read_output() or self.process.poll() is not None)
        assert text in self.read_output()
        return self

    def read_output(self):
        return (self.directory / "output.log").read_text(errors="replace")

    def fetch_metrics(self):
        return httpx.get(re.search(r"http://\S+/metrics", self.read_output())[0], trust_env=False, timeout=60).text

    def has_prompt(self, prompt):
        return prompt["cwd"].startswith(f"{self.directory}/")

    def kill(self):
        """Kill the runner and its agents, as a host failure would."""
        if self.process and self.process.poll() is None:
            descendants = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            self.process.wait()
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()


class Network:
    """A bridge in the test's own private namespace, and a further namespace on it for each host."""

    BRIDGE_ADDRESS = "10.77.0.1"

    def __init__(self):
        assert netns.is_in_private_namespace()
        self._ip, self._namespace_processes = components.find_program("ip"), {}
        if subprocess.run([self._ip, "link", "add", "br0", "type", "bridge"], capture_output=True).returncode:
            components.report_missing("permission to create a bridge")
        self._run_ip("addr", "add", f"{self.BRIDGE_ADDRESS}/24", "dev", "br0")
        self._run_ip("link", "set", "br0", "up")

    def _run_ip(self, *arguments, prefix=()):
        subprocess.run([*prefix, self._ip, *arguments], check=True)

    def add_host(self, name):
        """Create a namespace, and return the command prefix that enters it."""
        command = [components.find_program("unshare"), "--net", "sh", "-c", "echo; exec cat"]
        namespace_process = self._namespace_processes[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert namespace_process.stdout.readline()
        prefix = [components.find_program("nsenter"), f"--net=/proc/{namespace_process.pid}/ns/net"]
        self._run_ip(
            "link", "add", f"to-{name}", "type", "veth", "peer", "name", "eth0", "netns", str(namespace_process.pid)
        )
        self._run_ip("link", "set", f"to-{name}", "master", "br0", "up")
        self._run_ip("addr", "add", f"10.77.0.{len(self._namespace_processes) + 1}/24", "dev", "eth0", prefix=prefix)
        for device in ("lo", "eth0"):
            self._run_ip("link", "set", device, "up", prefix=prefix)
        return prefix

    def disconnect_host(self, name):
        """Drop the host's packets without notifying either end."""
        self._run_ip("link", "set", f"to-{name}", "nomaster")

    def reconnect_host(self, name):
        self._run_ip("link", "set", f"to-{name}", "master", "br0")

    def close(self):
        for namespace_process in self._namespace_processes.values():
            namespace_process.communicate()


def create_certificate(directory, address, *host_names):
    """Write a self-signed certificate for `address`, and return the link's TLS settings for it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "coordinator")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    names = [x509.IPAddress(ip_address(address)), *map(x509.DNSName, host_names)]
    builder = builder.add_extension(x509.SubjectAlternativeName(names), False)
    pem, directory = serialization.Encoding.PEM, directory / "tls"
    directory.mkdir(parents=True)
    (directory / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {
        "cert_file": f"{directory}/cert.pem",
        "key_file": f"{directory}/key.pem",
        "ca_file": f"{directory}/cert.pem",
    }


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
