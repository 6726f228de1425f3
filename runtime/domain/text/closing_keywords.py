"""Closing keywords: the phrases with which a merged commit or pull request closes an item."""

import re
from collections.abc import Sequence

_KEYWORD = r"(?:clos|resolv|complet)(?:e|es|ed|ing)|(?:fix)(?:es|ed|ing)?|(?:implement|reopen)(?:s|ed|ing)?"
_REFERENCE = (
    r"(?:[\w.-]{1,100}(?:/[\w.-]{1,100}){0,20})?[#!]\d+|G[HL]-\d+|\[issue:[\w./-]{0,500}\d\]"
    r"|https?://[^\s<>()\[\]]{1,500}?/(?:issues|pulls?|merge_requests|work_items|issue|browse)/(?:incident/)?[\w-]*\d"
)
_URL = r"https?://[^\s>]{1,500}+"
_SEPARATOR = r"\s*+,?\s*+(?:and\s++)?(?:issues?\s++)?"
_MAX_URLS = 10
"""One keyword applies to a whole list, which may contain other URLs. A list with more of those is not searched."""
_MARKUP = r"[*_~`\[<]{0,6}"


def disarm_closing_keywords(text: str, references: Sequence[str], *, closes_item: bool = True) -> str:
    """Put the word `item` between each closing keyword and a reference that is not among `references`.

    `does not fix #1` becomes `does not fix item #1`, which links the item and closes it on no tracker. References
    such as `ENG-7` are recognised if one of `references` has the same prefix. Without `closes_item`, a keyword
    before one of `references` is disarmed too.
    """
    prefixes = (match[1] for name in references if (match := re.fullmatch(r"([A-Za-z]\w*)-\d+", name)))
    reference = "|".join([_REFERENCE, *(rf"{prefix}-\d+" for prefix in prefixes)])
    other_url = rf"{_SEPARATOR}{_URL}"
    rest = rf"(?:{other_url}){{0,{_MAX_URLS}}}?{_SEPARATOR}(?:{reference})|(?:{other_url}){{{_MAX_URLS}}}"
    pattern = (
        rf"(?<![^\W_])(?P<keyword>(?:{_KEYWORD})(?![^\W_])[*_~`]{{0,6}}:?[*_~`]{{0,6}})"
        rf"(?P<space>\s*+)(?:issues?\s++)?(?P<markup>{_MARKUP})(?P<reference>{reference}|{_URL}(?={rest}))"
        rf"(?=(?P<list>{rest})?)"
    )
    own = {name.casefold() for name in references if closes_item}

    def replace_match(match: re.Match[str]) -> str:
        if match["reference"].casefold() in own and not match["list"]:
            return match[0]
        return f"{match['keyword']}{match['space'] or ' '}item {match['markup']}{match['reference']}"

    return re.sub(pattern, replace_match, text, flags=re.IGNORECASE)
