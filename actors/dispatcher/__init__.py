"""Owns the ready queue and the run slots, and creates jobs. May import `runtime`."""
