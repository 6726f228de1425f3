"""Computes the bot's permissions in a channel, from its roles and the channel's overwrites."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from adapters.trackers.discord.payloads import Channel, Member, Role

ADMINISTRATOR = 1 << 3
REQUIRED_PERMISSIONS = {
    "View Channel": 1 << 10,
    "Read Message History": 1 << 16,
    "Send Messages": 1 << 11,
    "Create Public Threads": 1 << 35,
    "Send Messages in Threads": 1 << 38,
    "Add Reactions": 1 << 6,
}


def describe_permission_problem(
    channel: Channel, roles: Sequence[Role], member: Member, bot_id: str, now: float
) -> str | None:
    """Return what the bot lacks in `channel`, and the fix. The id of the @everyone role is the server's."""
    granted = _combine_bits(role.permissions for role in roles if role.id in (channel.guild_id, *member.roles))
    if granted & ADMINISTRATOR:
        return None
    if member.communication_disabled_until and member.communication_disabled_until.timestamp() > now:
        return "the bot is timed out on the server, so it cannot post. Remove its timeout."
    effective = granted
    for ids in ([channel.guild_id], member.roles, [bot_id]):  # each level overrides the one before it
        overwrites = [overwrite for overwrite in channel.permission_overwrites or () if overwrite.id in ids]
        effective &= ~_combine_bits(overwrite.deny for overwrite in overwrites)
        effective |= _combine_bits(overwrite.allow for overwrite in overwrites)
    missing = {name: bit for name, bit in REQUIRED_PERMISSIONS.items() if not effective & bit}
    if not missing:
        return None
    is_overwritten = any(granted & bit for bit in missing.values())
    location = "the channel's permissions, which override the server's" if is_overwritten else "the bot's role"
    return f"the bot lacks {', '.join(missing)} there. Allow that in {location}."


def _combine_bits(bit_fields: Iterable[str]) -> int:
    return reduce(or_, map(int, bit_fields), 0)
