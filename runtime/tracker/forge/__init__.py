"""Reads and writes of pull requests and checks. It may import the rest of `runtime.tracker`, except the sender."""
