"""The trackers as actors use them. It imports `state` and the layers below it.

From the bottom up: `write_queue` owns the outbox, `mirror` the local copy of a board, `board` combines them with the
clients, and `boards` spans the trackers. `sync` fills the mirror, and `sender` sends the queued writes.
"""
