"""A Jinja extension for prompt files, which people write as Markdown with pasted code."""

import re
from collections.abc import Iterator

from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

_LITERAL_HASH = re.compile(r"(?<=\$\{)#(?=\S)|(?<=\{)#(?=[^\s{}#+-][^{}\n]*+(?<!#)\})")
"""The `#` of a shell length such as `${#files[@]}`, or of a closed brace such as `{#anchor}`."""
_SPACE_AFTER_TAG = re.compile(r"(?<=%\})[^\S\n]++$", re.M)
_PLACEHOLDER = "\0"
"""Hides a `#` from Jinja's lexer. `decode_text` refuses a file that has this character."""


class PromptLexing(Extension):
    """Keeps a `{#` that belongs to code as text, reads a no-break space as a space, and ignores spaces after a tag."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        return _LITERAL_HASH.sub(_PLACEHOLDER, _SPACE_AFTER_TAG.sub("", source.replace("\xa0", " ")))

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            has_text = token.type in ("data", "string")
            yield token._replace(value=token.value.replace(_PLACEHOLDER, "#")) if has_text else token
