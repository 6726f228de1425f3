"""Owns the conformance suite, the virtual-time harness and the simulation. May import all but `cli`."""
