"""The Slack adapter: a channel as a board. It owns the Slack transport, and imports `adapters.chat` and `runtime`."""

from adapters.chat.client import COSTS, create_provider
from adapters.trackers.slack.api import Options, SlackTransport
from runtime.api import Quota

provider = create_provider(
    "slack",
    SlackTransport,
    options=Options,
    env={"api_key": "SLACK_BOT_TOKEN"},
    endpoint="https://slack.com/api",
    quota=Quota(
        writes_per_hour=3600,
        costs=COSTS,
        note="Slack allows about one post a second in a channel, and limits each other method separately.",
    ),
    project_url=lambda connection: f"https://slack.com/app_redirect?channel={connection.options.channel}",
)
