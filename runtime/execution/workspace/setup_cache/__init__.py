"""Which prepared results of `setup` exist on this host, and who runs `setup` when one is missing."""
