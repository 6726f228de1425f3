"""A conformance check may be skipped only for a port that the adapter lacks, so removing a port fails a test."""

from pkgutil import resolve_name

import pytest

from runtime.domain.ports import tracker as ports
from tests.support.conformance import MISSING_FEATURES

CLIENT_CLASSES = {
    "github": "adapters.trackers.github.client:GitHubClient",
    "forgejo": "adapters.trackers.forgejo.client:ForgejoClient",
    "gitlab": "adapters.trackers.gitlab.client:GitLabClient",
    "linear": "adapters.trackers.linear:LinearClient",
    "jira": "adapters.trackers.jira:RestClient",
    "jira-mcp": "adapters.trackers.jira:McpClient",
    "slack": "adapters.chat.client:ChatClient",
    "discord": "adapters.chat.client:ChatClient",
    "local": "adapters.trackers.local.client:LocalClient",
    "memory": "runtime.testing.memory:MemoryClient",
}


@pytest.mark.parametrize("kind", MISSING_FEATURES)
def test_no_implemented_port_may_be_skipped(kind):
    client_class = resolve_name(CLIENT_CLASSES[kind])
    names = (name for name in MISSING_FEATURES[kind] if name.isidentifier())
    assert [name for name in names if issubclass(client_class, getattr(ports, name))] == []
