"""Text normalization, word extraction and similarity for decision lookups."""

import re
import unicodedata
from collections.abc import Collection, Set

from runtime.domain.text.formatting import remove_invisible_characters

_STRAIGHT_QUOTES = str.maketrans("“”„‘’‚", "\"\"\"'''")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Scripts that put no space between words."""
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+(?:\+\+|#)?)")
_STOP_WORD_TEXT = """
    a about after all also am an and any are as at be because been before being best better both but by can choose could
    d decide decided did do does don each either for from get go had has have he her here his how i if in into is it its
    just let like ll m may me might more much must my need needs no not now of ok okay on one or other our out over pick
    please prefer re s shall she should so some such t than that the their them then there these they this those to up
    us use used uses using ve want was we were what when where whether which while who why will with would yes you your
"""
_STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())


def canonicalize_text(text: str) -> str:
    """Remove letter case, extra spaces and final punctuation. `C`, `C++` and `C#` stay distinct, as do `.` and `..`."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return text.rstrip(".,;:!?…。？！؟ ") or text


def normalize_text(text: str) -> str:
    """Return `canonicalize_text(text)` without invisible characters or curly quotes, for comparing texts.

    File names depend on `canonicalize_text`, so that must not change.
    """
    return canonicalize_text(remove_invisible_characters(text).translate(_STRAIGHT_QUOTES))


def extract_words(text: str) -> list[str]:
    """Return the distinct words of `text`, without stop words. Unspaced scripts give overlapping pairs of characters.

    No word contains a space, a quotation mark, a control character or a surrogate.
    """
    words: dict[str, None] = {}
    for run, word in dict.fromkeys(_WORD.findall(unicodedata.normalize("NFC", text).casefold())):
        if run:
            words.update((run[n : n + 2], None) for n in range(max(1, len(run) - 1)))
        elif word not in _STOP_WORDS and len(word) <= 64:
            words[word] = None
    return list(words)


def compute_similarity(query_terms: Set[str], record_terms: Collection[str]) -> float:
    """Return the Jaccard index of the two sets of terms, or 0 if it is below the threshold.

    The threshold is 0.5 if one set contains the other, and 0.6 if not, as for `which port…` and `which database…`.
    """
    shared_count = sum(term in query_terms for term in record_terms)
    ratio = shared_count / max(1, len(query_terms) + len(record_terms) - shared_count)
    return ratio if ratio >= (0.5 if shared_count in (len(query_terms), len(record_terms)) else 0.6) else 0


def is_relevant(query_size: int, title_size: int, title_match_count: int, match_count: int) -> bool:
    """Return True if a record is relevant to a query, given their term counts and the numbers of shared terms.

    For a short query any match suffices. A long one shares some term with most records, so the title must match.
    """
    if query_size <= 3 or 2 * match_count >= query_size:
        return match_count > 0
    return title_match_count > 0 and (2 * title_match_count >= title_size or match_count >= 3)
