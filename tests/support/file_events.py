"""Fault injection for the file watcher."""

from pathlib import Path

import watchfiles

from runtime.state import file_watcher


def drop_events(monkeypatch, directory=None):
    """Drop the events of the entries of `directory`, as a network mount does, or all events if it is None."""

    def is_delivered(_, path):
        return directory is not None and Path(path).parent != directory.resolve()

    def watch_with_filter(*paths, **options):
        return watchfiles.awatch(*paths, **options | {"watch_filter": is_delivered})

    monkeypatch.setattr(file_watcher, "awatch", watch_with_filter)


def fail_watches(monkeypatch):
    """Make every watch fail at its start."""

    def raise_limit_error(*_, **__):
        raise OSError("OS file watch limit reached")

    monkeypatch.setattr(file_watcher, "awatch", raise_limit_error)
