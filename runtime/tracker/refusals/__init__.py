"""Reports the requests that a tracker keeps refusing, and slows their repetition.

Every client of a board is a `proxy` that passes each of the `verbs` through the board's `monitor`. A caller that
catches `Rejected` therefore only decides how to continue: it logs nothing, and may repeat a read at any rate.
"""
