"""Keeps a nudge plain text. Chat services make mentions and labelled links even in a message that is sent as text."""

import re

_MARKUP = re.compile(
    r"""(?P<url>https?://[^\s<>\]]+)
    | (?P<tag><(?=[!@\#/a-z]))  # as in <!channel>, <@U1>, <https://example.org|label> and <a href>
    | (?P<link>\](?=\(|:(?!\d)))  # a Markdown link or its definition, but no IPv6 address with a port
    | (?P<email>(?<=[a-z0-9])@(?!everyone|here)(?=[\w-]+\.[a-z]))
    | (?P<mention>@(?=\S))""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_REPLACEMENTS = {"tag": "\u2039", "link": "] ", "email": "@", "mention": "\uff20"}


def neutralize_markup(text: str) -> str:
    """Return `text` with no mention, tag or labelled link. URLs and email addresses remain usable."""
    return _MARKUP.sub(lambda match: _REPLACEMENTS.get(match.lastgroup or "") or match[0].replace("@", "%40"), text)
