"""The directory layout and the task format of Backlog.md, whose own program may edit the files at any time."""
