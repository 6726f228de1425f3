"""Owns the decisions, as pure functions with the time passed in. May import `model`, `text` and `errors`."""
