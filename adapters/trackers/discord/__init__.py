"""Discord: a channel as a board. It owns the Discord transport, and imports `adapters.chat` and `runtime`."""

from adapters.chat.client import COSTS, create_provider
from adapters.trackers.discord.api import API_URL, DiscordTransport, Options
from runtime.api import Quota

provider = create_provider(
    "discord",
    DiscordTransport,
    options=Options,
    env={"api_key": "DISCORD_BOT_TOKEN"},
    endpoint=API_URL,
    quota=Quota(
        requests_per_hour=180_000,
        costs=COSTS,
        note="Discord allows a bot 50 requests a second, and limits each channel separately.",
    ),
)
