"""Gives a run the files attached to its item: lists them, downloads them into the workspace, and prepares images.

It owns `JobAttempt.attachments`, which it changes through the job's worker.
"""
