"""Discord's mentions. The rest of its markup is Markdown already."""

import re
from collections.abc import Container

SNOWFLAKE = re.compile(r"[1-9][0-9]{14,18}")
_MENTION = re.compile(rf"(?<![\w/<])@({SNOWFLAKE.pattern})\b")
_ENCODED_MENTION = re.compile(r"<@([!&]?)([0-9]+)>")


def encode_text(text: str, trusted_ids: Container[str]) -> str:
    return _MENTION.sub(lambda match: f"<{match[0]}>" if match[1] in trusted_ids else match[0], text)


def decode_text(text: str, bot_id: str, bot_role_id: str | None) -> str:
    """Decode the mentions in `text`. The bot's role counts as the bot: the picker shows both under one name."""

    def decode_mention(match: re.Match[str]) -> str:
        if match[1] != "&":
            return f"@{match[2]}"
        return f"@{bot_id}" if match[2] == bot_role_id else match[0]

    return _ENCODED_MENTION.sub(decode_mention, text)


def get_timestamp(snowflake: str) -> float:
    return int(snowflake) / 2**22 / 1000 + 1_420_070_400
