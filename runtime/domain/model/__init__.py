"""Owns the frozen data: items, records, jobs, writes, settings and actors' messages. May import only `kernel`."""
