"""Owns the data model, rules, text handling, ports and errors. Does no I/O, and may import only `kernel`."""
