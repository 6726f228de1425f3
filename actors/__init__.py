"""Owns the built-in actor kinds. They may import `runtime`, except its store, and never an adapter or each other."""
