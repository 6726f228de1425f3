"""The form in which a search and an item's identifier and title are compared."""

import re
import unicodedata

_DIACRITICS = re.compile("[\u0300-\u036f]")


def fold_search_text(text: str) -> str:
    """Return `text` without letter case, diacritics or compatibility forms, so that `Straße` equals `STRASSE`."""
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _DIACRITICS.sub("", folded))


def build_search_text(identifier: str, title: str) -> str:
    """Return the folded `identifier` and `title`, or "" if they are ASCII, which SQLite's `lower` folds itself."""
    text = f"{identifier} {title}"
    return "" if text.isascii() else fold_search_text(text)


def split_search_words(search: str) -> list[str]:
    """Return the distinct folded words of `search`, longest first. A `#` before a word is dropped."""
    words = (word.removeprefix("#") or word for word in fold_search_text(search).split())
    return sorted(dict.fromkeys(words), key=len, reverse=True)
