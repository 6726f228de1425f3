"""The text of a review whose comments cannot all be shown in the diff."""

from collections.abc import Sequence

from runtime.api import InlineComment

MAX_BODY_LENGTH = 65_536


def prepend_comments(body: str, comments: Sequence[InlineComment]) -> str:
    """Return `body` after `comments`, each as a quotation. `body` stays last, as it ends with the agent's marker.

    The last lines of the quotations are dropped if the result would exceed `MAX_BODY_LENGTH`.
    """
    texts = (f"`{comment.path}:{comment.line}`\n\n{comment.body}" for comment in comments)
    quotations = "\n\n".join("\n".join(f"> {line}".rstrip() for line in text.splitlines()) for text in texts)
    available_length = max(0, MAX_BODY_LENGTH - len(body) - 2)
    if len(quotations) > available_length:
        quotations = quotations[:available_length].rpartition("\n")[0]
    return f"{quotations}\n\n{body}" if quotations else body
