"""The dashboard's side of the server, without a browser."""

import anyio
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.control import overview
from runtime.control.markdown import MAX_TEXT_LENGTH, parse_markdown
from runtime.control.requests import GetChange
from runtime.control.views import Element
from runtime.domain.model.settings import ServerSettings
from runtime.domain.rules import ladder
from runtime.testing.harness import virtual
from runtime.web import origin_checks

PIECES = ["[", "](", ")", "<", ">", "!", "javascript:", "https://a", "&#106;", "*", "`", "\n", "- ", "|", " ", "a"]


def iterate_elements(nodes):
    for node in nodes:
        if isinstance(node, Element):
            yield node
            yield from iterate_elements(node.children)


def test_markdown_becomes_a_tree():
    item = Element("li", [Element("code", ["a"]), " ", Element("a", ["b"], "https://example.org")])
    assert parse_markdown("3. `a` [b](https://example.org)\n\n<b>c") == [
        Element("ol", [item], start=3),
        Element("p", ["<b>c"]),
    ]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_every_link_has_a_safe_scheme(text):
    assert all(
        entry.href.startswith("https://") == (entry.tag == "a") for entry in iterate_elements(parse_markdown(text))
    )


@pytest.mark.parametrize("text", ["a" * (MAX_TEXT_LENGTH + 1), "*" * 3000 + "a" + "*" * 3000], ids=["long", "deep"])
def test_text_past_the_limits_is_shown_as_written(text):
    assert msgspec.to_builtins(parse_markdown(text)) == [{"tag": "pre", "children": [text]}]


@pytest.mark.parametrize("host", ["127.0.0.1:9464", "[::1]:80", "LOCALHOST:1", "10.0.0.7", "fleet.example.org.:443"])
def test_known_hosts_are_served(host):
    assert origin_checks.get_host_error({"host": host}, ServerSettings(names=("Fleet.example.org",))) is None


@pytest.mark.parametrize("host", ["", "other.test", "127.0.0.1.other.test", "localhost.other.test:9464", "[::1"])
def test_other_hosts_are_refused(host):
    assert "server.names" in origin_checks.get_host_error({"host": host}, ServerSettings())


@pytest.mark.parametrize(
    ("headers", "refused"),
    [
        ({}, False),
        ({"sec-fetch-site": "same-origin", "origin": "https://proxy.test"}, False),
        ({"origin": "http://10.0.0.7:9464"}, False),
        ({"sec-fetch-site": "same-site"}, True),
        ({"origin": "http://10.0.0.7:3000"}, True),
        ({"origin": "null"}, True),
    ],
)
def test_only_the_dashboards_own_origin_may_call(headers, refused):
    assert bool(origin_checks.get_origin_error({"host": "10.0.0.7:9464", **headers})) == refused


def test_option_text_is_not_expanded_as_an_option_number():
    assert ladder.expand_option_number("Option 2", ["Option 2", "Option 1"]) == "Option 2"


@virtual
async def test_change_query_waits_for_a_commit(harness):
    fleet = (await harness.start()).fleet
    await anyio.sleep(31)

    async def time_poll(after):
        start_time = anyio.current_time()
        return await overview.wait_for_change(fleet, GetChange(after)), anyio.current_time() - start_time

    seen, waited = await time_poll(-1)
    assert waited == 0
    assert await time_poll(seen) == (seen, pytest.approx(GetChange().timeout))
    fleet.store.open_values("test")["changed"] = True
    later, waited = await time_poll(seen)
    assert later > seen
    assert waited < 1
    fleet.stop.set()
    assert (await time_poll(later))[1] == 0
