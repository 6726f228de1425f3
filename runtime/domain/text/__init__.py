"""Owns parsing and formatting: Markdown, mentions, records and posted texts. May import `model` and `errors`."""
