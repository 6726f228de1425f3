"""Owns the SQLite file, its migrations and the state directory. May import `domain`; only state owners write to it."""
