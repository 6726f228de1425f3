"""Real Chromium, which can reach nothing but this machine's loopback address."""

import json
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support import components

# The first four start renderers for the browser's own interface, which cost as much CPU as the page under test.
# The others repeat Playwright's defaults, since Chromium reads only the last `--disable-features`.
DISABLED_FEATURES = [
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "PreloadTopChromeWebUI", "SpareRendererForSitePerProcess"),
    *("DestroyProfileOnBrowserClose", "HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "PaintHolding"),
    *("AimEnabled", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints"),
]
FLAGS = [
    f"--disable-features={','.join(DISABLED_FEATURES)}",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.example.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launch_chromium():
    expect.set_options(timeout=60_000)
    program = components.find_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


def open_page(page, fleet, route=""):
    """Go to `route`. A new page gets the token in its storage, since the sign-in link would load the overview first."""
    if page.url == "about:blank":
        page.add_init_script(f"sessionStorage.token = {json.dumps(fleet.token)}")
    page.goto(f"{fleet.url}/#/{route}")


def open_item(page, fleet, name):
    open_page(page, fleet, f"item?key=main/{name}")


def pause_clock(page):
    """Stop the page's timers, so that only `page.clock.run_for` ends a delay. Call it before the first navigation."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)


def get_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def get_card(page, name):
    """Return the "Needs you" entry that has an element whose whole text is `name`."""
    return page.locator(".need").filter(has=page.get_by_text(name, exact=True))


def press_button(scope, name):
    """Activate a button by keyboard. A press is ignored while the button's meaning has only just changed."""
    button = get_button(scope, name)
    expect(button).not_to_have_attribute("aria-disabled", "true")
    expect(button).not_to_have_attribute("data-settling", "meaning")
    button.press("Enter")
