"""Whether the edit of a comment changes what it asks for."""

import re

_TASK_BOX = re.compile(r"\[[ xX]\]")
_VOLATILE = re.compile(r"\S+://\S+|\b(?=[0-9a-f]*[0-9])[0-9a-f]{7,}\b|[0-9]+(?:[.,:][0-9]+)*")
"""Addresses, commit ids, times and counts, which a bot updates after every push."""
_MIN_MISSPELT_LENGTH = 5


def is_replaced(old_text: str, new_text: str) -> bool:
    """Return False if only case, spacing, punctuation, emphasis, task boxes or the spelling of words differ."""
    old_words, new_words = _split_words(old_text), _split_words(new_text)
    return len(old_words) != len(new_words) or not all(map(_is_same_word, old_words, new_words, strict=True))


def has_new_finding(old_text: str, new_text: str) -> bool:
    """Return True if a bot's comment has a line that it lacked, apart from addresses, commit ids and numbers."""
    old_lines, new_lines = (
        {tuple(_split_words(line)) for line in _VOLATILE.sub("0", text).splitlines()} for text in (old_text, new_text)
    )
    return any(new_lines - old_lines)


def _split_words(text: str) -> list[str]:
    words = (word.lstrip("*_`\"'(#").rstrip("*_`\"').,;:!?…") for word in _TASK_BOX.sub("", text).casefold().split())
    return [word for word in words if word]


def _is_same_word(old: str, new: str) -> bool:
    """A typo swaps adjacent letters or, in a longer word, adds, drops or replaces one. The first letter stays."""
    if old == new or not (old.isalpha() and new.isalpha()):
        return old == new
    start = next((index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None)
    start = min(len(old), len(new)) if start is None else start
    old_tail, new_tail = old[start:], new[start:]
    is_swap = old_tail[:2] == new_tail[:2][::-1] and old_tail[2:] == new_tail[2:]
    is_one_letter = old_tail[1:] in (new_tail, new_tail[1:]) or old_tail == new_tail[1:]
    return start > 0 and (is_swap or (is_one_letter and max(len(old), len(new)) >= _MIN_MISSPELT_LENGTH))
