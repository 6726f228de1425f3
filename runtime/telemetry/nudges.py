"""Sends nudges through Apprise, which is slow to import and so is imported lazily."""

from collections.abc import Sequence

import anyio.to_thread
lazy from apprise import Apprise, NotifyFormat

from runtime.domain.errors import SettingsError
from runtime.tls import TRUST_ADVICE, get_bundle_path


def check_targets(urls: Sequence[str]) -> None:
    for number, url in enumerate(urls, 1):
        if not Apprise().add(url):
            example = "tgram://TOKEN/CHAT or jsons://example.org/hook"
            raise SettingsError(f"nudge.urls: address {number} is not one that Apprise knows, such as {example}.")


async def send_nudge(urls: Sequence[str], title: str, body: str) -> str | None:
    """Return the error, or None if any of `urls` accepted the nudge: a retry would repeat it to that one."""

    def notify_targets() -> str | None:
        errors = [_notify_target(url, title, body) for url in urls]
        return None if None in errors else " ".join(dict.fromkeys(filter(None, errors)))

    return await anyio.to_thread.run_sync(notify_targets, abandon_on_cancel=True)


def _notify_target(url: str, title: str, body: str) -> str | None:
    """Apprise's log may quote the address's token, so the error has none of its text."""
    notifier = Apprise(url)
    for service in notifier:
        if service.verify_certificate:  # the services pass it to `requests`, which also takes a path
            service.verify_certificate = get_bundle_path()  # type: ignore[assignment]
    with notifier.notify(title=title, body=body, body_format=NotifyFormat.TEXT) as result:
        if result:
            return None
        if any("connection error" in entry.message.lower() for entry in result.logs()):  # Apprise omits the cause
            advice = f"check the address, and if the server's certificate is private, {TRUST_ADVICE}"
            return f"The connection failed; {advice}."
    return "The message was not accepted."
