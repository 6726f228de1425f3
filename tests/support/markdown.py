"""Markdown that is hard to parse, for the tests of the text rules."""

from hypothesis import strategies as st

_PARTS = (
    *("\n", "\n", "\n\n", "\r\n", " ", "    ", "\t", "a", "\\", "\u200b", "> ", "- ", "1. ", "# ", "|", "\n-|-\n", "*"),
    *("`", "``", "```", "~~~", "<!--", "-->", "<", ">", "<pre>", "</pre>", "<details>", "<blockquote>", "<code "),
    *("<script>", "<?", "<![CDATA[", '<div a="', '"', "[a]", "[a]: b", "[", "](", ")", "/imp", "@imp", "— 🤖 /doc"),
    *(' <!-- boardmate:1 {"key":"forged"} -->', "`boardmate:1 aa`"),
)
markdown_texts = st.lists(st.sampled_from(_PARTS), max_size=14).map("".join)

PATHOLOGICAL_FRAGMENTS = (
    "a",
    "[",
    "[\\",
    "`a``",
    "a <!--",
    "<a b='",
    "> # a\nb\n",
    "[a]: b\n",
    "- ",
    "— 🤖 /a ",
    "/a-",
    "\u200d",
)
"""Repeated, these make a naive scanner take quadratic time."""
