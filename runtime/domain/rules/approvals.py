"""Which replies approve a request whose first option is the approval, and which only approve a change in review."""

import re
from collections.abc import Collection, Iterable

from runtime.domain.model.items import normalize_name

_APPROVALS = frozenset({"1", "#1", "(1)", "1)", "option 1", "approve", "approved", "yes"})
_REVIEW_APPROVAL = re.compile(
    r"""(?x)
    (?: (?:i\ )?(?:approved?|accept(?:ed)?) | lgtm | sgtm | (?:this\ )?looks?\ (?:good|great|fine)(?:\ to\ me)?
      | all\ good | ship\ it | good\ to\ (?:go|merge) | (?:nice|good|great)\ (?:work|job) | thanks | thank\ you
    )\b | :?\+1:? | :(?:shipit|thumbsup|rocket|tada|white_check_mark): | [👍✅🚀🎉][\U0001f3fb-\U0001f3ff\ufe0f]?
    """
)
_MENTION = re.compile(r"[/@]([\w.-]+)[\s,:]+")


def is_plain_approval(reply: str, option: str, synonyms: Collection[str], own_names: Iterable[str] = ()) -> bool:
    """Return True if the whole of `reply` is a usual approval, `option`, or one of the lower-case `synonyms`.

    `reply` may start with a mention of one of `own_names`. After any other mention, it answers someone else.
    """
    text, option = normalize_name(reply).rstrip(".! "), normalize_name(option)
    if (mention := _MENTION.match(text)) and mention[1] in map(normalize_name, own_names):
        text = text[mention.end() :]
    return text in _APPROVALS or text in synonyms or (bool(option) and text in (option, f"1. {option}"))


def is_review_approval(text: str, own_names: Iterable[str] = ()) -> bool:
    """Return True if `text` only approves a change, as "LGTM, thanks!" does. It may mention one of `own_names`."""
    text = normalize_name(text)
    for name in filter(None, map(normalize_name, own_names)):
        text = re.sub(rf"[/@]{re.escape(name)}(?![\w-])", "", text)
    rest, approval_count = _REVIEW_APPROVAL.subn("", text)
    return approval_count > 0 and not rest.strip(" \n.,:;!*_-–—")
