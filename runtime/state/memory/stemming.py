"""Word stems, as FTS5's `porter` tokenizer computes them."""

import sqlite3
import sys
from collections.abc import Collection

TOKENIZER = "porter unicode61 remove_diacritics 0 categories 'L* M* N* P* S*'"
"""Text is split into words before FTS5 gets it. These categories keep each word whole, such as `c++` or a Thai pair."""
_MAX_CACHED_WORDS = 32_768


class Stemmer:
    """No SQL function runs a tokenizer, so words go into a scratch table and `fts5vocab` reads their stems back."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._cache: dict[str, str] = {}
        connection.execute(f"""CREATE VIRTUAL TABLE words USING fts5(word, content = '', tokenize = "{TOKENIZER}")""")
        connection.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(words, instance)")

    def stem_words(self, words: Collection[str]) -> dict[str, str]:
        """Map each distinct stem of `words` to one of the words that have it."""
        if len(self._cache) > _MAX_CACHED_WORDS:
            self._cache.clear()
        if new_words := [word for word in words if word not in self._cache]:
            self._connection.executemany("INSERT INTO words(rowid, word) VALUES (?, ?)", enumerate(new_words))
            for index, stem in self._connection.execute("SELECT doc, term FROM stems"):
                self._cache[new_words[index]] = sys.intern(stem)
            self._connection.execute("INSERT INTO words(words) VALUES ('delete-all')")
        return {self._cache[word]: word for word in words if word in self._cache}
