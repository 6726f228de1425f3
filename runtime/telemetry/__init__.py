"""Owns logs, event metrics and the delivery of nudges. May import `plugins`, `domain` and `kernel`."""
