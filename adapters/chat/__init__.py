"""The tracker logic that all chat services share: a thread is an item, and its messages hold all its state.

A chat adapter adds only a `Transport`. This package imports `runtime` and no other adapter.
"""
