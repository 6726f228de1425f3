"""The local copy of one board. It makes no requests, except for permissions, and never imports `board`.

`Mirror` only reads. Each table has one writer: `MirrorWriter` (items), `NoteWriter` (notes), `CycleIndex` (cycles),
`Inbox` (inbox) and `BoardMetadata` (cursors and the tracker's key-value groups).
"""
