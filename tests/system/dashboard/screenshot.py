"""Takes the manual's screenshot: `python -m tests.system.dashboard.screenshot`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tests.system.dashboard.browser import launch_chromium, open_page
from tests.system.dashboard.fixtures import create_busy_fleet, wait_until_busy

if __name__ == "__main__":
    with TemporaryDirectory() as root, launch_chromium() as browser:
        fleet = create_busy_fleet(Path(root))
        try:
            wait_until_busy(fleet.start())
            page = browser.new_page(viewport={"width": 1280, "height": 860}, device_scale_factor=1.25)
            open_page(page, fleet, "")
            page.locator(".need").first.wait_for()
            page.screenshot(path=Path(__file__).parents[3] / "docs" / "dashboard.png")
        finally:
            fleet.stop()
