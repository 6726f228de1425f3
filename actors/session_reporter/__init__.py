"""Shows the fleet's work in a tracker's agent sessions. It owns the state of each item's session."""
