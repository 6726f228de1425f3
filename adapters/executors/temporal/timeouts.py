"""The pool's timeouts, in seconds.

A dead runner's work moves after at most RUNNER_TIMEOUT + HOST_TIMEOUT. If Temporal still has a poll of that runner and
assigns it the task, one HEARTBEAT_TIMEOUT is added. That sum must stay under 30, and ISOLATION_TIMEOUT under
RUNNER_TIMEOUT.
"""

HEARTBEAT_INTERVAL = 2
"""Between two keepalive pings on a link, and between two heartbeats to Temporal."""
HEARTBEAT_TIMEOUT = 6
LINK_TIMEOUT = 6
"""A link whose peer does not respond for this long is closed, and the runner reconnects."""
CLOSE_TIMEOUT = 0.25
"""For the closing handshake of a link."""
ISOLATION_TIMEOUT = 10
"""A runner that reaches neither the coordinator nor Temporal for this long stops its agent."""
RUNNER_TIMEOUT = 12
"""A run whose runner has not responded for this long is reassigned."""
HOST_TIMEOUT = 8
"""For the host that has the workspace to accept the activity."""
HOST_TIMEOUT_AFTER_OUTAGE = 40
"""Runners back off while Temporal is down, so they poll late after it recovers."""
ORPHAN_TIMEOUT = 60
"""A restarted coordinator terminates the runs that no worker has rejoined by then."""
COORDINATOR_TIMEOUT = 120
"""An agent continues for this long without its coordinator, while Temporal reports its workflow as running."""
