"""Owns all stored state: the store, one owner class per table, decision memory and transcripts.

May import `settings`, `telemetry`, `plugins`, `domain` and `kernel`.
"""
