"""The files in deploy/, each checked by its own tool. None of these tests starts a service or a container."""

import json
import secrets
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from runtime.settings.load import parse_settings
from tests.support import components, netns
from tests.support.fleets import wait_until

DEPLOY = Path(__file__).parents[3] / "deploy"


def run_program(*arguments, check=True, **env):
    result = subprocess.run(
        list(map(str, arguments)), env={"PATH": "/usr/bin:/bin", **env}, capture_output=True, text=True
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@pytest.mark.parametrize("platform", ["systemd", "compose", "kubernetes"])
def test_the_fleet_file_loads_and_writes_only_to_the_state_volume(platform):
    path = DEPLOY / platform / "fleet.toml"
    settings = parse_settings(
        path.read_text(), path, {"FORGEJO_TOKEN": "a-dummy-token", "ANTHROPIC_API_KEY": "a-dummy-key"}
    )
    assert settings.state_dir.parent == settings.memory.path.parent == Path("/var/lib/boardmate").resolve()
    assert (settings.server.host, settings.server.port) == ("127.0.0.1" if platform == "systemd" else "0.0.0.0", 9464)
    assert settings.executors["claude"].sandbox == "bubblewrap"


def test_the_image_includes_every_input_of_the_wheel():
    wheel = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for path in (*wheel["packages"], *wheel["force-include"]):
        assert f"COPY {path} {path}" in (DEPLOY / "Containerfile").read_text()
        assert f"!{path}" in (DEPLOY / "Containerfile.dockerignore").read_text()


def test_systemd_accepts_the_unit_and_rates_it_as_confined(tmp_path):
    analyze, unit = components.find_program("systemd-analyze"), tmp_path / "boardmate.service"
    text = (DEPLOY / "systemd/boardmate.service").read_text()
    unit.write_text(text.replace("/opt/boardmate/bin", str(Path(sys.executable).parent)))
    assert "boardmate.service" not in run_program(analyze, "verify", unit).stderr
    assert " OK " in run_program(analyze, "security", "--offline=yes", unit).stdout.splitlines()[-1]


def test_compose_accepts_the_stack_and_every_file_that_it_names_exists(tmp_path):
    config = (
        components.find_program("docker-compose"),
        "-f",
        DEPLOY / "compose/compose.yaml",
        "--env-file",
        "/dev/null",
    )
    config += ("config", "--format", "json")
    assert "GRAFANA_PASSWORD" in run_program(*config, check=False, HOME=str(tmp_path)).stderr
    services = json.loads(run_program(*config, HOME=str(tmp_path), GRAFANA_PASSWORD="dummy").stdout)["services"]
    assert set(services) == {"forgejo", "boardmate", "prometheus", "grafana"}
    build = services["boardmate"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()
    for service in services.values():
        assert all(Path(volume["source"]).exists() for volume in service["volumes"] if volume["type"] == "bind")
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_control_plane(directory):
    """Run an API server with no nodes. Yield a kubectl command line that is configured for that server only."""
    kubectl, etcd, server = map(components.find_configured_program, ("kubectl", "etcd", "kube-apiserver"))
    client_url, peer_url, port = (
        f"http://127.0.0.1:{find_free_port()}",
        f"http://127.0.0.1:{find_free_port()}",
        find_free_port(),
    )
    token, key = secrets.token_hex(16), directory / "key.pem"
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    key_format = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*key_format))
    flags = {
        etcd: {"data-dir": directory / "etcd", "listen-client-urls": client_url, "advertise-client-urls": client_url}
        | {"listen-peer-urls": peer_url},
        server: {"etcd-servers": client_url, "cert-dir": directory, "token-auth-file": directory / "tokens.csv"}
        | {"bind-address": "127.0.0.1", "advertise-address": "127.0.0.1", "secure-port": port}
        | {"service-account-key-file": key, "service-account-signing-key-file": key}
        | {"service-account-issuer": "https://example.invalid", "endpoint-reconciler-type": "none"},
    }
    arguments = [
        kubectl,
        "--kubeconfig=/dev/null",
        f"--cache-dir={directory}/cache",
        f"--server=https://127.0.0.1:{port}",
    ]
    arguments += [f"--token={token}", f"--certificate-authority={directory}/apiserver.crt"]
    with ExitStack() as stack, (directory / "log").open("w") as log:
        for program, options in flags.items():
            command = [program, *(f"--{name}={value}" for name, value in options.items())]
            process = stack.enter_context(subprocess.Popen(command, env={}, stdout=log, stderr=log))
            stack.callback(process.kill)

        def is_ready():
            assert process.poll() is None, (directory / "log").read_text()
            return run_program(*arguments, "get", "--raw=/readyz", check=False).returncode == 0

        wait_until(is_ready)
        yield arguments


@netns.private
def test_a_real_api_server_accepts_the_manifests_and_admits_their_pod(tmp_path):
    with run_control_plane(tmp_path) as kubectl:
        applied = run_program(
            *kubectl, "apply", "--validate=strict", "--warnings-as-errors", "-k", DEPLOY / "kubernetes"
        )
        assert applied.stdout.count(" created") == 5
        runner = run_program(*kubectl, "apply", "--validate=strict", "-f", DEPLOY / "runner/deployment.yaml")
        assert runner.stdout.count(" created") == 3
        kubectl += ["--namespace=boardmate"]
        pod = json.loads(run_program(*kubectl, "get", "statefulset/boardmate", "-o", "json").stdout)["spec"][
            "template"
        ]["spec"]
        # The server silently drops the fields of features that it lacks.
        assert pod["hostUsers"] is False and pod["containers"][0]["securityContext"]["procMount"] == "Unmasked"

        # These steps replace the controllers, which are not running.
        run_program(*kubectl, "create", "serviceaccount", "default")
        pod["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": "state-boardmate-0"}})
        (path := tmp_path / "pod.json").write_text(
            json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "boardmate-0"}, "spec": pod})
        )
        run_program(*kubectl, "create", "--dry-run=server", "-f", path)
