"""The gateway's decisions about hosts, as pure functions. Nothing here opens a connection."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.domain.errors import SettingsError
from runtime.domain.rules.hosts import HostPattern, classify_address, normalize_host, parse_host_pattern
from runtime.execution.gateway.errors import HostRefused
from runtime.execution.gateway.policy import Endpoint, HostPolicy, list_forwards, select_routable
from runtime.execution.gateway.proxies import bypass_proxy, find_proxy
from runtime.settings.load import parse_settings

ADDRESS_CLASSES = {
    "loopback": "127.0.0.1 127.255.0.9 0.0.0.0 0.1.2.3 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
    "link-local": "169.254.169.254 169.254.0.1 fe80::1 ::ffff:169.254.169.254 ::a9fe:a9fe 64:ff9b::a9fe:a9fe",
    "metadata": "100.100.100.200 168.63.129.16 fd00:ec2::254 ::ffff:100.100.100.200",
    "multicast": "224.0.0.1 ff02::1",
    "routable": "192.0.2.1 10.0.0.1 192.168.1.1 100.64.0.1 2001:db8::1 fd12::1 ::ffff:192.0.2.1",
}


@pytest.mark.parametrize("expected", ADDRESS_CLASSES)
def test_addresses_are_classified(expected):
    addresses = ADDRESS_CLASSES[expected].split()
    assert {text: classify_address(ip_address(text)) for text in addresses} == dict.fromkeys(addresses, expected)


@given(st.ip_addresses(v=4))
def test_an_ipv4_address_keeps_its_class_inside_an_ipv6_address(address):
    embeddings = (f"::ffff:{address}", f"64:ff9b::{address}")
    assert {classify_address(ip_address(text)) for text in embeddings} == {classify_address(address)}


@pytest.mark.parametrize("host", ["2130706433", "0x7f.1", "0177.0.0.1", "127.1", "a b", "a..b", "", "fe80::1%eth0"])
def test_ambiguous_hosts_are_invalid(host):
    with pytest.raises(ValueError, match="not a host name"):
        normalize_host(host)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Docs.Example.ORG. ", ("docs.example.org", None)),
        ("https://docs.example.org/", ("docs.example.org", None)),
        ("*.corp.example:8443", ("*.corp.example", 8443)),
        ("bücher.example", ("xn--bcher-kva.example", None)),
        ("[::1]:5432", ("::1", 5432)),
        ("2001:DB8:0::1", ("2001:db8::1", None)),
    ],
)
def test_patterns_are_parsed_and_normalized(text, expected):
    assert parse_host_pattern(text) == expected == parse_host_pattern(str(HostPattern(*expected)))


def build_policy(phase="agent", allowed=("docs.example.org", "*.corp.example", "db.example:5432", "localhost:8081")):
    patterns = list(map(parse_host_pattern, allowed))
    model_hosts = [HostPattern("model.corp.example")]
    forwards = list_forwards(patterns, model_hosts)
    return HostPolicy(phase=phase, allowed=patterns, model_hosts=model_hosts, forwards=forwards)


@pytest.mark.parametrize(
    ("host", "port", "needs_approval"),
    [
        ("docs.example.org", 443, False),
        ("docs.example.org", 22, True),
        ("a.b.corp.example", 80, False),
        ("corp.example", 443, True),
        ("evilcorp.example", 443, True),
        ("docs.example.org.evil.example", 443, True),
        ("db.example", 5432, False),
        ("db.example", 443, True),
    ],
)
def test_the_agent_reaches_only_listed_hosts_and_setup_reaches_any(host, port, needs_approval):
    assert build_policy().needs_approval(Endpoint(host, port)) is needs_approval
    assert build_policy("setup").needs_approval(Endpoint(host, port)) is False


@pytest.mark.parametrize("phase", ["setup", "agent"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "app.localhost", "::1", "169.254.169.254"])
def test_no_phase_reaches_loopback_or_link_local_addresses(phase, host):
    with pytest.raises(HostRefused, match="request_host cannot allow it"):
        build_policy(phase).needs_approval(Endpoint(host, 80))


def test_a_wildcard_opens_no_second_route_to_the_model():
    with pytest.raises(HostRefused, match="only through the gateway"):
        build_policy().needs_approval(Endpoint("model.corp.example", 443))


def test_only_the_listed_loopback_port_is_forwarded():
    endpoints = [
        ("127.0.0.1", 8081),
        ("localhost", 8081),
        ("127.0.0.1", 8082),
        ("127.0.0.2", 8081),
        ("docs.example.org", 8081),
    ]
    forwards = [build_policy().find_forward(Endpoint(*endpoint)) for endpoint in endpoints]
    assert forwards == [("localhost", 8081), ("localhost", 8081), None, None, None]
    assert list_forwards([HostPattern("127.0.0.1", 80)], []) == {}, "the sandbox could not listen on it"


def test_only_routable_addresses_of_a_name_are_dialled():
    endpoint = Endpoint("docs.example.org", 443)
    addresses = list(map(ip_address, ("127.0.0.1", "2001:db8::1", "169.254.169.254", "192.0.2.1")))
    assert list(map(str, select_routable(endpoint, addresses))) == ["192.0.2.1", "2001:db8::1"]
    with pytest.raises(HostRefused, match=r"resolves to a loopback address.*127\.0\.0\.1:PORT"):
        select_routable(endpoint, addresses[::2])


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("example.org", "http://proxy:3128"),
        ("notcorp.example", "http://proxy:3128"),
        ("corp.example", None),
        ("mirror.corp.example", None),
        ("10.1.2.3", None),
        ("localhost", None),
    ],
)
def test_the_operator_proxy_is_used_outside_no_proxy(host, expected):
    variables = {"HTTPS_PROXY": "proxy:3128", "no_proxy": ".Corp.example, 10.0.0.0/8"}
    assert find_proxy(variables, "https", Endpoint(host, 443)) == expected
    assert find_proxy(variables, "http", Endpoint(host, 80)) is None


def test_with_an_open_network_model_calls_skip_the_operator_proxy():
    assert bypass_proxy({}, "127.0.0.1") == {}
    assert bypass_proxy({"http_proxy": "proxy:3128", "NO_PROXY": "a"}, "127.0.0.1")["no_proxy"] == "a,127.0.0.1"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ('allow_hosts = ["*"]', 'network = "open"'),
        ('allow_hosts = ["localhost"]', "needs a port"),
        ('allow_hosts = ["127.0.0.1:80"]', "below 1024"),
        ('allow_hosts = ["169.254.169.254"]', "link-local"),
        ('allow_hosts = ["10.0.0.0/8"]', "address range"),
        ('allow_hosts = ["example.org:99999"]', "1 to 65535"),
        ('allow_hosts = ["a.example, b.example"]', "not a host name"),
        ('network = "restricted"\nsandbox = "none"', 'needs sandbox = "bubblewrap"'),
    ],
)
def test_unusable_network_settings_are_refused_with_the_cause(setting, expected, tmp_path):
    executor = f'[executors.main]\nkind = "command"\ncommand = ["true"]\n{setting}\n'
    with pytest.raises(SettingsError, match=rf"executors\.main\..*{expected}"):
        parse_settings(f'{executor}[trackers.main]\nkind = "memory"\n[agents.IMP]\n', tmp_path / "fleet.toml")
