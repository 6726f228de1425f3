"""In Chromium: the token does not leak, cross-origin requests are rejected, and issue text is never markup."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.fleets import wait_until
from tests.support.scripted_agent import call_tool
from tests.system.dashboard.browser import open_page

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>"
LINKS = "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) [c](data:text/html,x) [d](/api/pause) [e](//x.test)"


@contextmanager
def serve_other_site(port=0):
    """Answers everything with a page. Yields its address and the headers of each request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(f"{self.path} {self.headers}")
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<p>Another page</p>")

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


@pytest.mark.new_page
def test_the_printed_link_signs_in_and_the_token_is_in_no_address_or_cookie(page, fleet):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url.partition("#")[0]))
    page.goto(fleet.run_command("dashboard").stdout.strip())
    expect(page.get_by_text("Nothing needs you.")).to_be_visible()
    assert all(url.startswith(fleet.url + "/") for url in requested_urls)
    assert fleet.token not in str([requested_urls, page.url, page.context.storage_state()])
    assert page.context.cookies() == []


@pytest.mark.new_page
def test_signing_in_staying_and_signing_out(page, fleet):
    page.goto(fleet.url)
    page.get_by_label("paste").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not the token")
    page.get_by_label("paste").fill(fleet.link)
    page.keyboard.press("Enter")
    page.get_by_label("Stay signed in").check()
    another = page.context.new_page()
    another.goto(fleet.url)
    expect(another.locator(".fleet-status")).to_have_text("Running")
    another.get_by_role("button", name="Sign out").click()
    expect(another.get_by_role("button", name="Sign in")).to_be_visible()
    assert fleet.token not in str(page.context.storage_state())


def test_markup_in_an_item_stays_text(page, fleet):
    text = f"{MARKUP}\n\n{LINKS} ![pixel](https://x.test/p.png) (See https://example.org/.)"
    name = fleet.offer_item(MARKUP, [call_tool("ask", question=text, options=[MARKUP, "No"])])
    wait_until(lambda: fleet.get_state(name) == "parked")
    fleet.post_action("edit", item=name, body=text, add_labels=["<b>label</b>"])
    for route, shown in (("", ".need .prose"), (f"item?key=main/{name}", "[aria-label=Description] .prose")):
        open_page(page, fleet, route)
        expect(page.locator(shown)).to_contain_text(MARKUP)
        expect(page.locator("main :is(img, script, b)")).to_have_count(0)
        links = page.locator("main a").evaluate_all("links => links.map((link) => link.getAttribute('href'))")
        assert {link for link in links if link[0] != "#"} == {"https://x.test/p.png", "https://example.org/"}
    error_name = page.evaluate("() => { try { document.body.innerHTML = '<p>' } catch (error) { return error.name } }")
    assert error_name == "TypeError"


def test_markup_in_a_refused_host_stays_text(page, fleet):
    name = fleet.add_item("Read the docs")
    refused = {"address": f"{MARKUP}:443", "reason": f"{MARKUP} is not allowed", "agent": "IMP", "at": 1}
    detail = fleet.fetch_query("item", item=name) | {"refused_hosts": [refused]}
    page.route("**/api/item?*", lambda route: route.fulfill(json=detail))
    open_page(page, fleet, f"item?key=main/{name}")
    expect(page.locator("[aria-label='Refused hosts'] code")).to_have_text(refused["address"])
    expect(page.locator("main :is(img, script)")).to_have_count(0)


@pytest.mark.new_page
def test_page_on_another_port_cannot_read_the_token_or_post(page, fleet):
    page.goto(fleet.link)
    page.get_by_label("Stay signed in").check()
    with serve_other_site() as (address, seen):
        page.goto(address)
        assert page.evaluate("() => [localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]
        with page.expect_response("**/api/pause") as reply:
            page.evaluate(
                "url => fetch(url, { method: 'POST', mode: 'no-cors' }).catch(() => {})", f"{fleet.url}/api/pause"
            )
    assert reply.value.status == 403
    assert not fleet.fetch_query("overview")["paused"]
    assert fleet.token not in str(seen)


@pytest.mark.new_page
@pytest.mark.usefixtures("accepted_dialogs")
def test_only_a_name_in_the_fleet_file_is_served(page, fleet):
    assert page.goto(fleet.url.replace("127.0.0.1", "rebound.example.test")).status == 403
    expect(page.locator("body")).to_contain_text("add it to server.names")
    page.goto(
        fleet.run_command("dashboard", "--at", fleet.url.replace("127.0.0.1", "fleet.example.test")).stdout.strip()
    )
    page.get_by_role("button", name="Pause").click()
    expect(page.locator(".fleet-status")).to_have_text("Paused")
    fleet.post_action("resume")


@pytest.mark.new_page
def test_page_survives_a_restart_and_sends_no_token_to_another_server(page, fleet):
    port = fleet.tables["server"]["port"] = urlsplit(fleet.url).port
    page.goto(fleet.link)
    expect(page.locator(".fleet-status")).to_have_text("Running")
    fleet.stop()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    assert "is not running" in fleet.run_command("dashboard").stderr
    fleet.write_fleet_file()
    fleet.start()
    expect(page.locator(".fleet-status")).to_have_text("Running")
    fleet.stop()
    with serve_other_site(port) as (_, seen):
        expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    fleet.start()
    assert seen
    assert fleet.token not in str(seen)
