"""Owns the composition root, reloads and gauges. May import every package except `cli` and `testing`."""
